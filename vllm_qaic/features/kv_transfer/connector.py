"""QaicConnector, which vLLM makes twice: for the scheduler, and for the worker.

An entry holds the state after all of a prompt but its last token. It is fetched and checked before
the scheduler counts on it, so no load can fail later.
"""

import logging
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)

from vllm_qaic.features.kv_transfer.exchange import (
    MAX_PENDING,
    Arrays,
    close_exchange,
    shared_exchange,
)
from vllm_qaic.features.kv_transfer.keys import engine_key, request_key
from vllm_qaic.features.kv_transfer.provider import KVTransferProvider
from vllm_qaic.graph.signature import Signature

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

logger = logging.getLogger(f"vllm.{__name__}")


@dataclass
class QaicConnectorMetadata(KVConnectorMetadata):
    """The entries to load in one step, and the keys of those to save, by request id."""

    loads: dict[str, Arrays] = field(default_factory=dict)
    save_keys: dict[str, str] = field(default_factory=dict)


class _Fetch(NamedTuple):
    """A request's entry on its way from the store, and how long the request waits for it."""

    key: str
    arrays: Future[Arrays | None]
    deadline: float


class QaicConnector(KVConnectorBase_V1, SupportsHMA):
    """A KV connector that moves a prompt's whole state as one entry in a store."""

    def __init__(
        self, vllm_config: "VllmConfig", role: KVConnectorRole, kv_cache_config: "KVCacheConfig"
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = vllm_config.qaic_plan.settings.transfer
        self._engine = engine_key(vllm_config) if role is KVConnectorRole.SCHEDULER else ""
        self._fetches: dict[str, _Fetch] = {}
        self._metadata = QaicConnectorMetadata()

    def input_provider(self, signature: Signature) -> KVTransferProvider:
        """The worker's side: it copies entries to and from a program with this signature."""
        return KVTransferProvider(shared_exchange(self._settings), signature)

    @property
    def requires_kv_delivery(self) -> bool:
        """Always false: a consumer computes any prompt whose entry is lost."""
        return False

    def get_num_new_matched_tokens(
        self, request: "Request", num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """How many more tokens the request's entry covers. None makes the scheduler ask again."""
        settings = self._settings
        lacking = request.num_prompt_tokens - 1 - num_computed_tokens
        params = request.sampling_params
        # An entry has no logits to score a prompt with.
        declines = params.skip_reading_prefix_cache or params.prompt_logprobs is not None
        if not settings.consumes or lacking <= 0 or declines:
            return 0, False
        if request.request_id not in self._fetches:
            if len(self._fetches) >= MAX_PENDING:
                return None, False
            deadline = time.monotonic() + settings.wait_seconds
            # Only a router's word says that an entry is on its way.
            promised = (request.kv_transfer_params or {}).get("do_remote_prefill")
            key = request_key(self._engine, request)
            arrays = shared_exchange(self._settings).fetch(key, deadline if promised else 0)
            self._fetches[request.request_id] = _Fetch(key, arrays, deadline)
        _, arrays, deadline = self._fetches[request.request_id]
        if not arrays.done():
            can_wait = time.monotonic() < deadline
            return (None if can_wait else 0), False
        if arrays.result() is None:
            return 0, False
        # A step's decode run carries one entry. A second would cost every request another run.
        return (None if self._metadata.loads else lacking), False

    def update_state_after_alloc(
        self, request: "Request", blocks: object, num_external_tokens: int
    ) -> None:
        """Note in the step's metadata that the request's entry is to be loaded, or saved."""
        fetch = self._fetches.pop(request.request_id, None)
        if num_external_tokens and fetch and (arrays := fetch.arrays.result()):
            self._metadata.loads[request.request_id] = arrays
        elif self._settings.produces and request.num_prompt_tokens > 1:
            key = fetch.key if fetch else request_key(self._engine, request)
            self._metadata.save_keys[request.request_id] = key

    def build_connector_meta(self, scheduler_output: "SchedulerOutput") -> QaicConnectorMetadata:
        """Give the worker this step's metadata, and start the next step's."""
        metadata = self._metadata
        self._metadata = QaicConnectorMetadata()
        return metadata

    def request_finished(
        self, request: "Request", block_ids: object
    ) -> tuple[bool, dict[str, bool] | None]:
        """Let vLLM free the blocks, and tell a router that asked that an entry is on its way."""
        self._fetches.pop(request.request_id, None)
        asked = (request.kv_transfer_params or {}).get("do_remote_decode")
        reply = {"do_remote_prefill": True} if asked and self._settings.produces else None
        return False, reply

    request_finished_all_groups = request_finished

    def reset_cache(self) -> None:
        """Leave the store as it is, and say so."""
        logger.info("The store keeps its entries: their keys cover the weights, so none is stale.")

    def _in_a_torch_model(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("QaicConnector works only with vllm-qaic's worker.")

    start_load_kv = _in_a_torch_model
    wait_for_layer_load = _in_a_torch_model
    save_kv_layer = _in_a_torch_model
    wait_for_save = _in_a_torch_model

    def shutdown(self) -> None:
        """Close the store, unless this is the worker's connector, which another may displace."""
        if self.role is KVConnectorRole.SCHEDULER:
            close_exchange(self._settings)
