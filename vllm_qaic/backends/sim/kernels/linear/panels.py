"""What the operator gives a format to multiply."""

from typing import NamedTuple

from vllm_qaic.backends.sim.kernels.maths import TILE_WIDTH
from vllm_qaic.backends.sim.kernels.vectors import Pointer

# The columns of a weight that are stored together.
PANEL = TILE_WIDTH


class Product(NamedTuple):
    """Some prepared rows, times one panel."""

    # The prepared rows, as int32, and the step from one to the next.
    rows: Pointer
    row_step: int
    # A panel is `blocks` blocks of `block_size` elements.
    panel: Pointer
    blocks: int
    block_size: int
    # Where the results go: [rows, PANEL] float32.
    out: Pointer
    # Room for twice the panel's bytes.
    scratch: Pointer
