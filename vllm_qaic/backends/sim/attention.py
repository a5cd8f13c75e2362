"""Swap the card's attention for onnxruntime's, which updates the cache in place."""

import functools

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, static_dim
from vllm_qaic.graph.microscaling import round_mxint8_in_graph
from vllm_qaic.graph.weight_file import read_weight

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
# The inputs of GroupQueryAttention between total_sequence_length and query_seqlens.
_UNUSED_INPUTS = [None] * 9


class InPlaceAttention:
    def __init__(self, editor: Editor, mxint8_kv: bool) -> None:
        self._editor = editor
        self._mxint8_kv = mxint8_kv
        int32, int64 = ir.DataType.INT32, ir.DataType.INT64
        self._to_slots = editor.add_input("to_slots", int64, ["slots", "width"])
        self._from_slots = editor.add_input("from_slots", int64, [1, names.SEQ_LEN])
        self._new_lengths = editor.add_input("new_lengths", int32, ["slots"])
        self._last_positions = editor.add_input("last_positions", int32, ["slots"])
        self._longest_context = editor.add_input("longest_context", int32, [])
        self._half_table = functools.cache(self._first_half)

    def swap(self, node: ir.Node) -> None:
        editor, op = self._editor, self._editor.op
        query, key, value, *caches = inputs_of(node)[:5]
        heads, kv_heads, size = static_dim(query, 1), static_dim(key, 1), static_dim(key, 3)

        new_kv = op("Concat", self._by_token(key), self._by_token(value), axis=2)
        if self._mxint8_kv:
            new_kv = round_mxint8_in_graph(editor, new_kv, size)
        packed = op("Concat", self._by_token(query), new_kv, axis=2)
        by_slot = op("Gather", op("Squeeze", packed, editor.constant([0])), self._to_slots)
        lengths = [self._last_positions, self._longest_context, *_UNUSED_INPUTS, self._new_lengths]
        attended, *retained = editor.multi_op(
            "com.microsoft::GroupQueryAttention",
            [by_slot, None, None, *caches, *lengths],
            3,
            num_heads=heads,
            kv_num_heads=kv_heads,
            scale=node.attributes["scale"].as_float(),
            local_window_size=node.attributes["window"].as_int() or -1,
        )
        for old, new in zip(node.outputs[1:], retained, strict=True):
            editor.replace(old, new)

        places = op("Reshape", attended, editor.constant([-1, heads * size]))
        self._replace_output(node.outputs[0], op("Gather", places, self._from_slots), heads, size)

    def _by_token(self, by_head: ir.Value) -> ir.Value:
        """[1, heads, tokens, size] as [1, tokens, heads * size], undoing steps where it can."""
        editor = self._editor
        heads, size = static_dim(by_head, 1), static_dim(by_head, 3)
        if rotary := made_by(by_head, names.ROTARY):
            plain, cos, sin = inputs_of(rotary)
            if (cos_table := self._half_table(cos)) and (sin_table := self._half_table(sin)):
                inputs = (self._by_token(plain), cos_table[1], cos_table[0], sin_table[0])
                return editor.op("com.microsoft::RotaryEmbedding", *inputs)
        if (transpose := by_head.producer()) and _swaps_heads(transpose):
            split = inputs_of(transpose)[0]
            if (reshape := made_by(split, "Reshape")) and _is_flat(reshape.inputs[0], heads * size):
                return inputs_of(reshape)[0]
        else:
            split = editor.op("Transpose", by_head, perm=_SWAP_HEADS_AND_TOKENS)
        return editor.op("Reshape", split, editor.constant([0, 0, -1]))

    def _first_half(self, looked_up: ir.Value) -> tuple[ir.Value, ir.Value] | None:
        """Half of a RoPE table whose halves are equal, and the positions that index it."""
        gather = made_by(looked_up, "Gather")
        if gather is None or not inputs_of(gather)[0].is_initializer():
            return None
        table, positions = inputs_of(gather)
        low, high = np.split(read_weight(table), 2, axis=1)
        if not np.array_equal(low, high):
            return None
        return self._editor.constant(low, np.float32), positions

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
