"""The rules for attention: how many copies a KV head has, and how many blocks a context."""

import dataclasses
import logging
import math

from vllm_qaic.backends.protocol import ProgramSpec, Shape
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.graph.ops.blocked_attention import LONGEST_BLOCK
from vllm_qaic.graph.passes.blocked_attention import BlockSpec
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT

logger = logging.getLogger(f"vllm.{__name__}")

# The fp16 elements in 6 MiB, which is what the vendor fills of a core's 8 MB of scratch memory.
_SCRATCH = 6 * 2**20 // 2
# Blocks are unrolled, and each adds about 80 nodes to a layer.
MAX_BLOCKS = 64


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The simulator's kernel holds a latent once as a key, and once as a value."""
    size = facts.size
    return memory.with_kv_times(1 + (facts.backend == "sim") * size.latent_size / size.head_size)


def choose(facts: Facts, spec: ProgramSpec, memory: MemoryPlan) -> tuple[ProgramSpec, MemoryPlan]:
    """The spec with its blocks, and with its KV copies if they fit."""
    copies = kv_copies(facts)
    if not memory.with_kv_times(copies).fits(spec.ctx_len, spec.slots):
        logger.warning(
            "Some chips get no KV head, as %d copies of each do not fit. Lower max_model_len or "
            "max_num_seqs to make room.",
            copies,
        )
        copies = 1
    spec = dataclasses.replace(spec, kv_copies=copies, attention_blocks=_blocks(facts, spec))
    return spec, memory.with_kv_times(copies)


def kv_copies(facts: Facts) -> int:
    """The fewest copies of each KV head that the chips and the query heads share evenly, or 1.

    A latent gets none: a copy on each chip would undo most of its compression.
    """
    size = facts.size
    chips = facts.chips_a_stage
    if facts.backend == "sim" or size.latent_size or chips <= size.kv_heads:
        return 1
    heads = math.lcm(chips, size.kv_heads)
    return 1 if size.heads % heads else heads // size.kv_heads


def _blocks(facts: Facts, spec: ProgramSpec) -> BlockSpec | None:
    """The fewest blocks that fit a core's scratch memory in every shape. None for just one."""
    if facts.backend == "sim" or not facts.size.layers or spec.ctx_len <= DEFAULT_CONTEXT:
        return None
    keys = {shape: _keys_that_fit(facts, shape) for shape in spec.shapes}
    needed = max(math.ceil(spec.context_len(shape) / keys[shape]) for shape in spec.shapes)
    # No block may be empty.
    count = min(needed, MAX_BLOCKS, *map(spec.context_len, spec.shapes))
    if count < needed:
        logger.warning(
            "Attention needs %d blocks to fit a core's scratch memory, and gets %d, so it may be "
            "slow. Lower prefill_seq_len or max_num_seqs, or drop the shortest compute context.",
            needed,
            count,
        )
    return BlockSpec(count, min(keys.values())) if count > 1 else None


def _keys_that_fit(facts: Facts, shape: Shape) -> int:
    """The longest block of one shape. Chips share the heads, and cores the tokens of a row."""
    size = facts.size
    heads = math.ceil(size.heads / facts.chips_a_stage)
    tokens = math.ceil(shape.seq_len / (facts.config.compiler.num_cores or PRODUCTS["pro"].cores))
    # The scores of all the core's heads and rows.
    by_scores = (_SCRATCH - 1) // (heads * shape.batch_size * tokens)
    # The queries, keys and scores of one head of one row.
    by_head = (_SCRATCH - 1 - tokens * size.head_size) // (size.head_size + tokens)
    return max(1, min(by_scores, by_head, LONGEST_BLOCK))
