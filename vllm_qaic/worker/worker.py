"""The worker that generates. vLLM calls these methods by name, at start-up in this order."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

from vllm_qaic.backends.memory import threads_for
from vllm_qaic.backends.paged import with_slots
from vllm_qaic.compat import full_attention_spec
from vllm_qaic.errors import AdapterError, SlicesError
from vllm_qaic.features.kv_transfer.connector import QaicConnector
from vllm_qaic.features.kv_transfer.exchange import close_exchange
from vllm_qaic.features.kv_transfer.worker_connector import start_worker_connector
from vllm_qaic.features.lora.manager import LoraManager
from vllm_qaic.features.multimodal.encoder_runner import EncoderRunner
from vllm_qaic.features.multimodal.provider import MultimodalProvider
from vllm_qaic.features.spec_decode.speculator import Speculator
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.spec import EncoderSpec
from vllm_qaic.planner.kv_blocks import count_blocks
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import DRAFT, ENCODER, MAIN
from vllm_qaic.runtime.batching.device_sampler import DeviceSamplerProvider
from vllm_qaic.runtime.batching.engine_rules import EngineRules
from vllm_qaic.runtime.batching.prompt_embeds import PromptEmbedsProvider
from vllm_qaic.runtime.batching.protocols import InputProvider, StateManager
from vllm_qaic.runtime.kv_cache.pages import PageManager
from vllm_qaic.runtime.kv_cache.slots import SlotManager, host_pool
from vllm_qaic.runtime.sampling import Sampler
from vllm_qaic.worker.base import BaseWorker
from vllm_qaic.worker.model_runner import ModelRunner
from vllm_qaic.worker.row_sampler import RowSampler
from vllm_qaic.worker.speculation import start_speculation
from vllm_qaic.worker.step import AsyncOutput

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

logger = logging.getLogger(f"vllm.{__name__}")

_MOST_SAMPLER_THREADS = 4


class QaicWorkerAoT(BaseWorker):
    """Holds a decoder, with its draft model and its encoder if it has them."""

    _speculator: Speculator | None = None
    _connector: QaicConnector | None = None

    def _load(self) -> None:
        started = time.monotonic()
        plan = self._plan
        model = self.model_config
        program = self._programs.obtain()
        backends = self._backends
        spec = plan.main.decoder
        caches = plan.settings.cache.prefix_caching
        needs_copies = plan.settings.transfer or plan.main.model.takes_speech
        transfers = bool(needs_copies or (caches and not spec.find(Pages)))
        self._device = self._hold_measured(
            lambda: with_slots(backends[MAIN].load(program.folder, spec, transfers))
        )
        if transfers and self._device.transfer_fault:
            plan = self._do_without_transfers(self._device.transfer_fault)
        draft_device = None
        before_sleep = getattr(self, "lora_manager", None)
        self.lora_manager = LoraManager(self._device, self.vllm_config.qaic_adapters, before_sleep)
        if draft := plan.draft:
            folder = self._programs.obtain(DRAFT).folder
            # A head's KV is copied with its target's.
            copies = transfers and not self._device.transfer_fault and draft.model.head is not None
            draft_device = self._hold(
                with_slots(backends[DRAFT].load(folder, draft.decoder, copies))
            )
            if copies and draft_device.transfer_fault:
                plan = self._do_without_transfers(draft_device.transfer_fault)
        if media := self.vllm_config.qaic_media:
            encoder = None
            if plan.encoder:
                assert isinstance(plan.encoder.spec, EncoderSpec)
                folder = self._programs.obtain(ENCODER).folder
                encoder = self._hold(backends[ENCODER].load_encoder(folder, plan.encoder.spec))
            self._encoder_runner = EncoderRunner(media, encoder, self._timeline)

        # Made again on waking, these would repeat their random numbers and their rules.
        if not hasattr(self, "_sampler"):
            threads = min(_MOST_SAMPLER_THREADS, threads_for(plan.main.config))
            vocab_size = plan.main.model.size.vocab_size
            self._sampler = Sampler(vocab_size, model.seed, model.logprobs_mode, threads)
            self._sampler.warm_up()
            self._engine_rules = EngineRules(self.vllm_config)
        if self.vllm_config.speculative_config:
            self._speculator, self._device = start_speculation(
                self.vllm_config, self._device, draft_device, self._sampler
            )
        self._report(program, started)

    def _do_without_transfers(self, fault: str) -> Plan:
        """Switch prefix caching off, or raise if the engine cannot do without transfers.

        vLLM makes its scheduler after the model has loaded, so that sees this change.
        """
        plan = self._plan
        if plan.settings.transfer:
            raise SlicesError("kv_transfer_config", fault)
        if plan.main.model.takes_speech:
            raise SlicesError("Whisper", fault)
        if self.model_runner is not None:
            raise SlicesError("An engine that went to sleep with prefix caching on", fault)
        logger.warning("Prefix caching is off, as slices of the card's state fail: %s.", fault)
        self.cache_config.enable_prefix_caching = False
        cache = plan.settings.cache._replace(prefix_caching=False, kv_cache_memory_bytes=None)
        plan = dataclasses.replace(plan, settings=dataclasses.replace(plan.settings, cache=cache))
        self._plan = dataclasses.replace(plan, kv_blocks=count_blocks(plan))
        self.vllm_config.qaic_plan = self._plan
        return self._plan

    def get_kv_cache_spec(self) -> dict[str, "AttentionSpec"]:
        """The shape of one KV block. One entry stands for all layers: vLLM only counts blocks."""
        size = self._plan.main.model.size
        spec = full_attention_spec(
            block_size=self.cache_config.block_size,
            # vLLM divides by a block's size, and a model may have no attention.
            num_kv_heads=max(1, size.layers * size.kv_heads),
            head_size=size.head_size,
            dtype=torch.float16,
        )
        return {"layers": spec}

    def determine_available_memory(self) -> int:
        """The bytes of the planned blocks, and of the null block that vLLM reserves."""
        (page,) = self.get_kv_cache_spec().values()
        return (self._plan.kv_blocks + 1) * page.page_size_bytes

    def initialize_from_config(self, kv_cache_config: "KVCacheConfig") -> None:
        """Make the connector, the host pool and the runner. The program brought its own cache."""
        self._pool_tokens = kv_cache_config.num_blocks * self.cache_config.block_size
        if self._plan.settings.transfer:
            self._connector = start_worker_connector(self.vllm_config, kv_cache_config)
        self.model_runner = self._new_runner()

    def _new_runner(self) -> ModelRunner:
        plan = self._plan
        rejection_sampler = self._speculator.rejection_sampler if self._speculator else None
        return ModelRunner(
            self._device,
            plan.main.cheapest_first,
            self._state_manager(),
            list(self._providers()),
            RowSampler(self._sampler, rejection_sampler),
            plan.main.model.work,
            self._timeline,
        )

    def _state_manager(self) -> StateManager:
        plan = self._plan
        block_size = self.cache_config.block_size
        if self._device.block_tables is not None:
            return PageManager(self._device.block_tables, block_size)
        signature = self._device.signature
        pool = (
            host_pool(signature, self._pool_tokens) if plan.settings.cache.prefix_caching else None
        )
        return SlotManager(plan.spec.slots, plan.spec.ctx_len, block_size, pool, signature)

    def _providers(self) -> Iterator[InputProvider]:
        """The engine's features, in the order in which they fill a row. Images can lengthen it."""
        plan = self._plan
        if plan.spec.find(Adapters):
            yield self.lora_manager
        if self._encoder_runner:
            yield MultimodalProvider(self._encoder_runner, self._device.signature)
        if plan.settings.takes_prompt_embeds:
            yield PromptEmbedsProvider(self._device.spec)
        if self._engine_rules.is_needed:
            yield self._engine_rules
        if sampler := plan.spec.find(DeviceSampler):
            yield DeviceSamplerProvider(sampler, self._sampler.unseeded)
        if self._speculator:
            yield self._speculator
        # Last, since a head makes its copies as the speculator observes a step.
        if self._connector:
            yield self._connector.input_provider(self._device.signature)

    def sleep(self, level: int = 1) -> None:
        """Finish the step that is under way, and then close the programs."""
        self.model_runner.finish_step()
        super().sleep(level)

    def _forget_state(self) -> None:
        # vLLM has preempted the requests, and goes on with them after the sleep.
        requests = self.model_runner.requests
        self.model_runner = self._new_runner()
        self.model_runner.requests = requests

    def get_kv_connector_handshake_metadata(self) -> None:
        """None, since engines find each other's entries by their keys alone."""

    def shutdown(self) -> None:
        """Close the programs, and the connector's store."""
        super().shutdown()
        if self._connector:
            ensure_kv_transfer_shutdown()
            close_exchange(self._plan.settings.transfer)

    def get_supported_tasks(self) -> tuple[str, ...]:
        """`transcription` for Whisper, and `generate` for every other model."""
        return ("transcription",) if self._plan.main.model.takes_speech else ("generate",)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> "ModelRunnerOutput | None":
        """Start a step. None means that `sample_tokens` must follow."""
        self._wake_for(scheduler_output)
        return self.model_runner.execute(scheduler_output)

    def sample_tokens(
        self, grammar_output: "GrammarOutput | None"
    ) -> "ModelRunnerOutput | AsyncOutput":
        """The step's output, or with async scheduling an object that will give it."""
        output = self.model_runner.sample(grammar_output)
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def take_draft_token_ids(self) -> "DraftTokenIds | None":
        """Draft the next tokens of each request that has just drawn one."""
        if self._speculator is None:
            return None
        with self._timeline.span("host", "draft"):
            return self._speculator.take_drafts(self.model_runner.decoding())

    def add_lora(self, lora_request: "LoRARequest") -> bool:
        """Check an adapter, and write it to the device."""
        if not self._loaded:
            raise AdapterError("The engine is asleep. Wake it first.")
        self.lora_manager.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Unload an adapter. False if none has this id."""
        return self.lora_manager.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """Protect an adapter from eviction until it is removed."""
        self.lora_manager.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        """The ids of the adapters that are loaded."""
        return set(self.lora_manager.loaded)

    def occupancy(self) -> dict[str, int]:
        """The requests and slots that are held. Tests for leaks ask this by `collective_rpc`."""
        return self.model_runner.occupancy()
