"""MXFP6 weights, held exactly in 6.25 bits, times rows that are rounded to int8 in blocks of 32.

The 64 values of E2M3, counted in eighths, are 16 runs of 4 that step by 4. So a weight's code is a
nibble that picks where its run starts, with 2 bits of steps above it.

A block of a panel is two halves of 16 depths, and then an exponent for each column. A half is three
arrays of [columns, 4 depths] bytes. Each has its own depths' codes, and above them 2 bits of the
codes of the last 4 depths.
"""

import numpy as np
from numba import types

from vllm_qaic.backends.sim.kernels.compiling import by_element, inlined, kernel, unrolled
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL, Product
from vllm_qaic.backends.sim.kernels.maths import (
    BLOCKED_TILE_ROWS,
    BYTES_AHEAD,
    ROUNDER,
    fetch,
    in_tiles,
    peak_of,
    rounded,
    step_for,
    tile_row,
)
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    LARGEST_TABLE,
    Pointer,
    Tile,
    dot_bytes,
    lane_sum,
    load,
    look_up,
    pointer,
    rows_of,
    splat_down,
    store,
    to_floats,
    vector_of,
    view,
    zeros,
)
from vllm_qaic.graph.microscaling import BLOCK

_RUN_STARTS = np.array([0, 1, 2, 3, 16, 18, 32, 48, -12, -13, -14, -15, -28, -30, -44, -60])
# Each code's value.
EIGHTHS = (_RUN_STARTS + 4 * np.arange(4)[:, None]).ravel()
_CODE_BYTES = PANEL * BLOCK * 6 // 8
BLOCK_BYTES = _CODE_BYTES + PANEL
# That of a step of 2 ** -64. A smaller one times a row's step could leave float32's range.
SMALLEST_EXPONENT = 63
# An unpacked weight is this much too large, as the dot product takes one side unsigned.
_OFFSET = 64
_TABLE = vector_of(np.resize((EIGHTHS + _OFFSET)[:LARGEST_TABLE], 4 * LANES).astype(np.uint8))
# A prepared block, in int32: its 32 bytes, what undoes the offset, and its step.
_UNDO = BLOCK // 4
_STEP = _UNDO + 1
_ROUNDED_BLOCK = _STEP + 1
# An unpacked block, in int32: 8 rows of 4 depths, and then the steps.
_UNPACKED_BLOCK = (BLOCK // 4 + 1) * PANEL
_ROUNDER_BITS = int(ROUNDER.view(np.int32))


@kernel
def row_sizes(weights: Pointer, blocks: int, block_size: int) -> tuple[int, int]:
    """The weights' depth, and the int32 in a prepared row."""
    return blocks * BLOCK, blocks * _ROUNDED_BLOCK + 1


@kernel
def prepare(weights: Pointer, row: Pointer, blocks: int, block_size: int, out: Pointer) -> None:
    """Round a row. Its blocks are followed by where its sums start: 0, or NaN if it overflowed."""
    start = np.float32(0)
    for block in range(blocks):
        step = step_for(peak_of(row + block * BLOCK, BLOCK), np.float32(127))
        out[block * _ROUNDED_BLOCK + _STEP] = view(step, np.int32)
        start += step * np.float32(0)
    out[blocks * _ROUNDED_BLOCK] = view(start, np.int32)
    # A loop of its own, so that no block waits for the one before it.
    for block in range(blocks):
        values = row + block * BLOCK
        to = out + block * _ROUNDED_BLOCK
        per_step = np.float32(1) / view(to[_STEP], np.float32)
        low = rounded(load(values), per_step)
        high = rounded(load(values + LANES), per_step)
        store(pointer(to, np.uint8), low)
        store(pointer(to, np.uint8) + LANES, high)
        to[_UNDO] = -_OFFSET * (lane_sum((low - _ROUNDER_BITS) + (high - _ROUNDER_BITS)))


@inlined
def _decode(codes: Tile) -> Tile:
    if LARGEST_TABLE == 64:
        return look_up(_TABLE(), codes)
    return look_up(_TABLE(), codes) + ((codes >> 2) & 0x0C0C0C0C)


@inlined
def _packed_half(block: Pointer, half: int) -> tuple[Tile, Tile, Tile, Tile]:
    """16 depths of a panel, 4 to a tile."""
    arrays = pointer(block, np.int32) + 3 * half * PANEL
    a = tile_row(arrays)
    b = tile_row(arrays + PANEL)
    c = tile_row(arrays + 2 * PANEL)
    d = ((a >> 6) & 0x03030303) | ((b >> 4) & 0x0C0C0C0C) | ((c >> 2) & 0x30303030)
    return _decode(a), _decode(b), _decode(c), _decode(d)


@inlined
def _unpacked_half(block: Pointer, half: int) -> tuple[Tile, Tile, Tile, Tile]:
    at = block + 4 * half * PANEL
    return tile_row(at), tile_row(at + PANEL), tile_row(at + 2 * PANEL), tile_row(at + 3 * PANEL)


@inlined
def _packed_steps(block: Pointer) -> Tile:
    """What each column's step adds to the bits of a float32 that it multiplies."""
    return (tile_row(block + _CODE_BYTES) - 127) << 23


@inlined
def _unpacked_steps(block: Pointer) -> Tile:
    return tile_row(block + BLOCK // 4 * PANEL)


_half_of = by_element({types.uint8: _packed_half, types.int32: _unpacked_half})
_steps_of = by_element({types.uint8: _packed_steps, types.int32: _unpacked_steps})


@unrolled(2)
def _add_halves(half: int, sums: Tile, block: Pointer, rows: Pointer, step: int) -> Tile:
    a, b, c, d = _half_of(block, half)
    quads = rows + 4 * half
    sums = dot_bytes(sums, a, splat_down(quads, step, sums))
    sums = dot_bytes(sums, b, splat_down(quads + 1, step, sums))
    sums = dot_bytes(sums, c, splat_down(quads + 2, step, sums))
    return dot_bytes(sums, d, splat_down(quads + 3, step, sums))


@inlined
def _add_block(totals: Tile, block: Pointer, rows: Pointer, step: int) -> Tile:
    sums = zeros(np.int32, totals) + splat_down(rows + _UNDO, step, totals)
    sums = _add_halves(sums, block, rows, step)
    # A weight's step is a power of two. To add exponents leaves the multipliers to the products.
    steps = _steps_of(block) + splat_down(rows + _STEP, step, totals)
    return totals + to_floats(sums) * view(steps, np.float32)


@inlined
def _first_totals(like: Tile, product: Product, row: int) -> Tile:
    starts = product.rows + row * product.row_step + product.blocks * _ROUNDED_BLOCK
    return like + splat_down(pointer(starts, np.float32), product.row_step, like)


@kernel
def _multiply_one(product: Product) -> None:
    """One row is bound by memory, so it takes the packed weights as they arrive."""
    totals = _first_totals(zeros(np.float32, 1, 2), product, 0)
    for index in range(product.blocks):
        block = product.panel + index * BLOCK_BYTES
        fetch(block + BYTES_AHEAD, BLOCK_BYTES)
        totals = _add_block(totals, block, product.rows + index * _ROUNDED_BLOCK, 0)
    store(product.out, totals)


@kernel
def _unpack(product: Product) -> None:
    for index in range(product.blocks):
        block = product.panel + index * BLOCK_BYTES
        to = product.scratch + index * _UNPACKED_BLOCK
        for half in range(2):
            for weights in _packed_half(block, half):
                store(to, weights)
                to += PANEL
        store(to, _packed_steps(block))


@in_tiles(BLOCKED_TILE_ROWS)
def _multiply_unpacked(zero: Tile, job: tuple[Product, int], row: int) -> None:
    product, count = job
    totals = _first_totals(zero, product, row)
    # The tiles share the work of asking for the next panel.
    start = BLOCK_BYTES * row // count
    stop = BLOCK_BYTES * (row + rows_of(totals)) // count
    ahead = product.panel + (BLOCK_BYTES + start) * product.blocks
    for index in range(product.blocks):
        fetch(ahead + index * (stop - start), stop - start)
        rows = product.rows + row * product.row_step + index * _ROUNDED_BLOCK
        totals = _add_block(
            totals, product.scratch + index * _UNPACKED_BLOCK, rows, product.row_step
        )
    store(product.out + row * PANEL, totals, PANEL)


@kernel
def multiply(weights: Pointer, product: Product, rows: int) -> None:
    """Compute a product."""
    if rows == 1:
        _multiply_one(product)
    else:
        _unpack(product)
        _multiply_unpacked((product, rows), rows)
