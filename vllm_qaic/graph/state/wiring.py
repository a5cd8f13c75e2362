"""Give a traced graph the card's interface: slots, retained state, and padding by position."""

from collections.abc import Callable

import onnx_ir as ir

from vllm_qaic.graph import names, signature
from vllm_qaic.graph.attention.markers import number_markers
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.state.recurrent import wire_recurrences


def wire(model: ir.Model, looks_ahead: Callable[[int], bool] = lambda window: True) -> None:
    """Add `batch_index` and all state but the KV cache, whose layout each program chooses."""
    editor = Editor(model, "cache")
    positions = editor.input(names.POSITION_IDS)
    slots = editor.add_input(names.BATCH_INDEX, ir.DataType.INT64, [names.BATCH_SIZE, 1])
    number_markers(editor, looks_ahead)
    wire_recurrences(editor, slots, positions)
    for layer, node in enumerate(editor.nodes(names.CROSS_ATTENTION)):
        (query,) = inputs_of(node)
        length = node.attributes.pop("length").as_int()
        shape: list[int | str] = [
            names.FULL_BATCH_SIZE,
            static_dim(query, 1),
            length,
            static_dim(query, 3),
        ]
        states = [
            editor.add_state(kind.name(layer), shape)
            for kind in (signature.CROSS_KEY, signature.CROSS_VALUE)
        ]
        editor.connect(node, [query, *states, slots])

    (select,) = editor.nodes(names.SELECT_TOKENS)
    narrow = editor.op("Cast", positions, to=ir.DataType.INT32)
    editor.connect(select, [*inputs_of(select), editor.op("ArgMax", narrow, axis=1)])
    editor.finish()
