"""The rule for rings."""

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.planner.rules.facts import Facts


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory with this rule applied."""
    return memory


def choose(facts: Facts, spec: ProgramSpec, memory: MemoryPlan) -> tuple[ProgramSpec, MemoryPlan]:
    """The spec with this rule applied."""
    return spec, memory
