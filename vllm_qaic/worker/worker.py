"""The worker: vLLM calls these methods by name, at start-up in the order that they stand here."""

import logging
import time
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_qaic.backends.memory import use_memory_source
from vllm_qaic.backends.protocol import Device
from vllm_qaic.engine.plan import EnginePlan
from vllm_qaic.engine.programs import obtain_program
from vllm_qaic.sampling import Sampler
from vllm_qaic.worker.model_runner import ModelRunner
from vllm_qaic.worker.report import startup_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class QaicWorkerAoT(WorkerBase):
    _device: Device | None = None

    def init_device(self) -> None:
        self._plan: EnginePlan = self.vllm_config.qaic_plan
        self.device = torch.device("cpu")
        use_memory_source(self._plan.backend.memory)

    def load_model(self) -> None:
        started, plan, model = time.monotonic(), self._plan, self.model_config
        program = obtain_program(self.vllm_config)
        self._device = plan.backend.load(program.folder, plan.spec)

        sampler = Sampler(plan.size.vocab_size, model.seed, model.logprobs_mode)
        sampler.warm_up()
        self.model_runner = ModelRunner(self._device, sampler)
        self._load_seconds = time.monotonic() - started
        logger.info("%s", startup_report(plan, program, self._load_seconds))

    def get_kv_cache_spec(self) -> dict[str, FullAttentionSpec]:
        """vLLM's blocks are only an account, so one entry stands for every layer."""
        size = self._plan.size
        spec = FullAttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=size.layers * size.kv_heads,
            head_size=size.head_size,
            dtype=torch.float16,
        )
        return {"layers": spec}

    def determine_available_memory(self) -> int:
        """Enough blocks to fill every slot, and the one that vLLM keeps for itself."""
        (page,), spec = self.get_kv_cache_spec().values(), self._plan.spec
        blocks = spec.slots * -(-spec.ctx_len // page.block_size) + 1
        return blocks * page.page_size_bytes

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The program brought its own cache."""

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=self._load_seconds, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> "ModelRunnerOutput":
        return self.model_runner.step(scheduler_output)

    def reset_encoder_cache(self) -> None:
        """Text models have no encoder."""

    def check_health(self) -> None:
        if self._device is not None:
            self._device.check_health()

    def shutdown(self) -> None:
        if self._device is not None:
            self._device.close()
