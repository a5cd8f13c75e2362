"""What the workers for all tasks share."""

import ctypes
import gc
from pathlib import Path
from typing import Any, TypeVar

import torch
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_qaic.backends.memory import use_memory_source
from vllm_qaic.backends.protocol import Loaded
from vllm_qaic.batching.timeline import Timeline
from vllm_qaic.compat import CacheQuestions
from vllm_qaic.errors import ConfigError
from vllm_qaic.multimodal.encoder_runner import EncoderRunner
from vllm_qaic.multimodal.plan import MultimodalPlan
from vllm_qaic.planner.build import Program
from vllm_qaic.planner.programs import obtain_encoder_program

_L = TypeVar("_L", bound=Loaded)


class BaseWorker(CacheQuestions, WorkerBase):
    _loaded: tuple[Loaded, ...] = ()
    _load_seconds = 0.0
    _encoder_runner: EncoderRunner | None = None

    def init_device(self) -> None:
        self._plan: Any = self.vllm_config.qaic_plan
        self.device = torch.device("cpu")
        self._timeline = Timeline()
        use_memory_source(self._plan.backend.memory)
        for backend in self._plan.backends:
            backend.replica = self.parallel_config.data_parallel_rank_local or 0

    def load_model(self) -> None:
        try:
            self._load()
        except BaseException:
            # The traceback would keep the chips for as long as the caller keeps the error.
            for program in self._loaded:
                program.close()
            raise

    def _load(self) -> None:
        """Load the programs, and give each to `_hold`."""
        raise NotImplementedError

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=self._load_seconds, encoder=0.0)

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        folder = self.vllm_config.profiler_config.torch_profiler_dir
        if not folder:
            raise ConfigError("To profile, give profiler_config a torch_profiler_dir.")
        if is_start:
            self._timeline.start(profile_prefix)
        else:
            self._timeline.stop(Path(folder))

    def load_seconds(self) -> float:
        return self._load_seconds

    def reset_encoder_cache(self) -> None:
        if self._encoder_runner:
            self._encoder_runner.reset_cache()

    def items_encoded(self) -> int:
        return self._encoder_runner.encoded if self._encoder_runner else 0

    def check_health(self) -> None:
        for program in self._loaded:
            program.check_health()

    def shutdown(self) -> None:
        for program in self._loaded:
            program.close()

    def sleep(self, level: int = 1) -> None:
        """The program is on disk, so both levels release everything."""
        for program in self._loaded:
            program.close()
        self._loaded = ()
        self.reset_encoder_cache()
        self._forget_state()
        # vLLM hides from the collector all that start-up made, and so the first program.
        was_frozen = gc.get_freeze_count()
        gc.unfreeze()
        gc.collect()
        if was_frozen:
            gc.freeze()
        # glibc would keep what has been freed.
        ctypes.CDLL(None).malloc_trim(0)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Weights and cache are one program, so the first tag brings both."""
        if not self._loaded:
            try:
                self.load_model()
            except BaseException:
                self.sleep()
                raise
            self._forget_state()

    def reload_weights(self) -> None:
        """Scripts call this after a sleep of level 2. Waking has read the weights already."""

    def _wake_for(self, scheduler_output: Any) -> None:
        """vLLM's /resume restarts the scheduler and does not wake the worker."""
        if scheduler_output.total_num_scheduled_tokens:
            self.wake_up()

    def _forget_state(self) -> None:
        """Drop all that the host knows of the device's retained state."""

    def _load_encoder(self, plan: MultimodalPlan) -> Program | None:
        program = None
        encoder = None
        if plan.encoder:
            program = obtain_encoder_program(self.vllm_config)
            encoder = self._hold(
                plan.encoder.backend.load_encoder(program.folder, plan.encoder.spec)
            )
        self._encoder_runner = EncoderRunner(plan, encoder, self._timeline)
        return program

    def _hold(self, program: _L) -> _L:
        self._loaded += (program,)
        return program


class StatelessWorker(BaseWorker):
    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {}

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """There is no cache."""
