"""Multiply by a checkpoint's 4-bit weights as they are. A linear layer becomes MatMulNBits."""

import onnx_ir as ir

from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.passes.experts import use_four_bit_banks
from vllm_qaic.graph.stored_weights import FourBitWeight

DOMAIN = "com.microsoft"
FOUR_BIT_MATMUL = "MatMulNBits"


def keep_four_bit(model: ir.Model) -> None:
    """Replace each MatMul by a 4-bit weight. Run it after the passes that look for MatMuls."""
    editor = Editor(model, "four_bit")
    use_four_bit_banks(editor)
    for weight in list(model.graph.initializers.values()):
        tensor = weight.const_value
        matmuls = [node for node, at in weight.uses() if (node.op_type, at) == ("MatMul", 1)]
        if not (isinstance(tensor, FourBitWeight) and matmuls):
            continue
        parts = [editor.initializer(part) for part in tensor.parts]
        layout = tensor.layout
        sizes = {"K": layout.depth, "N": layout.width, "bits": 4, "block_size": layout.block}
        for node in matmuls:
            # Changed in place, so that it keeps its names, its marks and its subgraph.
            node.domain = DOMAIN
            node.op_type = FOUR_BIT_MATMUL
            node.resize_inputs(1 + len(parts))
            for at, part in enumerate(parts, start=1):
                node.replace_input_with(at, part)
            node.attributes.update({name: ir.AttrInt64(name, n) for name, n in sizes.items()})
        model.opset_imports[DOMAIN] = 1
        if not weight.uses():
            del model.graph.initializers[str(weight.name)]
