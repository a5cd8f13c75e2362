"""MXFP6 weights, held exactly in 6.25 bits, times rows that are rounded to int8 in blocks of 32.

The 64 values of E2M3, counted in eighths, are 16 runs of 4 that step by 4. So an element is a
nibble that picks where its run starts, and 2 bits of steps.

A block of a panel is 4 parts of 8 depths, and then an exponent for each column. A part has three
arrays, each 8 columns by 4 depths. The first two hold the nibbles of 4 depths each, with the other
8 columns in their high halves. The third holds the steps of all four, from its low bits up.
"""

import numpy as np

from vllm_qaic.backends.sim.kernels.compiling import inlined, kernel
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL, STRIPE, Product
from vllm_qaic.backends.sim.kernels.maths import (
    ROUNDER,
    TILE_COLUMNS,
    fetch,
    in_tiles,
    peak_of,
    rounded,
    step_for,
)
from vllm_qaic.backends.sim.kernels.vectors import (
    HAS_WIDE_REGISTERS,
    LANES,
    Pointer,
    Tile,
    dot_bytes,
    lane_numbers,
    lane_sum,
    load,
    load_across,
    load_twice_across,
    look_up,
    pointer,
    rotate_right,
    splat_down,
    store,
    to_floats,
    view,
    where,
    zeros,
)
from vllm_qaic.graph.microscaling import BLOCK

RUN_STARTS = np.array([0, 1, 2, 3, 16, 18, 32, 48, -12, -13, -14, -15, -28, -30, -44, -60])
BLOCK_BYTES = 400
_PARTS = 4
_PART_BYTES = 96
# An unpacked weight is this much too large, as the dot product takes one side unsigned.
_OFFSET = 64
_TABLE = tuple(int(n) for n in (RUN_STARTS + _OFFSET).astype(np.uint8).view(np.int32))
# A prepared block, in int32: its 32 bytes, what undoes the offset, and its step.
_UNDO = BLOCK // 4
_STEP = _UNDO + 1
_ROUNDED_BLOCK = _STEP + 1
# An unpacked block of a stripe, in int32: 8 rows of 4 depths, and then the steps.
_UNPACKED_BLOCK = (2 * _PARTS + 1) * STRIPE
_MOST_ROWS = 6 if HAS_WIDE_REGISTERS else 4
_BLOCKS_AHEAD = 6
_ROUNDER_BITS = int(ROUNDER.view(np.int32))


@kernel
def row_sizes(weights: Pointer, blocks: int, block_size: int) -> tuple[int, int]:
    """The weights' depth, and the int32 in a prepared row."""
    return blocks * BLOCK, blocks * _ROUNDED_BLOCK


@kernel
def prepare(weights: Pointer, row: Pointer, blocks: int, block_size: int, out: Pointer) -> None:
    """Round a row."""
    for block in range(blocks):
        values, to = row + block * BLOCK, out + block * _ROUNDED_BLOCK
        step = step_for(peak_of(values, BLOCK), np.float32(127))
        low = rounded(load(values), np.float32(1) / step)
        high = rounded(load(values + LANES), np.float32(1) / step)
        store(pointer(to, np.uint8), low)
        store(pointer(to, np.uint8) + LANES, high)
        to[_UNDO] = -_OFFSET * (lane_sum(low + high) - BLOCK * _ROUNDER_BITS)
        to[_STEP] = view(step, np.int32)


