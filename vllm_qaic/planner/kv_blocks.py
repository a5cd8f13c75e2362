"""The size of the host's pool of KV blocks."""

from typing import TYPE_CHECKING

from vllm_qaic.backends.memory import host_memory
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.cost.memory import MemoryPlan, gib
from vllm_qaic.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DEFAULT_HOST_SHARE = 0.25


def blocks_for_one_request(vllm_config: "VllmConfig", context: int) -> int:
    """How many KV blocks hold `context` tokens."""
    return -(-context // vllm_config.cache_config.block_size)


def blocks_for_every_slot(vllm_config: "VllmConfig", context: int) -> int:
    """How many KV blocks let `max_num_seqs` requests each fill the context."""
    return blocks_for_one_request(vllm_config, context) * vllm_config.scheduler_config.max_num_seqs


def count_blocks(vllm_config: "VllmConfig", memory: MemoryPlan, context: int, pooled: bool) -> int:
    """How many blocks vLLM may allocate. With `pooled`, the host pool has room for each."""
    every_slot = blocks_for_every_slot(vllm_config, context)
    is_sized = vllm_config.cache_config.kv_cache_memory_bytes is not None
    if not pooled:
        if is_sized:
            error = ConfigError(
                "kv_cache_memory_bytes sizes the prefix cache, and prefix caching is off. "
                "Remove it."
            )
            raise with_correction(error, kv_cache_memory_bytes=None)
        return every_slot
    affordable = affordable_blocks(vllm_config, memory, context)
    return affordable if is_sized else min(every_slot, affordable)


def affordable_blocks(vllm_config: "VllmConfig", memory: MemoryPlan, context: int) -> int:
    """The most blocks that the host pool may hold. Running requests count against it too."""
    cache = vllm_config.cache_config
    host = host_memory().total
    one_request = blocks_for_one_request(vllm_config, context)
    block_bytes = memory.kv(cache.block_size, 1)
    asked = cache.kv_cache_memory_bytes
    if asked is None:
        return max(one_request, int(host * _DEFAULT_HOST_SHARE) // block_bytes)
    if not one_request * block_bytes <= asked <= host:
        error = ConfigError(
            f"kv_cache_memory_bytes={asked} must be at least {one_request * block_bytes}, for one "
            f"request of max_model_len={context}, and at most the host's {gib(host)}."
        )
        raise with_correction(error, kv_cache_memory_bytes=None)
    return asked // block_bytes
