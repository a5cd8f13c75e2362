"""Make the scheduler that a planned engine would have."""

import copy
from typing import TYPE_CHECKING

from vllm_qaic.compat import new_scheduler
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.start import apply_plan
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.planner.records import Plan

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler


def pool_tokens(plan: Plan) -> int | None:
    """The tokens that vLLM's KV blocks hold. None if there are enough for every slot."""
    cache = plan.settings.cache
    is_sized = cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes or plan.spec.find(Pages)
    if plan.settings.task != "generate" or not is_sized:
        return None
    # vLLM keeps one block for itself.
    return ((cache.num_gpu_blocks_override or plan.kv_blocks + 1) - 1) * cache.block_size


def require_pool(plan: Plan, longest: int) -> None:
    """Raise a ConfigError if a request of so many tokens could never run."""
    if (room := pool_tokens(plan)) is not None and room < longest - 1:
        raise ConfigError(
            f"The KV blocks hold {room} tokens, and one request has {longest}. "
            "Raise num_gpu_blocks_override or kv_cache_memory_bytes, or remove it."
        )


def scheduler_of(vllm_config: "VllmConfig", plan: Plan, caches_prefixes: bool) -> "Scheduler":
    """For an engine that differs from the config only by its plan."""
    config = copy.copy(vllm_config)
    for name in ("model_config", "cache_config", "scheduler_config", "parallel_config"):
        setattr(config, name, copy.copy(getattr(config, name)))
    apply_plan(config, plan)
    config.scheduler_config.max_num_seqs = plan.settings.slots
    config.cache_config.enable_prefix_caching = caches_prefixes
    # The clock times encoders, drafts and entries.
    config.model_config.multimodal_config = None
    config.model_config.is_encoder_decoder = False
    config.model_config.skip_tokenizer_init = True
    config.speculative_config = None
    config.kv_transfer_config = None
    config.kv_events_config = None
    if plan.settings.task != "generate":
        # Each text is sent as a request for one token.
        config.model_config.max_model_len += 1
    length = config.model_config.max_model_len
    tokens = pool_tokens(plan)
    if tokens is None and not caches_prefixes:
        # No decision depends on the blocks, and few large ones are faster.
        config.cache_config.block_size = length
    size = config.cache_config.block_size
    blocks = plan.settings.slots * -(-length // size) if tokens is None else tokens // size
    return new_scheduler(config, blocks + 1)
