"""Swap the card's attention for a kernel that updates the cache in place."""

import numpy as np
import onnx_ir as ir

from vllm_qaic.backends.sim.caches import Cache
from vllm_qaic.backends.sim.names import ATTENTIONS, DOMAIN
from vllm_qaic.backends.sim.packing import TOKEN_SLOTS
from vllm_qaic.graph import names
from vllm_qaic.graph.attention.markers import AttentionLayer
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, output_of, static_dim
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.spec import ProgramSpec

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
# The fields of an AttentionKind that the kernel takes.
_KERNEL_ATTRIBUTES = ("scale", "window", "cap", "chunked", "alibi", "shared")


class InPlaceAttention:
    """Replaces attention nodes with kernels, and collects their caches' layouts in `caches`."""

    def __init__(self, editor: Editor, spec: ProgramSpec) -> None:
        self._editor = editor
        self._spec = spec
        slots = editor.add_input(TOKEN_SLOTS, ir.DataType.INT64, [names.SEQ_LEN])
        self._last_visible = editor.input(names.POSITION_IDS)
        self.slots_and_positions = (slots, self._last_visible)
        if spec.input(names.LOOKAHEAD):
            ahead = editor.op("Squeeze", editor.input(names.LOOKAHEAD), editor.constant([2]))
            self._last_visible = editor.op("Add", self._last_visible, ahead)
        self.caches: dict[str, Cache] = {}
        # The most tokens of one slot that a pass can write, and overwrite none that it reads.
        self.longest_write = spec.ctx_len

    def swap_cross(self, node: ir.Node) -> None:
        """Replace a CrossAttention node with the kernel, which only reads the cache."""
        editor = self._editor
        query, *caches, _ = inputs_of(node)
        heads, length, size = (static_dim(caches[0], axis) for axis in (1, 2, 3))
        for cache, rank in zip(caches, (5, 4), strict=True):
            self._take_over(cache, Cache(heads, length, size, narrow=False), rank)
        grid = editor.op("Shape", self._last_visible)
        attended = editor.op(
            f"{DOMAIN}::{ATTENTIONS[np.float32]}",
            # The kernel reads only the widths of the key and the value.
            *[_by_token(editor, query)] * 3,
            *caches,
            *self.slots_and_positions,
            editor.op("Expand", editor.constant(length - 1), grid),
            editor.constant([-np.inf] * heads, np.float32),
            scale=node.attributes["scale"].as_float(),
            shared=1.0,
        )
        _replace_output(editor, node.outputs[0], attended, heads, size)

    def _take_over(self, cache: ir.Value, layout: Cache, rank: int) -> None:
        """Make a layer's keys or values a plain input, which the kernel updates in place."""
        self.caches[str(cache.name)] = layout
        self._editor.graph.outputs.remove(output_of(self._editor.graph, str(cache.name)))
        cache.type = ir.TensorType(ir.DataType.UINT16 if layout.narrow else ir.DataType.FLOAT)
        cache.shape = ir.Shape([None] * rank)

    def _addressing(self, layer: AttentionLayer) -> tuple[int, int, list[ir.Value], dict]:
        """The slots and the length of a layer's cache, and the kernel's inputs and attributes."""
        spec = self._spec
        match layer.addressing:
            case Pages() as pages:
                table = self._editor.input(names.BLOCK_TABLE)
                return 1, pages.length, [table], dict(page=float(pages.block_size))
            case Rings() as rings:
                self.longest_write = min(self.longest_write, rings.longest_row)
                return spec.slots, rings.length, [], dict(ring=float(rings.length))
        return spec.slots, spec.ctx_len, [], {}

    def swap(self, layer: AttentionLayer) -> None:
        """Replace a layer's attention, and the Rotary nodes before it, with the kernel."""
        editor = self._editor
        kind = layer.kind
        query, key, value = layer.projections
        heads = static_dim(query, 1)
        if kind.latent:
            # The kernel's two products need two layouts, so the keys hold the latent again.
            key = editor.op("Concat", value, key, axis=3)
            key.shape = ir.Shape([None, static_dim(value, 1), None, static_dim(query, 3)])
        slots, length, tables, addressing = self._addressing(layer)
        narrow = self._spec.formats.mxint8_kv
        for cache, new, rank in zip(layer.caches, (key, value), (5, 4), strict=True):
            sizes = (static_dim(new, 1), length, static_dim(new, 3))
            if not kind.shared:
                self._take_over(cache, Cache(*sizes, narrow, slots), rank)

        (sinks,) = layer.by_head or [editor.constant([-np.inf] * heads, np.float32)]
        angles: list[ir.Value] = []
        first = made_by(query, names.ROTARY)
        second = made_by(key, names.ROTARY)
        if first and second and first.inputs[1:] == second.inputs[1:]:
            query, *angles = inputs_of(first)
            key = inputs_of(second)[0]
        attended = editor.op(
            f"{DOMAIN}::{ATTENTIONS[np.uint16 if narrow else np.float32]}",
            *(_by_token(editor, tensor) for tensor in (query, key, value)),
            *layer.caches,
            *self.slots_and_positions,
            self._last_visible if kind.looks_ahead else editor.input(names.POSITION_IDS),
            sinks,
            *angles,
            *tables,
            **addressing,
            **{name: float(getattr(kind, name)) for name in _KERNEL_ATTRIBUTES},
        )
        _replace_output(editor, layer.node.outputs[0], attended, heads, static_dim(value, 3))


