"""Move the nodes beside each Linear into it. With one row, a node's start is most of its cost."""

import onnx_ir as ir

from vllm_qaic.backends.sim.kernels import DOMAIN
from vllm_qaic.graph.editor import Editor, inputs_of


def fuse_into_linears(editor: Editor) -> None:
    """Let each Linear norm or gate its input, and add the residual to its output."""
    for node in editor.nodes("Linear"):
        states = inputs_of(node)[0]
        before = states.producer()
        if before and before.domain == DOMAIN and _only_reader(states):
            if before.op_type == "RmsNorm":
                node.attributes.add(before.attributes["epsilon"])
            if flag := {"RmsNorm": "norms", "SwiGlu": "gates"}.get(before.op_type):
                node.replace_input_with(0, before.inputs[0])
                _add_input(node, flag, inputs_of(before)[1])
        product, *others = node.outputs
        after = None if others else _only_reader(product)
        if after and after.op_type == "Add":
            (residual,) = (value for value in inputs_of(after) if value is not product)
            if product.shape is not None and residual.shape == product.shape:
                _add_input(node, "adds", residual)
                editor.replace(after.outputs[0], product)
                editor.graph.remove(after, safe=True)
    editor.finish()


def _only_reader(value: ir.Value) -> ir.Node | None:
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None


def _add_input(node: ir.Node, flag: str, value: ir.Value) -> None:
    node.attributes.add(ir.AttrFloat32(flag, 1))
    node.resize_inputs(len(node.inputs) + 1)
    node.replace_input_with(len(node.inputs) - 1, value)
