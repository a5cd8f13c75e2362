"""Replicate KV heads, so that every chip has one."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph.attention.markers import attention_layers
from vllm_qaic.graph.editor import Editor, static_dim
from vllm_qaic.graph.passes.base import Pass


@dataclass(frozen=True)
class KVCopies(Pass):
    """Each KV head is repeated, side by side, and its query heads are dealt among the copies."""

    copies: int

    shown = None

    def apply(self, model: ir.Model) -> None:
        """Repeat the new keys and values, and not the weights that make them."""
        editor = Editor(model, "kv_heads")
        for layer in attention_layers(editor):
            query, key, value = layer.projections
            own = static_dim(key, 1)
            # A layer with more KV heads than the config's may have too few query heads for all.
            heads = own * math.gcd(self.copies, static_dim(query, 1) // own)
            sources = editor.constant(np.arange(heads) * own // heads)
            layer.replace_keys_and_values(*(_repeated(editor, x, sources) for x in (key, value)))
        editor.finish()


def _repeated(editor: Editor, by_head: ir.Value, sources: ir.Value) -> ir.Value:
    assert by_head.shape is not None
    repeated = editor.op("Gather", by_head, sources, axis=1)
    repeated.type = by_head.type
    repeated.shape = ir.Shape([by_head.shape[0], static_dim(sources, 0), *by_head.shape[2:]])
    return repeated
