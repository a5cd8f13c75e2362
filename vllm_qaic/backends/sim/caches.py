"""Retained state. The KV cache is laid out as `kernels/attention/` reads it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.pages import mapped_zeros
from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.backends.sim.kernels.attention import cache, floats, mxint8
from vllm_qaic.backends.sim.kernels.attention.strips import STRIP
from vllm_qaic.backends.sim.kernels.compiling import entry_point
from vllm_qaic.graph.microscaling import BLOCK
from vllm_qaic.graph.signature import CROSS_KEY, KEY, RING_KEY, Tensor, kind_of


class Cache(NamedTuple):
    """The sizes of one slot of a layer's keys or values. `size` is the head size."""

    heads: int
    length: int
    size: int
    # MXINT8. The host gets it as bfloat16, which holds each value exactly.
    narrow: bool
    # 0: as many as the program has.
    slots: int = 0

    @property
    def element(self) -> type:
        """Its type, to the graph and to the host."""
        return np.uint16 if self.narrow else np.float32


@functools.cache
def _copier(element: type) -> Callable:
    return entry_point(cache.transfer, element.__name__, ELEMENT=element).ctypes


def _is_key(name: str) -> bool:
    return kind_of(name) in (KEY, RING_KEY, CROSS_KEY)


class Caches:
    """The arrays that hold a program's state. They take memory only as they are written."""

    def __init__(
        self, caches: Mapping[str, Cache], others: Mapping[str, Sequence[int]], slots: int
    ) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.retained: dict[str, Tensor] = {}
        self._copiers: dict[str, Callable] = {}
        for name, saved in caches.items():
            own = Cache(*saved)
            outer = own.slots or slots, own.heads
            # A power-of-two stride would crowd every head into the same sets of the CPU's caches.
            strips = -(-own.length // STRIP) | 1
            blocks = -(-own.size // BLOCK)
            size = (mxint8 if own.narrow else floats).BLOCK_SIZE
            inner = (blocks, size) if _is_key(name) else (blocks * size,)
            self.arrays[name] = mapped_zeros((*outer, strips, *inner), own.element)
            # Stored KV entries have the values padded in this way.
            width = own.size if _is_key(name) else -(-own.size // STRIP) * STRIP
            self.retained[name] = Tensor((*outer, own.length, width), np.dtype(own.element))
            self._copiers[name] = _copier(own.element)
        for name, shape in others.items():
            self.arrays[name] = mapped_zeros(shape, np.float32)
            self.retained[name] = Tensor(tuple(shape), np.dtype(np.float32))

    def apply(self, transfer: Transfer) -> None:
        """Do a transfer, converting keys and values between the host's layout and the kernel's."""
        for name, array in transfer.arrays.items():
            held = self.arrays[name][transfer.slot]
            start = transfer.start
            count = transfer.length(name)
            if name in self._copiers:
                self._convert(name, held, transfer, array)
            elif transfer.upload:
                held[:, start : start + count] = array[transfer.index()]
            else:
                array[transfer.index()] = held[:, start : start + count]

    def _convert(self, name: str, held: np.ndarray, transfer: Transfer, array: np.ndarray) -> None:
        _, heads, _, width = self.retained[name].shape
        shape = heads, transfer.length(name), width
        if transfer.upload:
            host = np.ascontiguousarray(array[transfer.index()])
        else:
            host = np.empty(shape, held.dtype)
        for head, rows in zip(held, host, strict=True):
            cached = head.ctypes.data, transfer.start, len(rows), _is_key(name)
            self._copiers[name](*cached, rows.ctypes.data, width, transfer.upload)
        if not transfer.upload:
            array[transfer.index()] = host
