"""The state of convolutions and recurrences."""

import onnx_ir as ir

from vllm_qaic.graph import names, signature
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, static_dim

_TOKENS_LAST = (0, 2, 1)


def wire_recurrences(editor: Editor, slots: ir.Value, positions: ir.Value) -> None:
    """Give each such marker its slot of state."""

    def connect(node: ir.Node, name: str, *shape: int) -> None:
        state = editor.add_input(name, ir.DataType.FLOAT, [names.FULL_BATCH_SIZE, *shape])
        editor.connect(node, [state, slots, positions, *inputs_of(node)], [state])

    for index, node in enumerate(editor.nodes(names.CONVOLUTION)):
        weight = inputs_of(node)[1]
        taps = static_dim(weight, 0)
        connect(node, signature.CONVOLUTION.name(index), 1, taps - 1, static_dim(weight, 1))
    for index, node in enumerate(editor.nodes(names.RECURRENCE)):
        _, key, value, decay, *beta = inputs_of(node)
        if beta:
            node.overload = names.DELTA if static_dim(decay, 3) == 1 else names.DELTA_BY_KEY
        shape = static_dim(value, 2), static_dim(key, 3), static_dim(value, 3)
        connect(node, signature.RECURRENCE.name(index), *shape)
    scans = editor.nodes(names.SELECTIVE_SCAN)
    for index, node in enumerate(scans, len(editor.nodes(names.RECURRENCE))):
        _, key, value, *_ = inputs_of(node)
        connect(node, signature.RECURRENCE.name(index), 1, static_dim(key, 2), static_dim(value, 2))
    if scans:
        _put_weights_second(editor)


def _put_weights_second(editor: Editor) -> None:
    """Turn Mamba's weight @ x.T into (x @ weight.T).T: MXFP6 and LoRA need the weight second."""
    for node in editor.nodes("MatMul"):
        weight, across = inputs_of(node)
        transpose = made_by(across, "Transpose")
        if not (transpose and weight.is_graph_input() and len(weight.shape or ()) == 2):
            continue
        if tuple(transpose.attributes["perm"].as_ints()) == _TOKENS_LAST:
            turned = editor.op("Transpose", weight, perm=(1, 0))
            product = editor.op("MatMul", inputs_of(transpose)[0], turned)
            product.type = across.type
            editor.replace(node.outputs[0], editor.op("Transpose", product, perm=_TOKENS_LAST))
