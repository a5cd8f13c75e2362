"""The rule for rings: a sliding window gets one wherever that is shorter than the context."""

from dataclasses import replace

from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.planner.records import Facts, ProgramPlan


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory in which a layer with a ring stops growing at the ring's length."""
    if (rings := _rings(facts)) is None:
        return memory
    layers = facts.model.attention_layers
    in_rings = sum(layer.kv_width for layer in layers if layer.window == rings.window)
    share = in_rings / facts.model.size.kv_per_token
    return replace(memory, ring_per_token=memory.kv_per_token * share, ring_length=rings.length)


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with the rings that `resize` counts on, if they are shorter than its context."""
    rings = _rings(facts)
    return program.with_passes(rings if rings and rings.length < program.spec.ctx_len else None)


def _rings(facts: Facts) -> Rings | None:
    """The rings that the program has if its context is long enough."""
    if facts.precompiled:
        return facts.precompiled.spec.find(Rings)
    window = facts.model.ring_window
    if facts.config.passes.paged_kv or not window:
        return None
    layers = sum(layer.window == window for layer in facts.model.attention_layers)
    # A block that accepted drafts fill is saved only after the next run's drafts.
    rings = Rings.of(window, max(facts.chunk, 2 * facts.drafts), layers)
    return rings if facts.allows(rings) else None
