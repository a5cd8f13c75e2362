"""Write and read a position in a cache of either format, for the operator and for the host."""

from typing import Any

import numpy as np
from numba import types

from vllm_qaic.backends.sim.kernels.attention import floats, mxint8
from vllm_qaic.backends.sim.kernels.attention.strips import STRIP
from vllm_qaic.backends.sim.kernels.compiling import by_element, kernel
from vllm_qaic.backends.sim.kernels.maths import ceil_div
from vllm_qaic.backends.sim.kernels.vectors import Pointer, local, pointer, size_of
from vllm_qaic.graph.microscaling import BLOCK

FORMATS = {types.float32: floats, types.uint16: mxint8}
_write = by_element({dtype: own.write for dtype, own in FORMATS.items()})
_read = by_element({dtype: own.read for dtype, own in FORMATS.items()})
# The cache's element, for the template below. `entry_point` gives each copy its own.
ELEMENT: Any = None


@kernel
def block_size(cache: Pointer) -> int:
    """The elements in a block."""
    return floats.BLOCK_SIZE if size_of(cache) == 4 else mxint8.BLOCK_SIZE


@kernel
def write_position(head: Pointer, index: int, is_key: bool, values: Pointer, blocks: int) -> None:
    """Write so many blocks of channels at an index of one head's cache."""
    strip = head + index // STRIP * blocks * block_size(head)
    for block in range(blocks):
        _write(strip + block * block_size(head), index % STRIP, is_key, values + block * BLOCK)


def transfer(
    head: int, start: int, count: int, is_key: int, host: int, width: int, upload: int
) -> int:
    """The template that copies `count` positions between a head's cache and the host.

    The host's rows are `width` float32, or for MXINT8 bfloat16, which holds each value exactly.
    """
    cache = pointer(head, ELEMENT)
    blocks = ceil_div(width, BLOCK)
    values = local(np.float32, BLOCK)
    bits = pointer(values, np.uint32)
    shift = 32 - 8 * size_of(cache)
    for index in range(start, start + count):
        for block in range(blocks):
            at = cache + (index // STRIP * blocks + block) * block_size(cache)
            row = pointer(host, ELEMENT) + (index - start) * width + block * BLOCK
            channels = min(BLOCK, width - block * BLOCK)
            if upload:
                for channel in range(BLOCK):
                    bits[channel] = 0
                for channel in range(channels):
                    if shift:
                        bits[channel] = np.uint32(row[channel]) << shift
                    else:
                        values[channel] = row[channel]
                _write(at, index % STRIP, is_key != 0, values)
            else:
                _read(at, index % STRIP, is_key != 0, values)
                for channel in range(channels):
                    row[channel] = bits[channel] >> shift if shift else values[channel]
    return 0
