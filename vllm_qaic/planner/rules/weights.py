"""The rule for weights: those of a 4-bit checkpoint stay 4-bit, unless MXFP6 is asked for."""

import dataclasses

from vllm_qaic.cost.export import four_bit_saving
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.planner.rules.facts import Facts


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory with the 4-bit weights at their own size."""
    saved = 0 if facts.config.mxfp6 else four_bit_saving(facts.model, facts.footprint)
    return dataclasses.replace(
        memory, weights=memory.weights - saved, matmul_weights=memory.matmul_weights - saved
    )