def fuse_whole_attention(editor: Editor, node: ir.Node) -> None:
    """Replace a WholeAttention node with onnxruntime's kernel, which never holds all scores."""
    query, key, value, *bias = inputs_of(node)
    heads = static_dim(query, 1)
    size = static_dim(query, 3)
    attended = editor.op(
        "com.microsoft::MultiHeadAttention",
        *(_by_token(editor, tensor) for tensor in (query, key, value)),
        *((None, None, *bias) if bias else ()),
        num_heads=heads,
        scale=node.attributes["scale"].as_float(),
    )
    _replace_output(editor, node.outputs[0], attended, heads, size)


def _by_token(editor: Editor, by_head: ir.Value) -> ir.Value:
    """[1, heads, tokens, size] as [1, tokens, heads * size], undoing steps where it can."""
    heads = static_dim(by_head, 1)
    size = static_dim(by_head, 3)
    if (transpose := by_head.producer()) and _swaps_heads(transpose):
        split = inputs_of(transpose)[0]
        if (reshape := made_by(split, "Reshape")) and _is_flat(reshape.inputs[0], heads * size):
            return inputs_of(reshape)[0]
    else:
        split = editor.op("Transpose", by_head, perm=_SWAP_HEADS_AND_TOKENS)
    return editor.op("Reshape", split, editor.constant([0, 0, -1]))


def _replace_output(
    editor: Editor, by_head: ir.Value, flat: ir.Value, heads: int, size: int
) -> None:
    for transpose in filter(_swaps_heads, by_head.consumers()):
        for reshape in transpose.outputs[0].consumers():
            if reshape.op_type == "Reshape" and _is_flat(reshape.outputs[0], heads * size):
                editor.replace(reshape.outputs[0], flat)
    split = editor.op("Reshape", flat, editor.constant([0, 0, heads, size]))
    editor.replace(by_head, editor.op("Transpose", split, perm=_SWAP_HEADS_AND_TOKENS))


def _swaps_heads(node: ir.Node) -> bool:
    permutation = node.attributes["perm"].as_ints() if node.op_type == "Transpose" else ()
    return tuple(permutation) == _SWAP_HEADS_AND_TOKENS


def _is_flat(value: ir.Value | None, width: int) -> bool:
    shape = value.shape if value is not None else None
    return shape is not None and len(shape) == 3 and shape[2] == width
