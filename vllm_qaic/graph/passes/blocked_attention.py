"""Attend over a long context block by block."""

from typing import NamedTuple

import onnx_ir as ir


class BlockSpec(NamedTuple):
    """How attention is divided."""

    key_blocks: int


def block_attention(model: ir.Model, blocks: BlockSpec) -> None:
    """Give each attention node a blocked body."""
    raise NotImplementedError
