"""Size the pool of a program with `paged_kv`."""

import dataclasses

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.memory import MemoryPlan, gib
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.graph.state.pages import PageSpec
from vllm_qaic.planner.rules.facts import Facts

# The simulator reads the cache in strips of so many positions.
_BLOCK_STEP = 16


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """With a pool, only one sequence of the full context has to fit."""
    if not facts.config.paged_kv:
        return memory
    if facts.size.state_per_slot:
        raise UnsupportedError(
            f"paged_kv does not support {facts.model.model_type}, whose sequences also have state "
            "that no block holds. Remove it."
        )
    if facts.block_size % _BLOCK_STEP:
        raise ConfigError(f"paged_kv needs a block_size that is a multiple of {_BLOCK_STEP}.")
    # One block is vLLM's own, and a sequence's last block is held whole.
    spare = memory.kv(2 * facts.block_size, 1)
    return dataclasses.replace(memory, is_paged=True, capacity=memory.capacity - spare)


def choose(facts: Facts, spec: ProgramSpec, memory: MemoryPlan) -> tuple[ProgramSpec, MemoryPlan]:
    """Take the user's size, or else all the memory that is left and that the slots could fill."""
    if not facts.config.paged_kv:
        return spec, memory
    block_bytes = memory.kv(facts.block_size, 1)
    one_request = -(-spec.ctx_len // facts.block_size)
    room = (memory.capacity - memory.weights) // block_bytes + 1
    if facts.kv_cache_bytes is None:
        blocks = min(room, one_request * spec.slots)
    elif not one_request <= (blocks := facts.kv_cache_bytes // block_bytes) <= room:
        raise ConfigError(
            f"With paged_kv, kv_cache_memory_bytes must be at least {one_request * block_bytes}, "
            f"for one request, and at most the {gib(room * block_bytes)} that the weights leave."
        )
    pages = PageSpec(blocks + 1, facts.block_size)
    memory = dataclasses.replace(memory, pool_bytes=pages.blocks * block_bytes)
    return dataclasses.replace(spec, pages=pages), memory
