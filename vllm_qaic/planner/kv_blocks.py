"""How many KV blocks vLLM may allocate: those of the device's pool, or of the host's."""

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.cost.memory import gib
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.planner.records import Plan

_DEFAULT_HOST_SHARE = 0.25


def blocks_for_one_request(plan: Plan) -> int:
    """How many KV blocks hold a request of the full context."""
    return -(-plan.max_model_len // plan.settings.cache.block_size)


def count_blocks(plan: Plan) -> int:
    """With prefix caching and no pages, the host pool has room for each of them."""
    cache = plan.settings.cache
    if pages := plan.spec.find(Pages):
        is_too_many = (cache.num_gpu_blocks_override or 0) > pages.blocks
        if cache.block_size != pages.block_size or is_too_many:
            raise ConfigError(
                f"The program has {pages.blocks} blocks of {pages.block_size} tokens. Set that "
                "block_size, and no larger num_gpu_blocks_override."
            )
        return pages.blocks - 1
    every_slot = blocks_for_one_request(plan) * plan.settings.slots
    if cache.kv_cache_memory_bytes is None:
        # A device that computes nothing writes nothing to the pool.
        is_limited = cache.prefix_caching and plan.device.computes
        return min(every_slot, affordable_blocks(plan)) if is_limited else every_slot
    if not cache.prefix_caching:
        error = ConfigError(
            "kv_cache_memory_bytes sizes the prefix cache, and prefix caching is off. Remove it."
        )
        raise with_correction(error, kv_cache_memory_bytes=None)
    return affordable_blocks(plan)


def affordable_blocks(plan: Plan) -> int:
    """The most blocks that the host pool may hold. Running requests count against it too."""
    cache = plan.settings.cache
    host = plan.device.host_memory
    one_request = blocks_for_one_request(plan)
    block_bytes = plan.main.memory.kv(cache.block_size, 1)
    asked = cache.kv_cache_memory_bytes
    if asked is None:
        return max(one_request, int(host * _DEFAULT_HOST_SHARE) // block_bytes)
    if not one_request * block_bytes <= asked <= host:
        error = ConfigError(
            f"kv_cache_memory_bytes={asked} must be at least {one_request * block_bytes}, for one "
            f"request of max_model_len={plan.max_model_len}, and at most the host's {gib(host)}."
        )
        raise with_correction(error, kv_cache_memory_bytes=None)
    return asked // block_bytes


def host_pool(plan: Plan) -> int:
    """The bytes of the host's pool of prefixes."""
    cache = plan.settings.cache
    if not cache.prefix_caching or plan.spec.find(Pages):
        return 0
    return plan.main.memory.kv(cache.block_size, plan.kv_blocks)


def host_memory_for(plan: Plan, replicas: int = 1) -> int:
    """The memory with which a host gives so many replicas the plan's pool for their prefixes."""
    is_sized = plan.settings.cache.kv_cache_memory_bytes
    return int(host_pool(plan) * max(replicas, 0 if is_sized else 1 / _DEFAULT_HOST_SHARE))
