"""What the workers for all tasks share."""

import ctypes
import gc
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_qaic.backends.protocol import Backend, Loaded
from vllm_qaic.compat import KVCacheConfigMixin
from vllm_qaic.cost.memory import gib
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.multimodal.encoder_runner import EncoderRunner
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.program.build import Program
from vllm_qaic.program.programs import Programs
from vllm_qaic.runtime.batching.timeline import Timeline
from vllm_qaic.worker.memory import bytes_in_use, profile_load
from vllm_qaic.worker.report import Loading, startup_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

logger = logging.getLogger(f"vllm.{__name__}")

_L = TypeVar("_L", bound=Loaded)


class BaseWorker(KVCacheConfigMixin, WorkerBase):
    """A worker's life cycle: it loads compiled programs, sleeps, wakes and closes them."""

    _loaded: tuple[Loaded, ...] = ()
    _load_seconds = 0.0
    _loaded_bytes = 0
    _encoder_runner: EncoderRunner | None = None

    def init_device(self) -> None:
        """Take the plan from vLLM's config, and tell its back ends which replica they serve."""
        self._plan: Plan = self.vllm_config.qaic_plan
        self._backends: dict[str, Backend] = self.vllm_config.qaic_backends
        self._programs = Programs(self.vllm_config)
        self.device = torch.device("cpu")
        self._timeline = Timeline()
        for backend in self._backends.values():
            backend.replica = self.parallel_config.data_parallel_rank_local or 0

    def load_model(self) -> None:
        """Compile each program unless it is cached, and load it on its device."""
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

    def _report(self, program: Program, started: float) -> None:
        """Note the time since `started`, and log the start-up report."""
        self._load_seconds = time.monotonic() - started
        loading = Loading(program, self._backends, self._load_seconds, self._loaded_bytes)
        logger.info("%s", startup_report(self._plan, loading))

    def update_max_model_len(self, max_model_len: int) -> None:
        """Take the context length that vLLM has settled on."""
        self.model_config.max_model_len = max_model_len

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Report the time that `load_model` took. Nothing is left to compile."""
        return CompilationTimes(language_model=self._load_seconds, encoder=0.0)

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """Start a trace of host and device time, or stop it and write its file."""
        folder = self.vllm_config.profiler_config.torch_profiler_dir
        if not folder:
            raise ConfigError("To profile, give profiler_config a torch_profiler_dir.")
        if is_start:
            self._timeline.start(profile_prefix)
        else:
            self._timeline.stop(Path(folder))

    def load_seconds(self) -> float:
        """How long the last load took, with any export and compile."""
        return self._load_seconds

    def loaded_bytes(self) -> int:
        """How much of the device's memory the main program took as it loaded."""
        return self._loaded_bytes

    def reset_encoder_cache(self) -> None:
        """Drop the cached outputs of the multimodal encoder."""
        if self._encoder_runner:
            self._encoder_runner.reset_cache()

    def items_encoded(self) -> int:
        """How many images or clips the multimodal encoder has run on."""
        return self._encoder_runner.encoded if self._encoder_runner else 0

    def check_health(self) -> None:
        """Raise DeviceError if any program can no longer run."""
        for program in self._loaded:
            program.check_health()

    def shutdown(self) -> None:
        """Close the programs, which releases their chips."""
        for program in self._loaded:
            program.close()

    def sleep(self, level: int = 1) -> None:
        """Close the programs, and log what that freed. They are on disk, so both levels agree."""
        before = bytes_in_use(self._backends[MAIN])
        self._release()
        after = bytes_in_use(self._backends[MAIN])
        if before is not None and after is not None:
            logger.info("Sleep freed %s of the device's memory.", gib(max(0, before - after)))

    def _release(self) -> None:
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
        """Load the programs again. Weights and cache are one program, so any tag brings both."""
        if not self._loaded:
            try:
                self.load_model()
            except BaseException:
                self._release()
                raise
            self._forget_state()

    def is_asleep(self) -> bool:
        """Whether the next step would have to load the programs first."""
        return not self._loaded

    def reload_weights(self) -> None:
        """Do nothing, since waking has read the weights. Scripts call this after a deep sleep."""

    def _wake_for(self, scheduler_output: "SchedulerOutput") -> None:
        """Wake if the step has work: vLLM's /resume restarts only the scheduler."""
        if scheduler_output.total_num_scheduled_tokens:
            self.wake_up()

    def _forget_state(self) -> None:
        """Drop all that the host knows of the device's retained state."""

    def _hold_measured(self, load: Callable[[], _L]) -> _L:
        """Load and hold the main program, and note how much memory it takes."""
        program, self._loaded_bytes = profile_load(self._backends[MAIN], lambda: self._hold(load()))
        return program

    def _hold(self, program: _L) -> _L:
        self._loaded += (program,)
        return program


class StatelessWorker(BaseWorker):
    """A worker whose program retains nothing from one run to the next."""

    def get_kv_cache_spec(self) -> dict[str, "AttentionSpec"]:
        """No layers, which tells vLLM that there is no KV cache."""
        return {}

    def initialize_from_config(self, kv_cache_config: "KVCacheConfig") -> None:
        """Do nothing, since there is no KV cache."""
