"""Attend over a long context block by block."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph.attention.markers import attention_layers
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.passes.base import Pass, Phase


@dataclass(frozen=True)
class BlockedAttention(Pass):
    """Attention reads its keys in blocks that fit a core's scratch memory."""

    # All shapes share one graph, so each cuts its own context into this many blocks.
    key_blocks: int
    # The most keys that a block may have in every shape. A ring is cut only as far as this needs.
    ring_keys: int

    revision = 2
    phase = Phase.FORMS
    shown = None

    def apply(self, model: ir.Model) -> None:
        """Choose each layer's number of blocks."""
        for layer in attention_layers(Editor(model, "blocks")):
            layer.blocks = self.key_blocks
            if reads := layer.addressing.fixed_reads:
                layer.blocks = min(self.key_blocks, math.ceil(reads / self.ring_keys))
