"""The rule for rings: a sliding window gets one wherever that is shorter than the context."""

import dataclasses
import itertools

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.graph.state.rings import RingSpec
from vllm_qaic.models.architectures import is_listed, native_config, text_config
from vllm_qaic.models.draft_heads import head_of
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.program.description import DESCRIPTION_FILE, read_description


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory in which a layer with a ring stops growing at the ring's length."""
    if (rings := _rings(facts)) is None:
        return memory
    share = rings.layers / facts.size.layers
    if widths := facts.size.kv_by_layer:
        kinds = text_config(native_config(facts.model)).layer_types
        sliding = (kind == "sliding_attention" for kind in kinds)
        share = sum(itertools.compress(widths, sliding)) / sum(widths)
    return dataclasses.replace(
        memory, ring_per_token=memory.kv_per_token * share, ring_length=rings.length
    )


def choose(facts: Facts, spec: ProgramSpec, memory: MemoryPlan) -> tuple[ProgramSpec, MemoryPlan]:
    """The spec with the rings that `resize` counts on, if they are shorter than its context."""
    rings = _rings(facts)
    if rings is None or rings.length >= spec.ctx_len:
        return spec, memory
    return dataclasses.replace(spec, rings=rings), memory


def _rings(facts: Facts) -> RingSpec | None:
    """The rings that the program has if its context is long enough."""
    if folder := facts.config.qpc_path:
        is_ours = (folder / DESCRIPTION_FILE).is_file()
        return getattr(read_description(folder).spec, "rings", None) if is_ours else None
    text = text_config(native_config(facts.model))
    lengths = (getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size"))
    # A head's cache is copied with its target's, whose rings it knows nothing of.
    if facts.config.paged_kv or head_of(facts.model) or not any(lengths):
        return None
    # Without layer_types, only the code of an unlisted model knows which layers have the window.
    if not (getattr(text, "layer_types", None) or is_listed(facts.model)):
        return None
    for window, layers in ModelWork.of(facts.size, facts.model).windows:
        if window > 0:
            # A block that accepted drafts fill is saved only after the next run's drafts.
            return RingSpec.of(window, max(facts.chunk, 2 * facts.drafts), layers)
    return None
