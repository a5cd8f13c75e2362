"""Retained state. The KV cache is laid out as kernels/attention.c reads it."""

from collections.abc import Mapping, Sequence

import numpy as np

from vllm_qaic.backends.protocol import ProgramSpec, Tensor, Transfer

_STRIP = 16
_INTERLEAVED = np.arange(_STRIP) % 8 * 2 + np.arange(_STRIP) // 8


class Caches:
    """The system gives these arrays memory only as they are written."""

    def __init__(
        self,
        heads: Mapping[str, tuple[int, int]],
        others: Mapping[str, Sequence[int]],
        spec: ProgramSpec,
    ) -> None:
        """`heads` gives each KV cache's number of heads and their size, and `others` shapes."""
        # bfloat16 holds an MXINT8 value exactly. Only the kernel computes with it.
        dtype = np.dtype(np.uint16 if spec.mxint8_kv else np.float32)
        self._columns = _INTERLEAVED if spec.mxint8_kv else np.arange(_STRIP)
        # A power-of-two stride would crowd every head into the same sets of the CPU's caches.
        strips = -(-spec.ctx_len // _STRIP) | 1
        self.arrays: dict[str, np.ndarray] = {}
        self.retained: dict[str, Tensor] = {}
        for name, (count, size) in heads.items():
            width = size if _is_key(name) else -(-size // _STRIP) * _STRIP
            inner = (strips, size, _STRIP) if _is_key(name) else (strips * _STRIP, width)
            self.arrays[name] = np.zeros((spec.slots, count, *inner), dtype)
            self.retained[name] = Tensor((spec.slots, count, spec.ctx_len, width), dtype)
        for name, shape in others.items():
            self.arrays[name] = np.zeros(shape, np.float32)
            self.retained[name] = Tensor(tuple(shape), np.dtype(np.float32))

    def apply(self, transfer: Transfer) -> None:
        for name, array in transfer.arrays.items():
            cache = self.arrays[name][transfer.slot]
            start, stop = transfer.start, transfer.start + transfer.length(name)
            where: tuple[slice | np.ndarray, ...] = (slice(None), slice(start, stop))
            if _is_key(name):
                strips, columns = np.divmod(np.arange(start, stop), _STRIP)
                cache, where = cache.swapaxes(2, 3), (slice(None), strips, self._columns[columns])
            if transfer.upload:
                cache[where] = array[transfer.index()]
            else:
                array[transfer.index()] = cache[where]


def _is_key(name: str) -> bool:
    return name.startswith("past_key")
