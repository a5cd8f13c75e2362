"""Give a traced graph the card's interface: retained KV, slots, and padding by position."""

import functools

import onnx_ir as ir

from vllm_qaic.graph import names, signature
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.ops.attention import KINDS, cached, overload
from vllm_qaic.graph.ops.functions import add_function, add_functions
from vllm_qaic.graph.state.markers import connect_marker
from vllm_qaic.graph.state.recurrent import wire_recurrences

# ALiBi takes no key to be further off, so that fp16 holds every score. At the gentlest slope,
# 1/256, such a key's weight is already down by e**64.
_FURTHEST = 2**14


def wire(model: ir.Model) -> None:
    """Add `batch_index` and each layer's state to a traced decoder, and connect its markers."""
    editor = Editor(model, "cache")
    positions = editor.input(names.POSITION_IDS)
    slots = editor.add_input(names.BATCH_INDEX, ir.DataType.INT64, [names.BATCH_SIZE, 1])
    if editor.nodes(names.ATTENTION):
        _wire_attention(editor, slots, positions)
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
        connect_marker(editor, node, [query, *states, slots], [])

    (select,) = editor.nodes(names.SELECT_TOKENS)
    narrow = editor.op("Cast", positions, to=ir.DataType.INT32)
    select.resize_inputs(2)
    select.replace_input_with(1, editor.op("ArgMax", narrow, axis=1))

    add_functions(model)
    editor.finish()


def _wire_attention(editor: Editor, slots: ir.Value, positions: ir.Value) -> None:
    """Give each attention node its KV cache, the positions to write and read, and its mask."""
    op = editor.op
    constant = editor.constant
    layers = editor.nodes(names.ATTENTION)
    # Layers that attend over the very same keys and values share the first one's caches.
    writers: dict[tuple[object, ...], ir.Node] = {}
    for node in layers:
        writers.setdefault(_cached_by(node), node)
    caches = {node: _declare_caches(editor, at, node) for at, node in enumerate(writers.values())}

    zero = constant(0)
    invalid = constant(names.INVALID)
    padded = op("Less", positions, zero)
    write_at = op("Where", padded, invalid, positions)

    read_count = op("Gather", op("Shape", caches[layers[0]][0]), constant(2))
    key_positions = op("Range", zero, read_count, constant(1))
    newest = op("Unsqueeze", editor.reduce("ReduceMax", positions, [1]), constant([2]))
    beyond = op("Greater", key_positions, newest)
    read_at = op("Where", beyond, invalid, key_positions)
    unread = op("Unsqueeze", beyond, constant([3]))

    # A padded token sees key 0, so that its softmax is not NaN.
    own = op("Unsqueeze", op("Where", padded, zero, positions), constant([1, 3]))
    last = own
    if any(value.name == names.LOOKAHEAD for value in editor.graph.inputs):
        last = op("Add", own, op("Unsqueeze", editor.input(names.LOOKAHEAD), constant([1])))

    @functools.cache
    def hidden(window: int, chunked: bool) -> ir.Value:
        is_causal = not window and names.LOOKAHEAD_IN_WINDOWS in editor.model.metadata_props
        later = op("Greater", key_positions, own if is_causal else last)
        if not window:
            return later
        return op("Or", later, before_window(editor, own, key_positions, window, chunked))

    @functools.cache
    def distances() -> ir.Value:
        behind = op("Max", op("Sub", own, key_positions), constant(-1))
        return op("Cast", op("Min", behind, constant(_FURTHEST)), to=ir.DataType.INT32)

    for node in layers:
        writer = writers[_cached_by(node)]
        query, key, value, *by_head = inputs_of(node)
        _choose_body(editor.model, node, shared=writer is not node)
        window = node.attributes["window"].as_int()
        is_alibi = names.ALIBI in node.overload
        mask = distances() if is_alibi else hidden(window, names.CHUNKED in node.overload)
        where = (slots, write_at, read_at, read_count, unread, mask)
        pair = caches.get(node) or writer.outputs[1:]
        inputs = [query, key, value, *pair, *where, *by_head]
        connect_marker(editor, node, inputs, caches.get(node, []))


def before_window(
    editor: Editor, own: ir.Value, keys: ir.Value, window: int, chunked: bool
) -> ir.Value:
    """Whether the positions `keys` lie before the window of a token at the position `own`."""
    length = editor.constant(window)
    if chunked:
        return editor.op("Greater", editor.op("Sub", own, editor.op("Mod", own, length)), keys)
    return editor.op("GreaterOrEqual", editor.op("Sub", own, length), keys)


def _cached_by(marker: ir.Node) -> tuple[object, ...]:
    """What a marker's caches hold. The window counts, since it decides on a ring."""
    return (*marker.inputs[1:3], marker.attributes["window"].as_int())


def _choose_body(model: ir.Model, marker: ir.Node, shared: bool) -> None:
    """Set an attention marker's overload, and store that body in the model."""
    # onnxscript is slow to import, which a warm start should not pay for.
    from onnxscript import TapeBuilder

    _, key, value, *by_head = inputs_of(marker)
    capped = bool(marker.attributes["cap"].as_float())
    kinds = {kind for kind in KINDS if marker.attributes.pop(kind, None) is not None}
    if names.LATENT not in kinds and static_dim(key, 3) != static_dim(value, 3):
        kinds.add(names.UNEVEN)
    if shared:
        kinds.add(names.SHARED)
    features = (capped, bool(by_head) and names.ALIBI not in kinds, kinds)
    marker.overload = overload(*features)
    if marker.op_identifier() not in model.functions:
        add_function(model, cached(TapeBuilder(), *features))


def _declare_caches(editor: Editor, layer: int, attention: ir.Node) -> list[ir.Value]:
    _, key, value, *_ = inputs_of(attention)
    return [
        editor.add_input(
            kind.name(layer),
            ir.DataType.FLOAT,
            [names.FULL_BATCH_SIZE, static_dim(new, 1), names.CTX_LEN, static_dim(new, 3)],
        )
        for kind, new in ((signature.KEY, key), (signature.VALUE, value))
    ]
