"""A cache of MXINT8. Queries and weights are rounded to int16, with a step for each row.

A block is 512 int8, and then each position's step as bfloat16. The int8 lie in the pairs that a dot
product takes: [16 pairs of channels, positions, 2] for keys, and for values
[8 pairs of positions, channels, 2].
"""

import numpy as np

from vllm_qaic.backends.sim.kernels.attention.strips import CHUNK, STRIP, Chunk
from vllm_qaic.backends.sim.kernels.compiling import inlined, kernel, unrolled
from vllm_qaic.backends.sim.kernels.maths import (
    BLOCKED_TILE_ROWS,
    LARGEST_INT16,
    TILE_ROWS,
    in_tiles,
    peak_of,
    rounded,
    step_for,
)
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    Tile,
    dot_pairs,
    lane_numbers,
    load,
    load_across,
    local,
    maximum,
    minimum,
    pointer,
    prefetch,
    splat_down,
    store,
    to_floats,
    view,
    where,
    zeros,
)
from vllm_qaic.graph.microscaling import BLOCK

_ELEMENTS = STRIP * BLOCK
_BLOCK_BYTES = _ELEMENTS + 2 * STRIP
# In uint16, which is the cache's type to the graph.
BLOCK_SIZE = _BLOCK_BYTES // 2
_SMALLEST_PEAK = np.float32(2.0**-120).view(np.int32)


@inlined
def _layout(position: int, is_key: bool) -> tuple[int, int, int]:
    """Where a position's first channel is, and the steps to its second and to its third."""
    if is_key:
        return 2 * position, 1, 2 * STRIP
    return (position >> 1) * 2 * BLOCK + (position & 1), 2, 4


@kernel
def write(block: Pointer, position: int, is_key: bool, values: Pointer) -> None:
    """Round one position's 32 channels into a block."""
    peak = max(view(peak_of(values, BLOCK), np.int32), _SMALLEST_PEAK)
    # A peak that is not finite makes the step infinite, and so each product with it NaN.
    step = view(np.int32(peak & 0x7F800000), np.float32) / np.float32(64)
    block[_ELEMENTS // 2 + position] = view(step, np.int32) >> 16
    elements = local(np.int8, BLOCK)
    for at in range(0, BLOCK, LANES):
        steps = minimum(maximum(load(values + at) / step, -127.0), 127.0)
        store(elements + at, rounded(steps, np.float32(1)))
    first, second, third = _layout(position, is_key)
    for pair in range(BLOCK // 2):
        target = pointer(block, np.int8) + first + pair * third
        target[0] = elements[2 * pair]
        target[second] = elements[2 * pair + 1]


@kernel
def read(block: Pointer, position: int, is_key: bool, values: Pointer) -> None:
    """The values that `write` has rounded to."""
    step = view(np.int32(block[_ELEMENTS // 2 + position] << 16), np.float32)
    first, second, third = _layout(position, is_key)
    for pair in range(BLOCK // 2):
        source = pointer(block, np.int8) + first + pair * third
        values[2 * pair] = source[0] * step
        values[2 * pair + 1] = source[second] * step


@kernel
def prepare(cache: Pointer, query: Pointer, size: int) -> np.float32:
    """Round a query in place, and give its step."""
    step = step_for(peak_of(query, size), LARGEST_INT16)
    for at in range(0, size, LANES):
        store(pointer(query, np.int16) + at, rounded(load(query + at), np.float32(1) / step))
    return step


@inlined
def _steps_of(block: Pointer, across: int, like: Tile) -> Tile:
    return view(
        load_across(pointer(block + _ELEMENTS, np.int16), across >> 1, like) << 16, np.float32
    )


@unrolled(8)
def _add_pairs(
    pair: int, sums: Tile, left: Pointer, step: int, right: tuple[Pointer, int, int], ahead: Pointer
) -> Tile:
    """`right` is where the int8 start, and their steps down and across."""
    start, down, across = right
    prefetch(ahead + pair * _BLOCK_BYTES // 8)
    columns = load_across(start + pair * down, across, sums)
    return dot_pairs(sums, columns, splat_down(left + pair, step, sums))


@in_tiles(BLOCKED_TILE_ROWS)
def _score(zero: Tile, chunk: Chunk, row: int) -> None:
    size = chunk.key_blocks * BLOCK
    for strip in range(0, chunk.strips, 2):
        keys = pointer(chunk.keys[strip], np.int8)
        across = chunk.keys[strip + 1] - chunk.keys[strip]
        queries = pointer(chunk.queries + row * size, np.int32)
        scores = zero
        for block in range(chunk.key_blocks):
            sums = zeros(np.int32, zero)
            for half in range(2):
                ahead = pointer(chunk.values[strip + half], np.int8) + block * _BLOCK_BYTES
                right = keys + half * _ELEMENTS // 2, 2 * STRIP, across
                sums = _add_pairs(sums, queries + 8 * half, size, right, ahead)
            scores += to_floats(sums) * _steps_of(keys, across, zero)
            keys += _BLOCK_BYTES
            queries += BLOCK // 2
        scores *= splat_down(chunk.factors + row, 1, zero)
        store(chunk.scores + row * CHUNK + strip * STRIP, scores, CHUNK)


@kernel
def score(cache: Pointer, chunk: Chunk, rows: int) -> None:
    """Multiply the queries by the keys."""
    _score(chunk, rows)


@in_tiles(TILE_ROWS)
def _mix_block(zero: Tile, job: tuple[Chunk, int, np.float32], row: int) -> None:
    chunk, block, step = job
    size = chunk.value_blocks * BLOCK
    weights = pointer(chunk.scratch + CHUNK, np.int32) + row * CHUNK // 2
    ahead = pointer(chunk.next_keys, np.int8) + block * chunk.strips * _BLOCK_BYTES
    sums = zeros(np.int32, zero)
    for strip in range(chunk.strips):
        right = pointer(chunk.values[strip], np.int8) + block * _BLOCK_BYTES, 2 * BLOCK, 2 * LANES
        own = weights + strip * STRIP // 2
        sums = _add_pairs(sums, own, CHUNK // 2, right, ahead + strip * _BLOCK_BYTES)
    store(chunk.mixed + row * size + block * BLOCK, to_floats(sums) * step, size)


@kernel
def mix(cache: Pointer, chunk: Chunk, rows: int) -> None:
    """Multiply the weights by the values. A block's steps go into the weights before rounding."""
    steps = chunk.scratch
    weights = pointer(chunk.scratch + CHUNK, np.int16)
    count = chunk.strips * STRIP
    for block in range(chunk.value_blocks):
        for strip in range(chunk.strips):
            values = pointer(chunk.values[strip], np.int8) + block * _BLOCK_BYTES
            own = _steps_of(values, count, zeros(np.int32))
            positions = lane_numbers() + strip * STRIP
            own = where(positions < chunk.stop, where(positions >= chunk.start, own, 0.0), 0.0)
            store(steps + strip * STRIP, own)
        step = step_for(peak_of(steps, count), LARGEST_INT16)
        for at in range(0, count, STRIP):
            factors = load(steps + at) * (np.float32(1) / step)
            for row in range(rows):
                store(
                    weights + row * CHUNK + at,
                    rounded(load(chunk.scores + row * CHUNK + at), factors),
                )
        _mix_block((chunk, block, step), rows)
