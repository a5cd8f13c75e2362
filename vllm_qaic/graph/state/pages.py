"""Paged KV: one pool of blocks for all sequences, in place of a slot for each.

The pool is a cache with a single slot. So the vendor's scatter and gather serve as they are, and
only their indices go through the block table.
"""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, static_dim
from vllm_qaic.graph.inputs import Per, TensorSpec

# Indices among the inputs of an attention node.
_SLOTS, _WRITE_AT, _READ_AT, _READ_COUNT = range(5, 9)


class PageSpec(NamedTuple):
    """The pool of a program."""

    # With block 0, which vLLM gives to no request.
    blocks: int
    block_size: int

    @property
    def length(self) -> int:
        """The positions in the pool."""
        return self.blocks * self.block_size

    def table(self, ctx_len: int) -> TensorSpec:
        """The input that lists each row's blocks."""
        return TensorSpec(names.BLOCK_TABLE, np.int64, Per.ROW, -(-ctx_len // self.block_size))


def use_pages(model: ir.Model, pages: PageSpec, ctx_len: int) -> None:
    """Turn each layer's caches into pools, and add the input `block_table`."""
    editor = Editor(model, "pages")
    op = editor.op
    constant = editor.constant
    declared = pages.table(ctx_len)
    block_size = constant(pages.block_size)
    zero = constant(0)
    # What to add to a position of each block, to get its index in the pool.
    in_order = constant(np.arange(declared.width))
    shifts = op("Mul", op("Sub", editor.add_row_input(declared), in_order), block_size)

    @functools.cache
    def in_pool(positions: ir.Value) -> ir.Value:
        unwanted = op("Equal", positions, constant(names.INVALID))
        safe = op("Where", unwanted, zero, positions)
        columns = op("Unsqueeze", op("Div", safe, block_size), constant([-1]))
        shifted = op("Add", safe, op("GatherND", shifts, columns, batch_dims=1))
        return op("Where", unwanted, positions, shifted)

    layers = editor.nodes(names.ATTENTION)
    first = inputs_of(layers[0])
    if _is_cache_length(first[_READ_COUNT], first[3]):
        editor.replace(first[_READ_COUNT], constant(ctx_len))
    # Not a constant, or the compiler would prune `batch_index`.
    only_slot = op("Mul", first[_SLOTS], zero)
    for node in layers:
        inputs = inputs_of(node)
        # A node that shares another's caches retains none.
        for cache, retained in zip(inputs[3:5], node.outputs[1:], strict=False):
            cache.shape = ir.Shape([1, static_dim(cache, 1), pages.length, static_dim(cache, 3)])
            retained.shape = cache.shape
        node.replace_input_with(_SLOTS, only_slot)
        for index in (_WRITE_AT, _READ_AT):
            node.replace_input_with(index, in_pool(inputs[index]))
    editor.finish()


def _is_cache_length(count: ir.Value, cache: ir.Value) -> bool:
    """False if compute context lengths have taken its place."""
    gather = made_by(count, "Gather")
    shape = gather and made_by(gather.inputs[0], "Shape")
    return bool(shape and shape.inputs[0] is cache)
