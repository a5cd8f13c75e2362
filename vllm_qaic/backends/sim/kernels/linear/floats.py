"""Weights of float16 or float32, in float32 arithmetic. A block is one depth of a panel."""

import numpy as np

from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL, Product
from vllm_qaic.backends.sim.kernels.maths import TILE_ROWS, add_products, in_tiles
from vllm_qaic.backends.sim.kernels.vectors import (
    LANES,
    Pointer,
    Tile,
    copy,
    pointer,
    store,
)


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
    sums = add_products(sums, left, product.row_step, product.panel, (PANEL, LANES), product.blocks)
    store(product.out + row * PANEL, sums, PANEL)


@kernel
def multiply(weights: Pointer, product: Product, rows: int) -> None:
    """Compute a product."""
    _multiply(product, rows)
