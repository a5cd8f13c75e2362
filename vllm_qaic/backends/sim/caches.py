"""Retained state. The KV cache is laid out as kernels/attention.c reads it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.pages import mapped_zeros
from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.graph.signature import CROSS_KEY, KEY, RING_KEY, Tensor, kind_of

_STRIP = 16
_INTERLEAVED = np.arange(_STRIP) % 8 * 2 + np.arange(_STRIP) // 8


class Cache(NamedTuple):
    """The sizes of one slot of a layer's keys or values. `size` is the head size."""

    heads: int
    length: int
    size: int
    # bfloat16, which holds an MXINT8 value exactly. Only the kernel computes with it.
    narrow: bool
    # 0: as many as the program has.
    slots: int = 0


class Caches:
    """The arrays that hold a program's state. They take memory only as they are written."""

    def __init__(
        self, caches: Mapping[str, Cache], others: Mapping[str, Sequence[int]], slots: int
    ) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.retained: dict[str, Tensor] = {}
        # Keys are stored across, in strips of positions.
        self._keys = {name for name in caches if kind_of(name) in (KEY, RING_KEY, CROSS_KEY)}
        for name, saved in caches.items():
            heads, length, size, narrow, own_slots = Cache(*saved)
            dtype = np.dtype(np.uint16 if narrow else np.float32)
            # A power-of-two stride would crowd every head into the same sets of the CPU's caches.
            strips = -(-length // _STRIP) | 1
            width = size if name in self._keys else -(-size // _STRIP) * _STRIP
            inner = (strips, size, _STRIP) if name in self._keys else (strips * _STRIP, width)
            self.arrays[name] = mapped_zeros((own_slots or slots, heads, *inner), dtype)
            self.retained[name] = Tensor((own_slots or slots, heads, length, width), dtype)
        for name, shape in others.items():
            self.arrays[name] = mapped_zeros(shape, np.float32)
            self.retained[name] = Tensor(tuple(shape), np.dtype(np.float32))

    def apply(self, transfer: Transfer) -> None:
        """Do a transfer, converting keys between the host's layout and the kernel's."""
        for name, array in transfer.arrays.items():
            cache = self.arrays[name][transfer.slot]
            start = transfer.start
            stop = transfer.start + transfer.length(name)
            where: tuple[slice | np.ndarray, ...] = (slice(None), slice(start, stop))
            if name in self._keys:
                strips, columns = np.divmod(np.arange(start, stop), _STRIP)
                columns = _INTERLEAVED[columns] if cache.dtype == np.uint16 else columns
                cache = cache.swapaxes(2, 3)
                where = (slice(None), strips, columns)
            if transfer.upload:
                cache[where] = array[transfer.index()]
            else:
                array[transfer.index()] = cache[where]
