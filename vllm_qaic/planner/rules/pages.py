"""Size the pool of a program with `paged_kv`."""

import dataclasses

from vllm_qaic.cost.memory import MemoryPlan, gib
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.planner.records import Facts, ProgramPlan

# The simulator reads the cache in strips of so many positions.
_BLOCK_STEP = 16


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """With a pool, only one sequence of the full context has to fit."""
    if not facts.config.passes.paged_kv:
        return memory
    block_size = facts.settings.cache.block_size
    if block_size % _BLOCK_STEP:
        raise ConfigError(f"paged_kv needs a block_size that is a multiple of {_BLOCK_STEP}.")
    # One block is vLLM's own, and a sequence's last block is held whole.
    spare = memory.kv(2 * block_size, 1)
    return dataclasses.replace(memory, is_paged=True, capacity=memory.capacity - spare)


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """Take the user's size, or else all the memory that is left and that the slots could fill."""
    if not facts.config.passes.paged_kv:
        return program
    spec = program.spec
    memory = program.memory
    block_size = facts.settings.cache.block_size
    asked = facts.settings.cache.kv_cache_memory_bytes
    block_bytes = memory.kv(block_size, 1)
    one_request = -(-spec.ctx_len // block_size)
    head = _head_memory(facts)
    free = memory.capacity - memory.weights - head.weights - head.kv(2 * block_size, 1)
    room = free // (block_bytes + head.kv(block_size, 1)) + 1
    if asked is None:
        blocks = max(one_request, min(room, one_request * spec.slots))
    elif not one_request <= (blocks := asked // block_bytes) <= room:
        raise ConfigError(
            f"With paged_kv, kv_cache_memory_bytes must be at least {one_request * block_bytes}, "
            f"for one request, and at most the {gib(room * block_bytes)} that the weights leave."
        )
    pages = Pages(blocks + 1, block_size, spec.ctx_len)
    memory = dataclasses.replace(memory, pool_bytes=pages.blocks * block_bytes)
    return dataclasses.replace(program.with_passes(pages), memory=memory)


def _head_memory(facts: Facts) -> MemoryPlan:
    """What a draft head takes, at most. It has a block of its own for each of the target's."""
    given = facts.settings.speculation
    if not (given and given.config and given.model and given.model.head):
        return MemoryPlan(0, 0, 0, 0)
    size = given.model.size
    memory = MemoryPlan.of(size, facts.device.footprint(given.config.formats), 0)
    return memory.with_kv_times(max(1, given.config.chips.count / size.kv_heads))
