"""QaicConnector: the scheduler's half of disaggregated serving. The other is provider.py.

An entry holds the state after all of a prompt but its last token. It is fetched and checked before
vLLM hears of it, so no load can fail later.
"""

import logging
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from vllm_qaic.kv_transfer.exchange import MAX_PENDING, Arrays, close_exchange, shared_exchange
from vllm_qaic.kv_transfer.keys import engine_key, request_key

logger = logging.getLogger(f"vllm.{__name__}")


@dataclass
class QaicConnectorMetadata(KVConnectorMetadata):
    """For one step, by request."""

    loads: dict[str, Arrays] = field(default_factory=dict)
    save_keys: dict[str, str] = field(default_factory=dict)


class _Fetch(NamedTuple):
    key: str
    arrays: Future[Arrays | None]
    deadline: float


class QaicConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = vllm_config.qaic_plan.kv_transfer
        self._engine = engine_key(vllm_config)
        self._fetches: dict[str, _Fetch] = {}
        self._metadata = QaicConnectorMetadata()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """None makes the scheduler pass the request over, and ask again."""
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
            return None if time.monotonic() < deadline else 0, False
        if arrays.result() is None:
            return 0, False
        # A step's decode run carries one entry. A second would cost every request another run.
        return None if self._metadata.loads else lacking, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        fetch = self._fetches.pop(request.request_id, None)
        if num_external_tokens and fetch and (arrays := fetch.arrays.result()):
            self._metadata.loads[request.request_id] = arrays
        elif self._settings.produces and request.num_prompt_tokens > 1:
            key = fetch.key if fetch else request_key(self._engine, request)
            self._metadata.save_keys[request.request_id] = key

    def build_connector_meta(self, scheduler_output: Any) -> QaicConnectorMetadata:
        metadata = self._metadata
        self._metadata = QaicConnectorMetadata()
        return metadata

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._fetches.pop(request.request_id, None)
        asked = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, {"do_remote_prefill": True} if asked and self._settings.produces else None

    request_finished_all_groups = request_finished

    def reset_cache(self) -> None:
        logger.info("The store keeps its entries: their keys cover the weights, so none is stale.")

    def _in_a_torch_model(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("QaicConnector works only with vllm-qaic's worker.")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _in_a_torch_model

    def shutdown(self) -> None:
        close_exchange(self._settings)
