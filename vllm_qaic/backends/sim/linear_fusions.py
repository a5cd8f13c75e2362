"""Move the nodes beside each Linear into it. With one row, a node's start is most of its cost."""

import onnx_ir as ir

from vllm_qaic.backends.sim.names import LINEARS
from vllm_qaic.backends.sim.pointwise import RMS_NORM, SWIGLU
from vllm_qaic.graph.editor import Editor, inputs_of

_FLAGS = {RMS_NORM: "norms", SWIGLU: "gates"}


def fuse_into_linears(editor: Editor) -> None:
    """Let each Linear norm or gate its input, and add a residual or a bias to its output."""
    for node in [node for name in LINEARS.values() for node in editor.nodes(name)]:
        # The kernel takes its further inputs in this order.
        last = [node.inputs[-1]] if "routes" in node.attributes else []
        node.resize_inputs(len(node.inputs) - len(last))
        states = inputs_of(node)[0]
        before = states.producer()
        if before and before.op_type in _FLAGS and _only_reader(states):
            node.attributes.update(before.attributes)
            node.replace_input_with(0, before.inputs[0])
            node.attributes.add(ir.AttrFloat32(_FLAGS[before.op_type], 1))
            last.insert(0, before.inputs[1])
        product, *others = node.outputs
        after = None if others else _only_reader(product)
        if after and after.op_type == "Add":
            (addend,) = (value for value in inputs_of(after) if value is not product)
            if product.shape is not None and addend.shape in (product.shape, product.shape[-1:]):
                node.attributes.add(ir.AttrFloat32("adds", 1))
                last.append(addend)
                editor.replace(after.outputs[0], product)
                editor.graph.remove(after, safe=True)
        for value in last:
            node.resize_inputs(len(node.inputs) + 1)
            node.replace_input_with(len(node.inputs) - 1, value)
    editor.finish()


def _only_reader(value: ir.Value) -> ir.Node | None:
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None
