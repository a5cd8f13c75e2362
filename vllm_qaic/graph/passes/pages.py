"""Paged KV: one pool of blocks for all sequences, in place of a slot for each.

The pool is a cache with a single slot. So the vendor's scatter and gather serve as they are, and
only their indices go through the block table.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.attention.addressing import SLOTS, Indices
from vllm_qaic.graph.attention.markers import attention_layers
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.inputs import Per, TensorSpec
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.signature import StateKind


@dataclass(frozen=True)
class Pages(Pass):
    """Each layer's cache is a pool of blocks, and the input `block_table` lists a row's."""

    # With block 0, which vLLM gives to no request.
    blocks: int
    block_size: int
    ctx_len: int

    shown = None
    holds_context = True
    fixed_reads = 0

    @property
    def length(self) -> int:
        """The positions in the pool."""
        return self.blocks * self.block_size

    @property
    def table(self) -> TensorSpec:
        """The input that lists each row's blocks."""
        return TensorSpec(names.BLOCK_TABLE, np.int64, Per.ROW, -(-self.ctx_len // self.block_size))

    def inputs(self) -> tuple[TensorSpec, ...]:
        """The block table."""
        return (self.table,)

    def apply(self, model: ir.Model) -> None:
        """Make this every layer's addressing."""
        editor = Editor(model, "pages")
        editor.add_declared(self.table)
        for layer in attention_layers(editor):
            layer.addressing = self

    def cache(self, kind: StateKind, layer: int) -> tuple[str, int | str, int | str]:
        """One slot, as long as the pool."""
        return kind.name(layer), 1, self.length

    def context(self, editor: Editor, cache: ir.Value) -> ir.Value:
        """A constant, since the pool's length does not show it."""
        return editor.constant(self.ctx_len)

    def indices(self, editor: Editor, context: ir.Value) -> Indices:
        """Those of a slot, sent through the block table."""
        op = editor.op
        constant = editor.constant
        block_size = constant(self.block_size)
        zero = constant(0)
        # What to add to a position of each block, to get its index in the pool.
        in_order = constant(np.arange(self.table.width))
        shifts = op("Mul", op("Sub", editor.input(names.BLOCK_TABLE), in_order), block_size)

        def in_pool(positions: ir.Value) -> ir.Value:
            unwanted = op("Equal", positions, constant(names.INVALID))
            safe = op("Where", unwanted, zero, positions)
            columns = op("Unsqueeze", op("Div", safe, block_size), constant([-1]))
            shifted = op("Add", safe, op("GatherND", shifts, columns, batch_dims=1))
            return op("Where", unwanted, positions, shifted)

        plain = SLOTS.indices(editor, context)
        return plain._replace(
            # Not a constant, or the compiler would prune `batch_index`.
            slots=op("Mul", plain.slots, zero),
            write_at=in_pool(plain.write_at),
            read_at=in_pool(plain.read_at),
        )
