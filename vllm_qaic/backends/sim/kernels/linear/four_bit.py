"""4-bit weights, times rows that are rounded to int16, which is finer than a card's fp16.

A block is the depths that share a scale and a zero point. It has a vector of int32 for each 8
depths, and then two of float32: the scales, and the zero points times those. A lane is one column.
Its low half has the even depths from its low bits up, and its high half the odd ones.
"""

import numpy as np

from vllm_qaic.backends.sim.kernels.compiling import inlined, kernel
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL, STRIPE, Product
from vllm_qaic.backends.sim.kernels.maths import (
    LARGEST_INT16,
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
    dot_pairs,
    lane_sum,
    load,
    load_across,
    pointer,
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
        values, to = row + block * depths, out + block * (depths // 2 + 2)
        step = step_for(peak_of(values, depths), LARGEST_INT16)
        sums = zeros(np.int32)
        for at in range(0, depths, LANES):
            store(pointer(to, np.int16) + at, rounded(load(values + at), np.float32(1) / step))
            sums += load(pointer(to, np.int16) + at)
        to[depths // 2] = view(step, np.int32)
        to[depths // 2 + 1] = view(np.float32(lane_sum(sums)) * step, np.int32)


@in_tiles(6 if HAS_WIDE_REGISTERS else 4)
def _multiply(totals: Tile, product: Product, row: int) -> None:
    step, across = product.row_step, product.panel_step
    weights, rows = product.panels, product.rows + row * step
    ahead = product.panels + TILE_COLUMNS * product.blocks * product.block_size
    for _ in range(product.blocks):
        if row == 0:
            fetch(ahead, 4 * TILE_COLUMNS * product.block_size)
            ahead += TILE_COLUMNS * product.block_size
        sums = zeros(np.int32, totals)
        for _ in range(_depths_in(product.block_size) // 8):
            codes = load_across(weights, across, totals)
            for pair in range(4):
                columns = (codes >> 4 * pair) & 0x000F000F
                sums = dot_pairs(sums, columns, splat_down(rows + pair, step, totals))
            weights += PANEL
            rows += 4
        scales, facts = pointer(weights, np.float32), pointer(rows, np.float32)
        steps = load_across(scales, across, totals) * splat_down(facts, step, totals)
        totals += to_floats(sums) * steps
        totals -= load_across(scales + PANEL, across, totals) * splat_down(facts + 1, step, totals)
        weights += 2 * PANEL
        rows += 2
    store(product.out + row * STRIPE, totals, STRIPE)


@kernel
def multiply(weights: Pointer, product: Product, rows: int) -> None:
    """Compute a product."""
    _multiply(product, rows)
