"""Helpers for the bodies that have optional, repeated or shared parts, which `@script` lacks."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names

if TYPE_CHECKING:
    from onnxscript import TapeBuilder


class Tensors(SimpleNamespace):
    """A function's values, beginning with its inputs. `t.y = op.Neg(t.x)` names the result "y"."""

    def __init__(self, *inputs: str) -> None:
        super().__init__(**{name: ir.Value(name=name) for name in inputs})

    def __setattr__(self, name: str, value: ir.Value) -> None:
        value.name = name
        super().__setattr__(name, value)


def new_tape() -> "TapeBuilder":
    """A recorder of nodes. onnxscript is slow to import, which a warm start should not pay for."""
    from onnxscript import TapeBuilder

    return TapeBuilder()


def float_attribute(op: "TapeBuilder", name: str) -> ir.Value:
    """Add a Constant node that holds one of the function's attributes."""
    return op.Constant(value_float=ir.RefAttr("value_float", name, ir.AttributeType.FLOAT))


def make_function(
    op: "TapeBuilder",
    t: Tensors,
    name: str,
    outputs: Sequence[ir.Value],
    *,
    domain: str = names.OWN_DOMAIN,
    overload: str = "",
    attributes: Sequence[str] = (),
) -> ir.Function:
    """Wrap the nodes that `op` has recorded in a function."""
    inputs = [value for value in vars(t).values() if value.producer() is None]
    opsets = {"": names.OPSET} | {node.domain: 1 for node in op.nodes if node.domain}
    graph = ir.Graph(inputs, outputs, nodes=op.nodes, opset_imports=opsets)
    declared = [ir.Attr(attribute, ir.AttributeType.UNDEFINED, None) for attribute in attributes]
    return ir.Function(domain, name, overload, graph=graph, attributes=declared)
