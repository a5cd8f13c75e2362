"""The worker: vLLM calls these methods by name, at start-up in the order that they stand here."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_qaic.backends.memory import use_memory_source
from vllm_qaic.backends.protocol import Device
from vllm_qaic.compat import CacheQuestions, full_attention_spec
from vllm_qaic.engine.plan import EnginePlan
from vllm_qaic.engine.programs import obtain_program
from vllm_qaic.errors import ConfigError
from vllm_qaic.sampling import Sampler
from vllm_qaic.worker.model_runner import ModelRunner
from vllm_qaic.worker.report import startup_report
from vllm_qaic.worker.slots import Slots, host_pool
from vllm_qaic.worker.step import LaterOutput
from vllm_qaic.worker.timeline import Timeline

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class QaicWorkerAoT(CacheQuestions, WorkerBase):
    _device: Device | None = None

    def init_device(self) -> None:
        self._plan: EnginePlan = self.vllm_config.qaic_plan
        self.device = torch.device("cpu")
        self._timeline = Timeline()
        use_memory_source(self._plan.backend.memory)

    def load_model(self) -> None:
        started, plan, model = time.monotonic(), self._plan, self.model_config
        program = obtain_program(self.vllm_config)
        self._device = plan.backend.load(program.folder, plan.spec)

        self._sampler = Sampler(plan.size.vocab_size, model.seed, model.logprobs_mode)
        self._sampler.warm_up()
        self._load_seconds = time.monotonic() - started
        report = startup_report(plan, program, self.cache_config.block_size, self._load_seconds)
        logger.info("%s", report)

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

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The program brought its own cache, so vLLM's blocks need room only on the host."""
        assert self._device is not None
        block_size, pool = self.cache_config.block_size, None
        if self._plan.prefix_caching:
            pool = host_pool(self._device.retained, kv_cache_config.num_blocks * block_size)
        slots = Slots(self._plan.spec.slots, block_size, pool)
        self.model_runner = ModelRunner(
            self._device, self._plan.size, self._sampler, slots, self._timeline
        )

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=self._load_seconds, encoder=0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> "ModelRunnerOutput | None":
        return self.model_runner.execute(scheduler_output)

    def sample_tokens(
        self, grammar_output: "GrammarOutput | None"
    ) -> "ModelRunnerOutput | LaterOutput":
        output = self.model_runner.sample(grammar_output)
        return output if self.scheduler_config.async_scheduling else output.get_output()

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        folder = self.vllm_config.profiler_config.torch_profiler_dir
        if not folder:
            raise ConfigError("To profile, give profiler_config a torch_profiler_dir.")
        if is_start:
            self._timeline.start(profile_prefix)
        else:
            self._timeline.stop(Path(folder))

    def occupancy(self) -> dict[str, int]:
        """The requests and slots that are held. Tests for leaks ask this by `collective_rpc`."""
        return self.model_runner.occupancy()

    def load_seconds(self) -> float:
        return self._load_seconds

    def reset_encoder_cache(self) -> None:
        """Text models have no encoder."""

    def check_health(self) -> None:
        if self._device is not None:
            self._device.check_health()

    def shutdown(self) -> None:
        if self._device is not None:
            self._device.close()
