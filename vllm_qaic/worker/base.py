"""What the workers for all tasks share."""

from pathlib import Path
from typing import Any, TypeVar

import torch
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_qaic.backends.memory import use_memory_source
from vllm_qaic.backends.protocol import Loaded
from vllm_qaic.compat import CacheQuestions
from vllm_qaic.errors import ConfigError
from vllm_qaic.worker.timeline import Timeline

_L = TypeVar("_L", bound=Loaded)


class BaseWorker(CacheQuestions, WorkerBase):
    _loaded: tuple[Loaded, ...] = ()
    _load_seconds = 0.0

    def init_device(self) -> None:
        self._plan: Any = self.vllm_config.qaic_plan
        self.device = torch.device("cpu")
        self._timeline = Timeline()
        use_memory_source(self._plan.backend.memory)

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
        """Only a model with an encoder beside its decoder has one."""

    def check_health(self) -> None:
        for program in self._loaded:
            program.check_health()

    def shutdown(self) -> None:
        for program in self._loaded:
            program.close()

    def _hold(self, program: _L) -> _L:
        self._loaded += (program,)
        return program