@inlined
def _unpack_part(part: Pointer, panel_step: int) -> tuple[Tile, Tile]:
    """A part of each panel, as two vectors of 4 depths."""
    like = zeros(np.int32, 1, TILE_COLUMNS)
    arrays, step = pointer(part, np.int32), panel_step >> 2
    quarter = lane_numbers() & 3
    table = where(quarter < 1, zeros(np.int32) + _TABLE[0], _TABLE[1])
    table = where(quarter < 2, table, where(quarter < 3, zeros(np.int32) + _TABLE[2], _TABLE[3]))
    half = lane_numbers() >> 3
    first = look_up(table, (load_twice_across(arrays, step, like) >> half * 4) & 0x0F0F0F0F)
    second = look_up(table, (load_twice_across(arrays + 8, step, like) >> half * 4) & 0x0F0F0F0F)
    steps = load_twice_across(arrays + 16, step, like)
    first += rotate_right(steps, half * 2 + 30) & 0x0C0C0C0C
    second += (steps >> half * 2 + 2) & 0x0C0C0C0C
    return first, second


@inlined
def _steps_of(block: Pointer, panel_step: int) -> Tile:
    like = zeros(np.int32, 1, TILE_COLUMNS)
    return view(load_across(block + _PARTS * _PART_BYTES, panel_step, like) << 23, np.float32)


@kernel
def _multiply_one(product: Product) -> None:
    """One row is bound by memory, so it takes the packed weights as they arrive."""
    totals = zeros(np.float32, 1, TILE_COLUMNS)
    ahead = product.panels + TILE_COLUMNS * product.blocks * BLOCK_BYTES
    for index in range(product.blocks):
        block, row = product.panels + index * BLOCK_BYTES, product.rows + index * _ROUNDED_BLOCK
        fetch(ahead + index * TILE_COLUMNS * BLOCK_BYTES, TILE_COLUMNS * BLOCK_BYTES)
        sums = zeros(np.int32, totals) + row[_UNDO]
        for part in range(_PARTS):
            first, second = _unpack_part(block + part * _PART_BYTES, product.panel_step)
            sums = dot_bytes(sums, first, row[2 * part])
            sums = dot_bytes(sums, second, row[2 * part + 1])
        steps = _steps_of(block, product.panel_step) * view(row[_STEP], np.float32)
        totals += to_floats(sums) * steps
    store(product.out, totals)


@kernel
def _unpack(product: Product) -> None:
    for index in range(product.blocks):
        block = product.panels + index * BLOCK_BYTES
        to = product.scratch + index * _UNPACKED_BLOCK
        for part in range(_PARTS):
            first, second = _unpack_part(block + part * _PART_BYTES, product.panel_step)
            store(to + 2 * part * STRIPE, first)
            store(to + (2 * part + 1) * STRIPE, second)
        store(to + 2 * _PARTS * STRIPE, view(_steps_of(block, product.panel_step), np.int32))


@in_tiles(_MOST_ROWS)
def _multiply_unpacked(totals: Tile, product: Product, row: int) -> None:
    step = product.row_step
    # The first three tiles each ask for a third of the next stripe.
    share = TILE_COLUMNS * BLOCK_BYTES // 3 + 1
    ahead = product.panels + (3 + row // _MOST_ROWS) * share * product.blocks
    for index in range(product.blocks):
        weights = product.scratch + index * _UNPACKED_BLOCK
        rows = product.rows + row * step + index * _ROUNDED_BLOCK
        if row < 3 * _MOST_ROWS:
            fetch(ahead + index * share, share)
        sums = zeros(np.int32, totals) + splat_down(rows + _UNDO, step, totals)
        for quad in range(2 * _PARTS):
            columns = load_across(weights + quad * STRIPE, PANEL, totals)
            sums = dot_bytes(sums, columns, splat_down(rows + quad, step, totals))
        steps = view(load_across(weights + 2 * _PARTS * STRIPE, PANEL, totals), np.float32)
        totals += to_floats(sums) * (
            steps * view(splat_down(rows + _STEP, step, totals), np.float32)
        )
    store(product.out + row * STRIPE, totals, STRIPE)


@kernel
def multiply(weights: Pointer, product: Product, rows: int) -> None:
    """Compute a product."""
    if rows == 1:
        _multiply_one(product)
    else:
        _unpack(product)
        _multiply_unpacked(product, rows)
