"""The rules that choose a decoder's passes.

A rule's `resize` changes the memory that the model needs, which limits the context. Once the
context and the shapes are chosen, its `choose` adds its passes.
"""

from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.passes.traced_inputs import TracedInputs
from vllm_qaic.planner.records import Facts, ProgramPlan
from vllm_qaic.planner.rules import attention, experts, head_groups, pages, rings, weights


def plan_memory(facts: Facts) -> MemoryPlan:
    """What the model needs of the device's memory."""
    total = facts.device.memory(facts.config.chips)
    memory = MemoryPlan.of(facts.model.size, facts.footprint, total)
    for resize in (
        weights.resize,
        head_groups.resize,
        attention.resize,
        rings.resize,
        pages.resize,
    ):
        memory = resize(facts, memory)
    return memory


def choose_passes(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """Complete a program that fits its memory. A pass may take more of what is left."""
    program = program.with_passes(
        TracedInputs(facts.model.token_inputs) if facts.model.token_inputs else None,
        Subfunctions() if facts.config.passes.subfunctions else None,
    )
    for rule in (weights, rings, attention, head_groups, pages, experts):
        program = rule.choose(facts, program)
    return program
