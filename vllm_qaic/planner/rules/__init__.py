"""Choose a decoder's graph passes from its config alone, so that a warm start traces nothing.

A rule may change the memory that the model needs, which limits the context. Once the context and
the shapes are chosen, it may set its field of the spec.
"""

import dataclasses

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.planner.rules import attention, experts, pages, rings, weights
from vllm_qaic.planner.rules.facts import Facts


def plan_memory(facts: Facts, total: int) -> MemoryPlan:
    """What the model needs of a device that has `total` bytes."""
    memory = MemoryPlan.of(facts.size, facts.footprint, total)
    for resize in (weights.resize, attention.resize, rings.resize, pages.resize):
        memory = resize(facts, memory)
    return memory


def choose_passes(
    facts: Facts, spec: ProgramSpec, memory: MemoryPlan
) -> tuple[ProgramSpec, MemoryPlan]:
    """Complete a spec that fits `memory`. A pass may take more of the memory that is left."""
    config = facts.config
    spec = dataclasses.replace(spec, subfunctions=config.subfunctions, refined=config.mxfp6_refine)
    for choose in (rings.choose, attention.choose, pages.choose, experts.choose):
        spec, memory = choose(facts, spec, memory)
    return spec, memory
