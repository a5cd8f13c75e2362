"""The rule for weights."""

from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.planner.rules.facts import Facts


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory with this rule applied."""
    return memory
