"""Mark the nodes that a card must compute in float32."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import made_by
from vllm_qaic.graph.passes.base import Pass, Phase
from vllm_qaic.graph.precision import keep_in_float32
from vllm_qaic.graph.weight_file import read_weight

_RESHAPES = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_CHOOSERS = (*_RESHAPES, "ReduceMax", "ReduceSum", "Softmax", "TopK", "Where")
_IN_GELU = ("Add", "Mul", "Pow")
_NORMS = (names.RMS_NORM, "LayerNormalization")


@dataclass(frozen=True)
class Float32Residuals(Pass):
    """The norms, the residual sums and any GELU with its gate's product stay float32."""

    revision = 2
    phase = Phase.WEIGHTS
    shown = "QEff's lists for Gemma 3 and gpt-oss: `gemma_updated_npi.yaml`, pull request 608"

    def apply(self, model: ir.Model) -> None:
        """Mark them."""
        marked: set[ir.Node] = set()
        pending = [node for node in model.graph if node.op_type in _NORMS]
        while pending:
            if (node := pending.pop()) not in marked:
                marked.add(node)
                data = node.inputs if node.op_type == "Add" else node.inputs[:1]
                pending += filter(None, (made_by(value, "Add") for value in data))
        pending = [node for node in model.graph.all_nodes() if node.op_type == "Tanh"]
        while pending:
            if (node := pending.pop()) not in marked:
                marked.add(node)
                around = (*node.predecessors(), *node.successors())
                pending += (other for other in around if other.op_type in _IN_GELU)
        keep_in_float32(marked)


@dataclass(frozen=True)
class Float32Routing(Pass):
    """If a router's bias is large, the choice of experts stays float32.

    A score is below 1. Near 7, fp16 has steps of 1/256, so the sums would tie or change order.
    """

    phase = Phase.INPUTS
    shown = "As a float32 list: QEff `utils/constants.py`"
    reads_weights = True

    def apply(self, model: ir.Model) -> None:
        """Mark each choice, from where its bias is added. It marks all layers or none."""
        routes = {}
        for node in model.graph:
            if node.op_type == "Add" and (
                bias := next(filter(None, map(_weight_behind, node.inputs)), None)
            ):
                route = _route_from(node)
                if any(step.op_type == "TopK" for step in route):
                    routes[bias] = route
        if any(np.abs(read_weight(bias)).max() > 1 for bias in routes):
            keep_in_float32(node for route in routes.values() for node in route)


def _weight_behind(value: ir.Value | None) -> ir.Value | None:
    """The stored weight that a value is, in any shape."""
    while value and (source := value.producer()) and source.op_type in _RESHAPES:
        value = source.inputs[0]
    return value if value and value.is_initializer() and value.dtype == ir.DataType.FLOAT else None


def _route_from(add: ir.Node) -> list[ir.Node]:
    """A sum, and the nodes after it that only arrange, add up or choose among its elements."""
    route = [add]
    for node in route:
        # The second output of a TopK is the indices.
        readers = node.outputs[0].consumers()
        route += (n for n in readers if n.op_type in _CHOOSERS and n not in route)
    return route
