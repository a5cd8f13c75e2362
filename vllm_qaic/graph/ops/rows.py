"""The vendor's two functions that move the rows of [lanes, rows, width], each lane by itself."""

from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.ops.builder import Tensors, make_function

if TYPE_CHECKING:
    from onnxscript import TapeBuilder


def scatter_rows(op: "TapeBuilder") -> ir.Function:
    """Build CtxScatter3DInt, which writes each row of `updates` at `places` [lanes, rows]."""
    t = Tensors("data", "places", "updates")
    _last_indices(op, t)
    t.zero = op.Constant(value_int=0)
    t.one = op.Constant(value_int=1)
    t.inner_axes = op.Constant(value_ints=[1, 2])
    t.grid = op.Shape(t.place)
    t.lane_count = op.Gather(t.grid, t.zero)
    t.lane_range = op.Range(t.zero, t.lane_count, t.one)
    t.lane = op.Unsqueeze(t.lane_range, t.inner_axes)
    t.lane_grid = op.Expand(t.lane, t.grid)
    t.indices = op.Concat(t.lane_grid, t.place, axis=2)
    t.written = op.ScatterND(t.data, t.indices, t.updates)
    return make_function(op, t, names.SCATTER_ROWS, [t.written], domain=names.CACHE_DOMAIN)


def gather_rows(op: "TapeBuilder") -> ir.Function:
    """Build CtxGather3D, which reads the rows at `places` [lanes, rows]."""
    t = Tensors("data", "places")
    _last_indices(op, t)
    t.read = op.GatherND(t.data, t.place, batch_dims=1)
    return make_function(op, t, names.GATHER_ROWS, [t.read], domain=names.CACHE_DOMAIN)


def _last_indices(op: "TapeBuilder", t: Tensors) -> None:
    t.last = op.Constant(value_ints=[2])
    t.place_wide = op.Cast(t.places, to=ir.DataType.INT64)
    t.place = op.Unsqueeze(t.place_wide, t.last)
