"""The arithmetic that several kernels share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vllm_qaic.backends.sim.kernels.compiling import inlined, kernel, specialised, unrolled
from vllm_qaic.backends.sim.kernels.vectors import (
    CACHE_LINE,
    HAS_WIDE_REGISTERS,
    LANES,
    Pointer,
    Tile,
    lane_max,
    load_across,
    load_part,
    maximum,
    minimum,
    pointer,
    prefetch,
    size_of,
    splat_down,
    store_part,
    view,
    where,
    zeros,
)

# A tile of products is two vectors across, and has as many rows as fit in the registers. It has
# fewer if it also needs the integer sums of a block.
TILE_WIDTH = 2 * LANES
TILE_ROWS = 8 if HAS_WIDE_REGISTERS else 3
BLOCKED_TILE_ROWS = 6 if HAS_WIDE_REGISTERS else 2
# How far ahead of its reads a kernel asks for memory.
BYTES_AHEAD = 2048
# Adding this to a small float leaves its nearest integer, ties to even, in the low bits.
ROUNDER = np.float32(1.5 * 2**23)
LARGEST_INT16 = np.float32(32767)
# What the template below uses. `in_tiles` gives each copy its own.
multiply: Any = None
MOST_ROWS = 0


@inlined
def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` hold `count`."""
    return (count + size - 1) // size


@inlined
def exponential(x: Tile) -> Tile:
    """e ** x, to about 2e-7. It is 0 below -80, which keeps slow subnormals out of products."""
    power = minimum(80.0, x) * 1.44269504
    shifted = power + ROUNDER
    rest = power - (shifted - ROUNDER)
    # The Taylor series of 2 ** rest, for |rest| <= 1/2.
    series = (rest * 1.5403530e-4 + 1.3333558e-3) * rest + 9.6181291e-3
    series = ((series * rest + 5.5504109e-2) * rest + 2.4022651e-1) * rest + 6.9314718e-1
    whole = view((view(shifted, np.int32) + 127) << 23, np.float32)
    return where(x < -80.0, 0.0, (series * rest + 1.0) * whole)


@inlined
def peak_of(values: Pointer, count: int) -> np.float32:
    """The largest magnitude. NaN counts as the largest, so that rounding cannot hide it."""
    peaks = zeros(np.int32)
    for at in range(0, count, LANES):
        peaks = maximum(peaks, view(load_part(values + at, count - at), np.int32) & 0x7FFFFFFF)
    return view(lane_max(peaks), np.float32)


@inlined
def step_for(peak: np.float32, largest: np.float32) -> np.float32:
    """The step in which numbers up to `peak` round to integers up to `largest`. It is never 0."""
    return peak * (np.float32(1) / largest) + np.float32(2.0**-60)


@inlined
def rounded(values: Tile, per_step: np.float32) -> Tile:
    """Integers whose low 16 bits are `values * per_step`, rounded."""
    return view(values * per_step + ROUNDER, np.int32)


@kernel
def fill(target: Pointer, count: int, value: np.float32) -> None:
    """Set `count` floats."""
    for at in range(0, count, LANES):
        store_part(target + at, zeros(np.float32) + value, count - at)


@inlined
def fetch(start: Pointer, size: int) -> None:
    """Ask for `size` bytes that will soon be read."""
    for at in range(0, size, CACHE_LINE):
        prefetch(pointer(start, np.uint8) + at)


@inlined
def tile_row(source: Pointer) -> Tile:
    """The TILE_WIDTH lanes that start at an address."""
    return load_across(source, LANES, zeros(np.int32, 1, 2))


@inlined
def add_products(
    sums: Tile, left: Pointer, row_step: int, right: Pointer, steps: tuple[int, int], depth: int
) -> Tile:
    """Add `left @ right` to a tile. `steps` are those of `right`: down, and to its next vector."""
    for k in range(0, depth - 3, 4):
        sums = _add_four(sums, left + k, row_step, right + k * steps[0], steps)
    for k in range(depth & ~3, depth):
        sums = _add_one(k, sums, left, row_step, right, steps)
    return sums


def _add_product(
    k: int, sums: Tile, left: Pointer, row_step: int, right: Pointer, steps: tuple[int, int]
) -> Tile:
    right += k * steps[0]
    fetch(pointer(right, np.uint8) + BYTES_AHEAD, TILE_WIDTH * size_of(right))
    columns = load_across(right, steps[1], sums)
    return sums + splat_down(left + k, row_step, sums) * columns


_add_one = inlined(_add_product)
_add_four = unrolled(4)(_add_product)


def in_tiles(most_rows: int) -> Callable[[Callable], Any]:
    """Turn `function(tile, job, row)` into a kernel `(job, rows)` that covers the rows with tiles.

    `tile` is float32 zeros, TILE_WIDTH across. The function is compiled for each height.
    """

    def decorate(function: Callable) -> Any:  # noqa: ANN401
        name = f"{function.__module__}.{function.__name__}"
        return kernel(specialised(_cover, name, multiply=inlined(function), MOST_ROWS=most_rows))

    return decorate


def _cover(job: tuple, rows: int) -> None:
    row = 0
    while rows - row >= MOST_ROWS:
        multiply(zeros(np.float32, MOST_ROWS, 2), job, row)
        row += MOST_ROWS
    while MOST_ROWS > 4 and rows - row >= 4:
        multiply(zeros(np.float32, 4, 2), job, row)
        row += 4
    if MOST_ROWS > 3 and rows - row == 3:
        multiply(zeros(np.float32, 3, 2), job, row)
    elif MOST_ROWS > 2 and rows - row == 2:
        multiply(zeros(np.float32, 2, 2), job, row)
    elif rows - row == 1:
        multiply(zeros(np.float32, 1, 2), job, row)
