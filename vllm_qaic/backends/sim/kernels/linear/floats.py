"""Weights of float16 or float32, in float32 arithmetic. A block is one depth of a panel."""

import numpy as np

from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.linear.panels import BYTES_AHEAD, PANEL, Product
from vllm_qaic.backends.sim.kernels.maths import TILE_ROWS, add_products, fetch, in_tiles
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    Tile,
    copy,
    pointer,
    size_of,
    store,
)

# Depths between two requests for the weights that come next.
_STRETCH = 8


@kernel
def row_sizes(weights: Pointer, blocks: int, block_size: int) -> tuple[int, int]:
    """The weights' depth, and the int32 in a prepared row."""
    return blocks, blocks


@kernel
def prepare(weights: Pointer, row: Pointer, blocks: int, block_size: int, out: Pointer) -> None:
    """Copy a row."""
    copy(pointer(out, np.float32), row, blocks)


@in_tiles(TILE_ROWS)
def _multiply(sums: Tile, product: Product, row: int) -> None:
    left = pointer(product.rows, np.float32) + row * product.row_step
    ahead = pointer(product.panel, np.uint8) + BYTES_AHEAD
    for start in range(0, product.blocks, _STRETCH):
        if row == 0:
            size = PANEL * size_of(product.panel)
            fetch(ahead + start * size, _STRETCH * size)
        right, depth = product.panel + start * PANEL, min(_STRETCH, product.blocks - start)
        sums = add_products(sums, left + start, product.row_step, right, (PANEL, LANES), depth)
    store(product.out + row * PANEL, sums, PANEL)


@kernel
def multiply(weights: Pointer, product: Product, rows: int) -> None:
    """Compute a product."""
    _multiply(product, rows)
