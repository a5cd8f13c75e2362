"""The vendor's two functions that write and read a state of [slots, heads, length, width]."""

from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.ops.builder import Tensors, make_function

if TYPE_CHECKING:
    from onnxscript import TapeBuilder


def scatter(op: "TapeBuilder", *inputs: ir.Value) -> ir.Value:
    """Add a call of CtxScatterCB."""
    return op.op(names.SCATTER, *inputs, _domain=names.CACHE_DOMAIN)


def gather(op: "TapeBuilder", *inputs: ir.Value) -> ir.Value:
    """Add a call of CtxGatherCB."""
    return op.op(names.GATHER, *inputs, _domain=names.CACHE_DOMAIN)


def scatter_function(op: "TapeBuilder") -> ir.Function:
    """Build CtxScatterCB, which writes [batch, heads, tokens, width] into each row's slot."""
    t = Tensors("data", "batch_index", "position_ids", "updates")
    t.head_axis = op.Constant(value_ints=[1])
    t.places = op.Unsqueeze(t.position_ids, t.head_axis)
    _cache_indices(op, t)
    t.written = op.ScatterND(t.data, t.indices, t.updates)
    return make_function(op, t, names.SCATTER, [t.written], domain=names.CACHE_DOMAIN)


def gather_function(op: "TapeBuilder") -> ir.Function:
    """Build CtxGatherCB, which reads the positions [batch, 1, tokens] of each row's slot."""
    t = Tensors("data", "batch_index", "places", "comp_ctx_len")
    _cache_indices(op, t)
    t.read = op.GatherND(t.data, t.indices)
    return make_function(op, t, names.GATHER, [t.read], domain=names.CACHE_DOMAIN)


def _cache_indices(op: "TapeBuilder", t: Tensors) -> None:
    """Join slot, head number and position into `t.indices`, [batch, heads, tokens, 3]."""
    t.zero = op.Constant(value_int=0)
    t.one = op.Constant(value_int=1)
    t.axes = op.Constant(value_ints=[1, 2])
    t.last = op.Constant(value_ints=[3])
    t.head_axes = op.Constant(value_ints=[0, 2, 3])
    t.data_shape = op.Shape(t.data)
    t.head_count = op.Gather(t.data_shape, t.one)
    t.head_range = op.Range(t.zero, t.head_count, t.one)
    t.head = op.Unsqueeze(t.head_range, t.head_axes)
    t.slot_wide = op.Cast(t.batch_index, to=ir.DataType.INT64)
    t.slot = op.Unsqueeze(t.slot_wide, t.axes)
    t.place_wide = op.Cast(t.places, to=ir.DataType.INT64)
    t.place = op.Unsqueeze(t.place_wide, t.last)
    t.rows = op.Shape(t.place, end=1)
    t.heads = op.Shape(t.data, start=1, end=2)
    t.tokens = op.Shape(t.place, start=2, end=4)
    t.grid = op.Concat(t.rows, t.heads, t.tokens, axis=0)
    t.slot_grid = op.Expand(t.slot, t.grid)
    t.head_grid = op.Expand(t.head, t.grid)
    t.place_grid = op.Expand(t.place, t.grid)
    t.indices = op.Concat(t.slot_grid, t.head_grid, t.place_grid, axis=3)
