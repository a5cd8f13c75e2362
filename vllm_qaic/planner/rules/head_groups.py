"""The rule for -mdts-mos=1, which keeps each expert whole on one chip.

On a card, that flag alone loses the KV cache, and so does GroupedAttention alone.
"""

import math
from dataclasses import replace

from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.planner.records import Facts, ProgramPlan
from vllm_qaic.planner.rules import attention, experts, weights


def with_flag(facts: Facts) -> Facts:
    """The facts with the flag, if this is a producer with lanes. Decode has never run under it."""
    config = facts.config
    is_open = not ("mdts_mos" in config.explicit or config.compiler.mdts_mos or facts.precompiled)
    if not (is_open and config.shapes.prefill_only and experts.may_have_lanes(facts)):
        return facts
    flagged = facts._replace(config=config.updated(mdts_mos=1))
    return flagged if can_group(flagged) else facts


def can_group(facts: Facts) -> bool:
    """Whether the program has the flag, and its attention can be divided among its chips."""
    config = facts.config
    chips = facts.chips_a_stage
    # These change the projections too.
    is_changed = config.passes.mxfp6_refine or facts.settings.lora or weights.four_bit_pass(facts)
    return (
        config.compiler.mdts_mos == 1
        and chips > 1
        and facts.device.pads
        and facts.model.splits_by_head
        and facts.allows(GroupedAttention(chips))
        and not (is_changed or config.compiler.mdp_load_partition_config)
        and facts.model.size.kv_heads * attention.kv_copies(facts) % chips == 0
    )


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """Under the flag, each chip holds all of a plain matrix."""
    if not can_group(facts) or facts.device.shares_weights:
        return memory
    size = facts.model.size
    dealt = 2 * size.layers * size.hidden_size * size.head_size * (size.heads + size.kv_heads)
    copies = max(0, size.matmul_weights - size.expert_weights - dealt) * (facts.chips_a_stage - 1)
    return memory.with_weights(math.ceil(copies * facts.footprint.matmul_weight))


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with its groups, unless there was no room for the copies of its KV heads."""
    if not can_group(facts):
        return program
    if attention.kv_copies(facts) > 1 and not program.spec.find(KVCopies):
        is_asked = facts.settings.config.compiler.mdts_mos
        return (
            program if is_asked else replace(program, config=program.config.updated(mdts_mos=None))
        )
    has_one_row = all(shape.batch_size == 1 for shape in program.spec.shapes)
    return program.with_passes(GroupedAttention(facts.chips_a_stage, has_one_row))
