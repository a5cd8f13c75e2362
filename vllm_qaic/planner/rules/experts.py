"""The rule for experts."""

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.planner.rules.facts import Facts


def choose(facts: Facts, spec: ProgramSpec, memory: MemoryPlan) -> tuple[ProgramSpec, MemoryPlan]:
    """The spec with this rule applied."""
    return spec, memory
