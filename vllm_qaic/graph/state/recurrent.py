"""The state of convolutions and recurrences."""

import onnx_ir as ir

from vllm_qaic.graph import names, signature
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.state.markers import connect_marker


def wire_recurrences(editor: Editor, slots: ir.Value, positions: ir.Value) -> None:
    """Give each such marker its slot of state."""

    def connect(node: ir.Node, name: str, *shape: int) -> None:
        state = editor.add_input(name, ir.DataType.FLOAT, [names.FULL_BATCH_SIZE, *shape])
        connect_marker(editor, node, [state, slots, positions, *inputs_of(node)], [state])

    for index, node in enumerate(editor.nodes(names.CONVOLUTION)):
        weight = inputs_of(node)[1]
        taps = static_dim(weight, 0)
        connect(node, signature.CONVOLUTION.name(index), 1, taps - 1, static_dim(weight, 1))
    for index, node in enumerate(editor.nodes(names.RECURRENCE)):
        _, key, value, _, *beta = inputs_of(node)
        node.overload = names.DELTA if beta else ""
        shape = static_dim(value, 2), static_dim(key, 3), static_dim(value, 3)
        connect(node, signature.RECURRENCE.name(index), *shape)
