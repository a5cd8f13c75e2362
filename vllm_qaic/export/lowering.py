"""Say in the card's known operators what the tracer says in others."""

import onnx_ir as ir

from vllm_qaic.graph.editor import Editor, inputs_of


def lower_operators(editor: Editor) -> None:
    op = editor.op
    rules = {
        "Abs": lambda x: op("Max", x, op("Neg", x)),
        "Min": lambda *values: op("Neg", op("Max", *(op("Neg", x) for x in values))),
        "GreaterOrEqual": lambda x, y: op("LessOrEqual", y, x),
        "Identity": lambda x: op("Reshape", x, op("Shape", x)),
    }
    for node in list(editor.graph):
        if node.op_type in rules:
            editor.replace(node.outputs[0], rules[node.op_type](*inputs_of(node)))  # type: ignore[operator]
        elif node.op_type == "Gemm":
            _split_gemm(editor, node)


def _split_gemm(editor: Editor, node: ir.Node) -> None:
    """MXFP6 and adapters apply to a MatMul."""
    attribute = node.attributes
    if attribute.get_float("alpha", 1) != 1 or attribute.get_float("beta", 1) != 1:
        return
    first, second, *bias = inputs_of(node)
    factors = [
        editor.op("Transpose", value, perm=(1, 0)) if attribute.get_int(flag, 0) else value
        for value, flag in ((first, "transA"), (second, "transB"))
    ]
    product = editor.op("MatMul", *factors)
    editor.replace(node.outputs[0], editor.op("Add", product, *bias) if bias else product)
