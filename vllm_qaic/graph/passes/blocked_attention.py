"""Attend over a long context block by block."""

import math
from typing import NamedTuple

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.ops.attention import cache_writer
from vllm_qaic.graph.ops.blocked_attention import blocked, blocked_overload
from vllm_qaic.graph.ops.functions import add_function
from vllm_qaic.graph.signature import Indexing, kind_of

# The index of `past_key` among the inputs of an attention node.
_PAST_KEY = 3


class BlockSpec(NamedTuple):
    """How attention is divided."""

    # All shapes share one graph, so each cuts its own context into this many blocks.
    key_blocks: int
    # The most keys that a block may have in every shape. A ring is cut only as far as this needs.
    ring_keys: int


def block_attention(model: ir.Model, blocks: BlockSpec) -> None:
    """Give each attention node a blocked body."""
    # onnxscript is slow to import, which a warm start should not pay for.
    from onnxscript import TapeBuilder

    editor = Editor(model, "blocks")
    for node in editor.nodes(names.ATTENTION):
        count = _count(inputs_of(cache_writer(node))[_PAST_KEY], blocks)
        if count == 1:
            continue
        plain = node.overload
        node.overload = blocked_overload(plain, count)
        if node.op_identifier() not in model.functions:
            add_function(model, blocked(TapeBuilder(), plain, count))
    editor.finish()


def _count(cache: ir.Value, blocks: BlockSpec) -> int:
    if kind_of(str(cache.name)).indexing is not Indexing.RING:
        return blocks.key_blocks
    return min(blocks.key_blocks, math.ceil(static_dim(cache, 2) / blocks.ring_keys))
