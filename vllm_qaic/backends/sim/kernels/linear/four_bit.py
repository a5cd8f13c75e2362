"""4-bit weights, times rows that are rounded to int16 in the same blocks.

A block is the depths that share a scale and a zero point. It has an int32 for each 8 depths of
each column. Then come the columns' scales, and their zero points times those, as float32. An
int32's low half has the even depths from its low bits up, and its high half the odd ones.
"""

import numpy as np

from vllm_qaic.backends.sim.kernels.compiling import inlined, kernel, unrolled
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL, Product
from vllm_qaic.backends.sim.kernels.maths import (
    BLOCKED_TILE_ROWS,
    BYTES_AHEAD,
    LARGEST_INT16,
    fetch,
    in_tiles,
    peak_of,
    rounded,
    step_for,
    tile_row,
)
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    Tile,
    dot_pairs,
    lane_sum,
    load,
    pointer,
    rows_of,
    splat_down,
    store,
    to_floats,
    view,
    zeros,
)


@inlined
def _depths_in(block_size: int) -> int:
    return (block_size // PANEL - 2) * 8


@kernel
def row_sizes(weights: Pointer, blocks: int, block_size: int) -> tuple[int, int]:
    """The weights' depth, and the int32 in a prepared row."""
    depths = _depths_in(block_size)
    return blocks * depths, blocks * (depths // 2 + 2)


@kernel
def prepare(weights: Pointer, row: Pointer, blocks: int, block_size: int, out: Pointer) -> None:
    """Round a row. Each block's int16 are followed by their step, and their sum times it."""
    depths = _depths_in(block_size)
    for block in range(blocks):
        values = row + block * depths
        to = out + block * (depths // 2 + 2)
        step = step_for(peak_of(values, depths), LARGEST_INT16)
        sums = zeros(np.int32)
        for at in range(0, depths, LANES):
            store(pointer(to, np.int16) + at, rounded(load(values + at), np.float32(1) / step))
            sums += load(pointer(to, np.int16) + at)
        to[depths // 2] = view(step, np.int32)
        to[depths // 2 + 1] = view(np.float32(lane_sum(sums)) * step, np.int32)


@unrolled(4)
def _add_eight(pair: int, sums: Tile, codes: Tile, rows: Pointer, step: int) -> Tile:
    return dot_pairs(sums, (codes >> 4 * pair) & 0x000F000F, splat_down(rows + pair, step, sums))


@in_tiles(BLOCKED_TILE_ROWS)
def _multiply(totals: Tile, product: Product, row: int) -> None:
    step = product.row_step
    weights = product.panel
    rows = product.rows + row * step
    for _ in range(product.blocks):
        # Two sums, so that one row does not wait for each product in turn.
        sums = others = zeros(np.int32, totals)
        for _ in range(_depths_in(product.block_size) // 16):
            fetch(pointer(weights, np.uint8) + BYTES_AHEAD, 8 * PANEL)
            sums = _add_eight(sums, tile_row(weights), rows, step)
            if rows_of(totals) > 2:
                sums = _add_eight(sums, tile_row(weights + PANEL), rows + 4, step)
            else:
                others = _add_eight(others, tile_row(weights + PANEL), rows + 4, step)
            weights += 2 * PANEL
            rows += 8
        fetch(pointer(weights, np.uint8) + BYTES_AHEAD, 8 * PANEL)
        scales = pointer(weights, np.float32)
        facts = pointer(rows, np.float32)
        totals += to_floats(sums + others) * (tile_row(scales) * splat_down(facts, step, totals))
        totals -= tile_row(scales + PANEL) * splat_down(facts + 1, step, totals)
        weights += 2 * PANEL
        rows += 2
    store(product.out + row * PANEL, totals, PANEL)


@kernel
def multiply(weights: Pointer, product: Product, rows: int) -> None:
    """Compute a product."""
    _multiply(product, rows)
