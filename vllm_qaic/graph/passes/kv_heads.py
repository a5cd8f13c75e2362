"""Replicate KV heads, so that every chip has one."""

import math

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim


def replicate_kv_heads(model: ir.Model, copies: int) -> None:
    """Repeat each KV head `copies` times, side by side. Its query heads are dealt among them.

    The new keys and values are repeated, and not the weights that make them.
    """
    editor = Editor(model, "kv_heads")
    for node in editor.nodes(names.ATTENTION):
        query, key, value, *caches = inputs_of(node)[:5]
        own = static_dim(key, 1)
        # A layer with more KV heads than the config's may have too few query heads for all copies.
        heads = own * math.gcd(copies, static_dim(query, 1) // own)
        sources = editor.constant(np.arange(heads) * own // heads)
        for index, new in enumerate((key, value), start=1):
            repeated = editor.op("Gather", new, sources, axis=1)
            repeated.type = new.type
            repeated.shape = _with_heads(new, heads)
            node.replace_input_with(index, repeated)
        for state in (*caches, *node.outputs[1:]):
            state.shape = _with_heads(state, heads)
    editor.finish()


def _with_heads(value: ir.Value, heads: int) -> ir.Shape:
    assert value.shape is not None
    return ir.Shape([value.shape[0], heads, *value.shape[2:]])
