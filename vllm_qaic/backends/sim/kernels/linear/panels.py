"""What the operator gives a format to multiply. A panel is 16 columns of a weight."""

from typing import NamedTuple

from vllm_qaic.backends.sim.kernels.maths import TILE_COLUMNS
from vllm_qaic.backends.sim.kernels.vectors import LANES, Pointer

PANEL = LANES
# The columns of one product.
STRIPE = TILE_COLUMNS * PANEL


class Product(NamedTuple):
    """Some prepared rows, times the TILE_COLUMNS panels of a stripe."""

    # The prepared rows, as int32, and the step from one to the next.
    rows: Pointer
    row_step: int
    # The first panel, and the step to the next. It is 0 if the weight has no other.
    panels: Pointer
    panel_step: int
    # A panel is `blocks` blocks of `block_size` elements.
    blocks: int
    block_size: int
    # Where the results go: [rows, STRIPE] float32.
    out: Pointer
    # Room for a stripe with two bytes in place of each of its own.
    scratch: Pointer
