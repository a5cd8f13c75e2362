"""Connect a marker node of a traced graph to its state."""

from collections.abc import Sequence

import onnx_ir as ir

from vllm_qaic.graph.editor import Editor


def connect_marker(
    editor: Editor, node: ir.Node, inputs: Sequence[ir.Value], states: Sequence[ir.Value]
) -> None:
    """Replace a marker's inputs, and give it an output that retains each of `states`."""
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.resize_outputs(1 + len(states))
    for state, retained in zip(states, node.outputs[1:], strict=True):
        editor.retain(state, retained)
