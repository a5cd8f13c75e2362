"""Open a program whose graph is of version 1, when its kernels had other names and layouts."""

from pathlib import Path

import onnx_ir as ir

from vllm_qaic.backends.sim.linears import linear, pack_experts
from vllm_qaic.backends.sim.names import ATTENTIONS, DOMAIN, LINEARS, VERSION, VERSION_KEY
from vllm_qaic.backends.sim.pointwise import lower_pointwise
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.weight_file import WeightFile, read_weight

# Each operator of attention, and the attribute that its `span` has become.
_ATTENTIONS = dict(Attention=None, RingAttention="ring", PagedAttention="page", CrossAttention=None)


def migrate(folder: Path, target: Path) -> None:
    """Write the program in `folder` anew, in `target`."""
    model = ir.load(folder / names.GRAPH_FILE)
    editor, file = Editor(model, "migrated"), WeightFile(target)
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        inputs = inputs_of(node)
        if node.op_type == "Linear":
            node.op_type = LINEARS[inputs[2].dtype.numpy().type]
        elif node.op_type == "LayerNorm":
            node.domain, node.op_type = "", "LayerNormalization"
        elif node.op_type in _ATTENTIONS:
            span = node.attributes.pop("span", None)
            if span and (name := _ATTENTIONS[node.op_type]):
                node.attributes.add(ir.AttrFloat32(name, span.as_float()))
            if node.op_type == "CrossAttention":
                node.attributes.add(ir.AttrFloat32("shared", 1))
            node.op_type = ATTENTIONS[inputs[3].dtype.numpy().type]
        elif node.op_type == names.EXPERTS:
            rows, bank, chosen, width, *four_bit = inputs
            if four_bit or bank.dtype == ir.DataType.FLOAT:
                bank = editor.initializer(pack_experts([bank, *four_bit], False, file)[0])
            (product,) = linear(
                editor, rows, read_weight(width).tolist(), [bank], chosen, routes=1.0
            )
            editor.replace(node.outputs[0], product)
    lower_pointwise(editor)
    file.adopt(model.graph)
    model.metadata_props[VERSION_KEY] = str(VERSION)
    ir.save(model, target / names.GRAPH_FILE)
