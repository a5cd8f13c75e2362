"""The rules for attention: how many copies a KV head has, and how many blocks a context."""

import math
from dataclasses import replace

from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.graph.attention.blocked_body import LONGEST_BLOCK
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.shape import Shape
from vllm_qaic.planner.records import Facts, ProgramPlan
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT

# Blocks are unrolled, and each adds about 80 nodes to a layer.
MAX_BLOCKS = 64


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """A kernel that takes the graph's place holds a latent once as a key, and once as a value."""
    size = facts.model.size
    return (
        memory if facts.device.pads else memory.with_kv_times(1 + size.latent_size / size.head_size)
    )


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with its blocks, and with its KV copies if they fit."""
    if not (facts.device.pads and facts.model.size.layers):
        return program
    copies = kv_copies(facts)
    memory = program.memory.with_kv_times(copies)
    if not memory.fits(program.spec.ctx_len, program.spec.slots):
        program = program.with_warning(
            f"Some chips get no KV head, as {copies} copies of each do not fit. Lower "
            "max_model_len or max_num_seqs to make room."
        )
    elif copies > 1:
        program = replace(program.with_passes(KVCopies(copies)), memory=memory)
    is_long = program.spec.ctx_len > DEFAULT_CONTEXT
    return (
        _with_blocks(facts, program)
        if is_long and facts.allows(BlockedAttention(2, 1))
        else program
    )


def kv_copies(facts: Facts) -> int:
    """The fewest copies of each KV head that the chips and the query heads share evenly, or 1.

    A latent gets none: a copy on each chip would undo most of its compression.
    """
    size = facts.model.size
    chips = facts.chips_a_stage
    # Groups of heads need equal shares. Otherwise the compiler copes with uneven ones.
    is_enough = chips <= size.kv_heads and facts.config.compiler.mdts_mos != 1
    if size.latent_size or is_enough or not facts.allows(KVCopies(2)):
        return 1
    heads = math.lcm(chips, size.kv_heads)
    return 1 if size.heads % heads else heads // size.kv_heads


def _with_blocks(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """With the fewest blocks that fit a core's scratch memory in every shape."""
    spec = program.decoder
    keys = {shape: _keys_that_fit(facts, shape) for shape in spec.shapes}
    needed = max(math.ceil(spec.context_len(shape) / keys[shape]) for shape in spec.shapes)
    # No block may be empty.
    count = min(needed, MAX_BLOCKS, *map(spec.context_len, spec.shapes))
    if count < needed:
        program = program.with_warning(
            f"Attention needs {needed} blocks to fit a core's scratch memory, and gets {count}, so "
            "it may be slow. Lower prefill_seq_len or max_num_seqs, or drop the shortest compute "
            "context."
        )
    return program.with_passes(BlockedAttention(count, min(keys.values())) if count > 1 else None)


def _keys_that_fit(facts: Facts, shape: Shape) -> int:
    """The longest block of one shape. Chips share the heads, and cores the tokens of a row."""
    size = facts.model.size
    heads = math.ceil(size.heads / facts.chips_a_stage)
    tokens = math.ceil(shape.seq_len / facts.cores)
    # The scores of all the core's heads and rows.
    by_scores = (facts.device.scratch - 1) // (heads * shape.batch_size * tokens)
    # The queries, keys and scores of one head of one row.
    by_head = (facts.device.scratch - 1 - tokens * size.head_size) // (size.head_size + tokens)
    return max(1, min(by_scores, by_head, LONGEST_BLOCK))
