"""Swap the card's attention for a kernel that updates the cache in place."""

import numpy as np
import onnx_ir as ir

from vllm_qaic.backends.sim.kernels import DOMAIN
from vllm_qaic.backends.sim.packing import TOKEN_SLOTS
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, static_dim

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


class InPlaceAttention:
    def __init__(self, editor: Editor, mxint8_kv: bool) -> None:
        self._editor = editor
        self._cache_type = ir.DataType.UINT16 if mxint8_kv else ir.DataType.FLOAT
        slots = editor.add_input(TOKEN_SLOTS, ir.DataType.INT64, [names.SEQ_LEN])
        self.places = (slots, editor.input(names.POSITION_IDS))
        # Each cache's number of heads, and their size.
        self.caches: dict[str, tuple[int, int]] = {}

    def swap(self, node: ir.Node) -> None:
        editor = self._editor
        query, key, value, *caches = inputs_of(node)[:5]
        heads, size = static_dim(query, 1), static_dim(query, 3)
        for cache, retained, rank in zip(caches, node.outputs[1:], (5, 4), strict=True):
            self.caches[str(cache.name)] = (static_dim(key, 1), size)
            editor.graph.outputs.remove(retained)
            cache.type, cache.shape = ir.TensorType(self._cache_type), ir.Shape([None] * rank)

        has_sinks = names.SINKS in node.overload
        sinks = inputs_of(node)[-1] if has_sinks else editor.constant([-np.inf] * heads, np.float32)
        angles: list[ir.Value] = []
        first, second = made_by(query, names.ROTARY), made_by(key, names.ROTARY)
        if first and second and first.inputs[1:] == second.inputs[1:]:
            (query, *angles), key = inputs_of(first), inputs_of(second)[0]
        attended = editor.op(
            f"{DOMAIN}::Attention",
            *map(self._by_token, (query, key, value)),
            *caches,
            *self.places,
            sinks,
            *angles,
            scale=node.attributes["scale"].as_float(),
            window=float(node.attributes["window"].as_int()),
            cap=node.attributes["cap"].as_float(),
        )
        self._replace_output(node.outputs[0], attended, heads, size)

    def _by_token(self, by_head: ir.Value) -> ir.Value:
        """[1, heads, tokens, size] as [1, tokens, heads * size], undoing steps where it can."""
        editor = self._editor
        heads, size = static_dim(by_head, 1), static_dim(by_head, 3)
        if (transpose := by_head.producer()) and _swaps_heads(transpose):
            split = inputs_of(transpose)[0]
            if (reshape := made_by(split, "Reshape")) and _is_flat(reshape.inputs[0], heads * size):
                return inputs_of(reshape)[0]
        else:
            split = editor.op("Transpose", by_head, perm=_SWAP_HEADS_AND_TOKENS)
        return editor.op("Reshape", split, editor.constant([0, 0, -1]))

    def _replace_output(self, by_head: ir.Value, flat: ir.Value, heads: int, size: int) -> None:
        editor = self._editor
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
