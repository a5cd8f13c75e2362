"""A cache of float32. A block of keys is [channels, positions], and one of values the reverse."""

import numpy as np

from vllm_qaic.backends.sim.kernels.attention.strips import CHUNK, STRIP, Chunk
from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.maths import (
    TILE_ROWS,
    add_products,
    fetch,
    in_tiles,
)
from vllm_qaic.backends.sim.kernels.vectors import LANES, Pointer, Tile, copy, pointer, store
from vllm_qaic.graph.microscaling import BLOCK

BLOCK_SIZE = STRIP * BLOCK


@kernel
def write(block: Pointer, position: int, is_key: bool, values: Pointer) -> None:
    """Put one position's 32 channels into a block."""
    if is_key:
        for channel in range(BLOCK):
            block[channel * STRIP + position] = values[channel]
    else:
        copy(block + position * BLOCK, values, BLOCK)


@kernel
def read(block: Pointer, position: int, is_key: bool, values: Pointer) -> None:
    """Undo `write`."""
    for channel in range(BLOCK):
        values[channel] = block[
            channel * STRIP + position if is_key else position * BLOCK + channel
        ]


@kernel
def prepare(cache: Pointer, query: Pointer, size: int) -> np.float32:
    """Leave a query as it is."""
    return np.float32(1)


@in_tiles(TILE_ROWS)
def _score(zero: Tile, chunk: Chunk, row: int) -> None:
    size = chunk.key_blocks * BLOCK
    for strip in range(0, chunk.strips, 2):
        for own in range(strip, strip + 2 if row == 0 else strip):
            fetch(pointer(chunk.values[own], np.float32), 4 * chunk.value_blocks * BLOCK_SIZE)
        keys = pointer(chunk.keys[strip], np.float32)
        steps = STRIP, (chunk.keys[strip + 1] - chunk.keys[strip]) >> 2
        scores = add_products(zero, chunk.queries + row * size, size, keys, steps, size)
        store(chunk.scores + row * CHUNK + strip * STRIP, scores, CHUNK)


@in_tiles(TILE_ROWS)
def _mix(zero: Tile, chunk: Chunk, row: int) -> None:
    size = chunk.value_blocks * BLOCK
    for channel in range(0, size, BLOCK):
        sums = zero
        for strip in range(chunk.strips):
            start = max(chunk.start, strip * STRIP)
            stop = min(chunk.stop, (strip + 1) * STRIP)
            values = pointer(chunk.values[strip], np.float32) + channel // BLOCK * BLOCK_SIZE
            values += start % STRIP * BLOCK
            weights = chunk.scores + row * CHUNK + start
            sums = add_products(sums, weights, CHUNK, values, (BLOCK, LANES), stop - start)
        store(chunk.mixed + row * size + channel, sums, size)


@kernel
def score(cache: Pointer, chunk: Chunk, rows: int) -> None:
    """Multiply the queries by the keys."""
    _score(chunk, rows)


@kernel
def mix(cache: Pointer, chunk: Chunk, rows: int) -> None:
    """Multiply the weights by the values."""
    _mix(chunk, rows)
