"""Lower each attention marker, once: give it its caches, its indices, its mask and its body."""

import functools

import onnx_ir as ir

from vllm_qaic.graph import names, signature
from vllm_qaic.graph.attention.addressing import Addressing, Indices
from vllm_qaic.graph.attention.blocked_body import blocked
from vllm_qaic.graph.attention.bodies import cached
from vllm_qaic.graph.attention.kind import BODY_ATTRIBUTES, AttentionKind
from vllm_qaic.graph.attention.markers import AttentionLayer, BatchLayout, attention_layers
from vllm_qaic.graph.editor import Editor, static_dim
from vllm_qaic.graph.ops.builder import new_tape
from vllm_qaic.graph.ops.functions import add_function

# ALiBi takes no key to be further off, so that fp16 holds every score. At the gentlest slope,
# 1/256, such a key's weight is already down by e**64.
_FURTHEST = 2**14


def lower_attention(editor: Editor) -> None:
    """Carry out what the passes have chosen for each attention layer."""
    if not (layers := attention_layers(editor)):
        return
    writers = {layer.number: layer for layer in layers if not layer.kind.shared}
    caches = {number: _declare_caches(editor, layer) for number, layer in writers.items()}
    for layer in layers:
        layer.caches = caches[layer.number]
    context = _context(editor, layers)

    @functools.cache
    def indices(addressing: Addressing) -> Indices:
        return addressing.indices(editor, context)

    @functools.cache
    def mask(addressing: Addressing, kind: AttentionKind) -> ir.Value:
        return _mask(editor, indices(addressing), kind)

    body = functools.cache(functools.partial(_add_body, editor.model))
    for layer in layers:
        node = layer.node
        kind = layer.kind
        at = indices(layer.addressing)
        # A layer that shares a cache reads it after its writer has.
        read = writers[layer.number].node.outputs[1:] if kind.shared else layer.caches
        inputs = [*layer.projections, *read, at.slots, at.write_at, at.read_at, at.read_count]
        inputs += [at.unread, mask(layer.addressing, _for_mask(kind)), *layer.by_head]
        inputs += layer.layout.inputs if layer.layout else ()
        editor.connect(node, inputs, () if kind.shared else layer.caches)
        node.overload = body(_for_body(kind), layer.blocks, layer.groups, layer.layout).overload
        for name in node.attributes.keys() - BODY_ATTRIBUTES:
            del node.attributes[name]


def _for_mask(kind: AttentionKind) -> AttentionKind:
    """Only the fields that decide the mask, so that layers share it."""
    mask_fields = dict(chunked=kind.chunked, alibi=kind.alibi, looks_ahead=kind.looks_ahead)
    return AttentionKind(0, kind.window, **mask_fields)


def _for_body(kind: AttentionKind) -> AttentionKind:
    """Only the fields that decide the body, so that layers share it."""
    return kind._replace(scale=0, window=0, cap=bool(kind.cap), chunked=False, looks_ahead=False)


def _add_body(
    model: ir.Model, kind: AttentionKind, blocks: int, groups: int, layout: BatchLayout | None
) -> ir.Function:
    """Choose and build the body of a layer, and store it in the model."""
    if layout:
        function = layout.body(kind, _add_body(model, kind._replace(shared=True), blocks, 1, None))
    elif blocks > 1:
        function = blocked(new_tape(), kind, blocks, groups)
    else:
        function = cached(new_tape(), kind, groups)
    add_function(model, function)
    return function


def _declare_caches(editor: Editor, layer: AttentionLayer) -> list[ir.Value]:
    caches = []
    for kind, new in zip((signature.KEY, signature.VALUE), layer.projections[1:], strict=True):
        name, slots, length = layer.addressing.cache(kind, layer.number)
        shape = [slots, static_dim(new, 1), length, static_dim(new, 3)]
        caches.append(editor.add_input(name, ir.DataType.FLOAT, shape))
    return caches


def _context(editor: Editor, layers: list[AttentionLayer]) -> ir.Value:
    """How many positions attention covers in a run."""
    if editor.has_input(names.CONTEXT):
        return editor.length(editor.input(names.CONTEXT), axis=0)
    layer = next((layer for layer in layers if layer.addressing.holds_context), layers[0])
    return layer.addressing.context(editor, layer.caches[0])


def _mask(editor: Editor, at: Indices, kind: AttentionKind) -> ir.Value:
    """True for each key that a query may not see. With ALiBi, the key's distance instead."""
    op = editor.op
    constant = editor.constant
    queries = at.query_positions
    keys = at.key_positions
    if kind.alibi:
        behind = op("Max", op("Sub", queries, keys), constant(-1))
        return op("Cast", op("Min", behind, constant(_FURTHEST)), to=ir.DataType.INT32)
    last = queries
    if kind.looks_ahead:
        last = op("Add", queries, op("Unsqueeze", editor.input(names.LOOKAHEAD), constant([1])))
    later = op("Greater", keys, last)
    if not kind.window:
        return later
    window = constant(kind.window)
    if kind.chunked:
        earlier = op("Greater", op("Sub", queries, op("Mod", queries, window)), keys)
    else:
        earlier = op("GreaterOrEqual", op("Sub", queries, window), keys)
    return op("Or", later, earlier)
