"""The worker that generates. vLLM calls these methods by name, at start-up in this order."""

import dataclasses
import logging
import time
from typing import TYPE_CHECKING, Any

import torch

from vllm_qaic.compat import full_attention_spec
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.errors import AdapterError, SlicesError
from vllm_qaic.frontend.requests import ADAPTER_ARGUMENT
from vllm_qaic.kv_cache.plan import blocks_for_every_slot
from vllm_qaic.kv_cache.slots import Slots, host_pool
from vllm_qaic.kv_transfer.provider import Handoff, close_exchange, shared_exchange
from vllm_qaic.lora.manager import Adapters
from vllm_qaic.planner.plan import EnginePlan
from vllm_qaic.planner.programs import obtain_draft_program, obtain_program
from vllm_qaic.sampling import Sampler
from vllm_qaic.spec_decode.speculator import Drafting
from vllm_qaic.worker.base import BaseWorker
from vllm_qaic.worker.model_runner import ModelRunner
from vllm_qaic.worker.report import startup_report
from vllm_qaic.worker.step import LaterOutput

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class QaicWorkerAoT(BaseWorker):
    """Holds a decoder, with its draft model and its encoder if it has them."""

    _plan: EnginePlan
    _drafting: Drafting | None = None

    def _load(self) -> None:
        started, plan, model = time.monotonic(), self._plan, self.model_config
        program = obtain_program(self.vllm_config)
        transfers = bool(plan.prefix_caching or plan.handoff or (plan.media and plan.media.hears))
        self._device = self._hold(plan.backend.load(program.folder, plan.spec, transfers))
        if transfers and self._device.transfer_fault:
            plan = self._do_without_transfers(self._device.transfer_fault)
        draft_device = None
        self._adapters = Adapters(self._device, plan.adapter_door, getattr(self, "_adapters", None))
        if draft := plan.draft:
            folder = obtain_draft_program(self.vllm_config).folder
            draft_device = self._hold(draft.backend.load(folder, draft.spec, transfers=False))
        if plan.media:
            self._load_media(plan.media)
        if speculation := self.vllm_config.speculative_config:
            self._drafting = Drafting(speculation, draft_device, plan.max_model_len)

        # Made again on waking, it would repeat its random numbers.
        if not hasattr(self, "_sampler"):
            self._sampler = Sampler(plan.size.vocab_size, model.seed, model.logprobs_mode)
            self._sampler.warm_up()
        self._load_seconds = time.monotonic() - started
        report = startup_report(plan, program, self.cache_config.block_size, self._load_seconds)
        logger.info("%s", report)

    def _do_without_transfers(self, fault: str) -> EnginePlan:
        """vLLM makes its scheduler after the model has loaded, so that sees this change."""
        plan = self._plan
        if plan.handoff:
            raise SlicesError("kv_transfer_config", fault)
        if plan.media and plan.media.hears:
            raise SlicesError("Whisper", fault)
        if self.model_runner is not None:
            raise SlicesError("An engine that went to sleep with prefix caching on", fault)
        logger.warning("Prefix caching is off, as slices of the card's state fail: %s.", fault)
        self.cache_config.enable_prefix_caching = False
        blocks = blocks_for_every_slot(self.vllm_config, plan.max_model_len)
        self._plan = dataclasses.replace(plan, prefix_caching=False, kv_blocks=blocks)
        self.vllm_config.qaic_plan = self._plan
        return self._plan

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """vLLM's blocks are only an account, so one entry stands for every layer."""
        size = self._plan.size
        spec = full_attention_spec(
            block_size=self.cache_config.block_size,
            num_kv_heads=size.layers * size.kv_heads,
            head_size=size.head_size,
            dtype=torch.float16,
        )
        return {"layers": spec}

    def determine_available_memory(self) -> int:
        """The planned blocks, and the one that vLLM keeps for itself."""
        (page,) = self.get_kv_cache_spec().values()
        return (self._plan.kv_blocks + 1) * page.page_size_bytes

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The program brought its own cache, so vLLM's blocks need room only on the host."""
        self._pool_tokens = kv_cache_config.num_blocks * self.cache_config.block_size
        self.model_runner = self._new_runner()

    def _new_runner(self) -> ModelRunner:
        plan, retained = self._plan, self._device.retained
        pool = host_pool(retained, self._pool_tokens) if plan.prefix_caching else None
        slots = Slots(plan.spec.slots, self.cache_config.block_size, pool, retained)
        handoff = Handoff(shared_exchange(plan), retained) if plan.handoff else None
        parts = (self._sampler, slots, self._adapters, self._timeline, self._media, handoff)
        work = ModelWork.of(plan.size, self.model_config.hf_config)
        return ModelRunner(self._device, work, *parts)

    def sleep(self, level: int = 1) -> None:
        self.model_runner.finish_step()
        super().sleep(level)

    def _forget_state(self) -> None:
        earlier, self.model_runner = self.model_runner, self._new_runner()
        self.model_runner.take_over(earlier)

    def get_kv_connector_handshake_metadata(self) -> None:
        """Engines find each other's entries by their keys alone."""

    def shutdown(self) -> None:
        super().shutdown()
        if hasattr(self, "_plan"):
            close_exchange(self._plan)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("transcription",) if self._plan.media and self._plan.media.hears else ("generate",)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> "ModelRunnerOutput | None":
        self._wake_for(scheduler_output)
        if self._drafting:
            self._drafting.forget(scheduler_output.finished_req_ids)
        for new in scheduler_output.scheduled_new_reqs:
            if new.lora_request:
                adapter = new.sampling_params.extra_args[ADAPTER_ARGUMENT]
                self._adapters.loaded[new.lora_request.lora_int_id] = adapter
        return self.model_runner.execute(scheduler_output)

    def sample_tokens(
        self, grammar_output: "GrammarOutput | None"
    ) -> "ModelRunnerOutput | LaterOutput":
        output = self.model_runner.sample(grammar_output)
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def take_draft_token_ids(self) -> "DraftTokenIds | None":
        with self._timeline.span("host", "draft"):
            return self._drafting.propose(self.model_runner.decoding()) if self._drafting else None

    def add_lora(self, lora_request: Any) -> bool:
        if not self._loaded:
            raise AdapterError("The engine is asleep. Wake it first.")
        self._adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self._adapters.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self._adapters.loaded)

    def occupancy(self) -> dict[str, int]:
        """The requests and slots that are held. Tests for leaks ask this by `collective_rpc`."""
        return self.model_runner.occupancy()
