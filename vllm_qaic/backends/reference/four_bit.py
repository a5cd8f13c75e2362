"""Spell out 4-bit experts in opset 17, which has neither uint4 nor a blocked DequantizeLinear."""

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of


def unpack_in_float32(editor: Editor) -> None:
    """Make CastToUInt4 give floats, and replace each DequantizeLinear with its arithmetic."""
    function = editor.model.functions.get((names.NORM_DOMAIN, names.CAST_TO_UINT4, ""))
    if function is None:
        return
    function[-1].attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    for node in list(editor.graph.all_nodes()):
        if node.op_type == names.CAST_TO_UINT4:
            node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
        elif node.op_type == "DequantizeLinear":
            _spell_out(editor, node)


def _spell_out(editor: Editor, node: ir.Node) -> None:
    def op(op_type: str, *inputs: ir.Value) -> ir.Value:
        # The node may be in a branch, and the editor adds to the main graph.
        value = editor.op(op_type, *inputs)
        made = editor.graph[-1]
        editor.graph.remove(made)
        node.prepend(made)
        return value

    codes, scales, zeros = inputs_of(node)
    last = editor.constant([3])
    by_block = editor.constant([0, 0, -1, node.attributes["block_size"].as_int()])
    steps = op("Sub", op("Reshape", codes, by_block), op("Unsqueeze", zeros, last))
    weights = op("Mul", steps, op("Unsqueeze", scales, last))
    editor.replace(node.outputs[0], op("Reshape", weights, editor.constant([0, 0, -1])))
    assert node.graph is not None
    node.graph.remove(node, safe=True)
