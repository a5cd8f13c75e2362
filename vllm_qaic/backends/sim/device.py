"""Run a simulator program."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from vllm_qaic.backends.protocol import ProgramSpec, Run, Tensor, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.backends.session import open_session
from vllm_qaic.backends.sim.packing import pack
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names


class SimDevice:
    def __init__(self, folder: Path, spec: ProgramSpec, threads: int | None) -> None:
        self.spec = spec
        self._session = open_session(folder / names.GRAPH_FILE, threads)
        logits, *retained = self._session.get_outputs()
        self._vocab_size = logits.shape[2]
        # A power-of-two stride would crowd every head into the same sets of the CPU's caches.
        length = spec.ctx_len + 17
        self._caches = {
            output.name.removesuffix(names.RETAINED_SUFFIX): np.zeros(
                (spec.slots, output.shape[1], length, output.shape[3]), np.float32
            )
            for output in retained
        }
        self.retained = {
            name: Tensor(cache[:, :, : spec.ctx_len].shape, cache.dtype)
            for name, cache in self._caches.items()
        }
        # Binding every layer's cache costs as much as a tenth of a decode step.
        self._binding = functools.lru_cache(maxsize=512)(self._bind_caches)

    def run(self, work: Sequence[Work]) -> list[np.ndarray]:
        self.check_health()
        check_work(work, self, self._vocab_size)
        logits = []
        for item in work:
            if isinstance(item, Run):
                logits.append(self._run_one(item))
            else:
                item.apply(self._caches)
        return logits

    def check_health(self) -> None:
        if self._session is None:
            raise DeviceError("The simulator has been closed.")

    def close(self) -> None:
        self._binding.cache_clear()
        self._caches.clear()
        self._session = None

    def _run_one(self, run: Run) -> np.ndarray:
        if not run.lengths.any():
            return np.empty((0, self._vocab_size), np.float32)
        slots, inputs = pack(run)
        binding = self._binding(slots)
        for name, array in zip(inputs._fields, inputs, strict=True):
            binding.bind_cpu_input(name, array)
        logits = np.empty((1, len(inputs.logit_tokens), self._vocab_size), np.float32)
        binding.bind_output(names.LOGITS, "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits[0]

    def _bind_caches(self, slots: range) -> onnxruntime.IOBinding:
        """One buffer as both past and present is what makes attention update it in place."""
        binding = self._session.io_binding()
        for name, cache in self._caches.items():
            view = cache[slots.start : slots.stop]
            where = ("cpu", 0, np.float32, view.shape, view.ctypes.data)
            binding.bind_input(name, *where)
            binding.bind_output(name + names.RETAINED_SUFFIX, *where)
        return binding
