"""The size of the host's pool of KV blocks."""

from typing import TYPE_CHECKING

from vllm_qaic.backends.memory import host_memory
from vllm_qaic.errors import ConfigError
from vllm_qaic.program.memory import MemoryPlan, gib

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DEFAULT_HOST_SHARE = 0.25


def blocks_for_every_slot(vllm_config: "VllmConfig", context: int) -> int:
    one_request = -(-context // vllm_config.cache_config.block_size)
    return one_request * vllm_config.scheduler_config.max_num_seqs


def count_blocks(vllm_config: "VllmConfig", memory: MemoryPlan, context: int, pooled: bool) -> int:
    """How many blocks vLLM may hand out. Each has a place in the pool, if there is a pool."""
    cache, host = vllm_config.cache_config, host_memory().total
    one_request = -(-context // cache.block_size)
    every_slot = blocks_for_every_slot(vllm_config, context)
    block_bytes, asked = memory.kv(cache.block_size, 1), cache.kv_cache_memory_bytes
    if asked is None:
        affordable = max(one_request, int(host * _DEFAULT_HOST_SHARE) // block_bytes)
        return min(every_slot, affordable) if pooled else every_slot
    if not pooled:
        raise ConfigError(
            "kv_cache_memory_bytes sizes the prefix cache, and prefix caching is off. Remove it."
        )
    if not one_request * block_bytes <= asked <= host:
        raise ConfigError(
            f"kv_cache_memory_bytes={asked} must be at least {one_request * block_bytes}, for one "
            f"request of max_model_len={context}, and at most the host's {gib(host)}."
        )
    return asked // block_bytes
