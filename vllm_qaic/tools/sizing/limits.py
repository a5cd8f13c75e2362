"""What `plan` works out from the engine's plan: the largest settings, concurrency and speed."""

import math
from typing import NamedTuple

from vllm_qaic.cost.memory import gib
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.features.pooling.positions import longest_input
from vllm_qaic.models.architectures import table_positions, text_config
from vllm_qaic.planner.kv_blocks import affordable_blocks, blocks_for_one_request
from vllm_qaic.planner.plan import MAX_SLOTS
from vllm_qaic.tools.sizing.dry_run import DryRun

# A core's scratch memory and L2, which could keep weights from one step to the next.
_ON_CHIP_BYTES_A_CORE = 9 * 2**20
# The highest published rate of any card's core: a Pro's, in INT8.
_OPERATIONS_A_CORE = 375e12 / 16


class Limit(NamedTuple):
    """How many sequences of the full context one resource lets run at once."""

    name: str
    sequences: int
    cause: str


class Speed(NamedTuple):
    """Tokens a second in decoding: of one sequence alone, and of a full batch together."""

    each_sequence: float
    full_batch: float


def largest_settings(plan: DryRun) -> tuple[int, int]:
    """The longest context at this batch, and the largest batch at this context."""
    memory = plan.memory
    longest = _longest_context(plan)
    fitting = 0 if plan.problem else plan.context
    if plan.pools:
        # Texts go through a few at a time, so their number costs a card no memory.
        return min(longest, max(memory.longest_text(), fitting)), MAX_SLOTS if fitting else 0
    context = min(longest, max(memory.largest_context(plan.batch), fitting))
    if memory.is_paged:
        return context, MAX_SLOTS if fitting else 0
    return context, min(MAX_SLOTS, memory.largest_batch(plan.context))


def _longest_context(plan: DryRun) -> int:
    config = plan.model.hf_config
    longest = max(plan.model.get_and_verify_max_len(None), plan.context)
    if plan.pools:
        longest = min(longest, longest_input(config, "embed") or longest)
    try:
        table_positions(config, longest)
    except UnsupportedError:  # vLLM counts on a scaling that a compiled program cannot do.
        return text_config(config).max_position_embeddings
    return longest


def concurrency_limits(plan: DryRun) -> list[Limit]:
    """Each limit on how many sequences run at once: slots, memory, blocks and token budgets."""
    limits = [Limit("max_num_seqs", plan.batch, "max_num_seqs")]
    if not plan.pools:
        limits.append(Limit("card_memory", largest_settings(plan)[1], "the card's memory"))
    if plan.vllm_config is None:
        return limits
    if not plan.pools:
        limits += _block_limits(plan)
    scheduler = plan.vllm_config.scheduler_config
    tokens = plan.context if plan.pools else 1 + _drafts(plan)
    for name, each in (
        ("max_num_active_seqs", 1),
        ("max_num_batched_tokens", tokens),
        ("max_num_scheduled_tokens", tokens),
    ):
        if budget := getattr(scheduler, name, None):
            limits.append(Limit(name, budget // each, f"{name}={budget}"))
    return limits


def _block_limits(plan: DryRun) -> list[Limit]:
    config = plan.vllm_config
    engine = plan.vllm_config.qaic_plan
    each = blocks_for_one_request(config, plan.context)
    if (blocks := config.cache_config.num_gpu_blocks_override) is not None:
        # vLLM keeps one block for itself.
        sequences = max(0, blocks - 1) // each
        return [Limit("num_gpu_blocks_override", sequences, f"num_gpu_blocks_override={blocks}")]
    if engine.spec.pages:
        tokens = engine.kv_blocks * config.cache_config.block_size
        cause = f"the pool of {tokens} tokens, which holds more sequences if they are shorter"
        return [Limit("kv_blocks", engine.kv_blocks // each, cause)]
    if not engine.prefix_caching:
        return []
    blocks = affordable_blocks(config, engine.memory, plan.context)
    pool = gib(engine.memory.kv(config.cache_config.block_size, blocks))
    cause = (
        f"this host's memory: a prefix cache of up to {pool}. "
        "Raise kv_cache_memory_bytes, or switch prefix caching off, for more"
    )
    return [Limit("host_memory", blocks // each, cause)]


def speed_bound(plan: DryRun) -> Speed:
    """An upper bound on decoding speed, from the card's published bandwidth and arithmetic.

    It assumes a short context, and that only the experts which a token needs are read.
    """
    card = plan.card
    work = ModelWork.of(plan.vllm_config.qaic_plan.size, plan.model.hf_config)
    weights = work.needed + work.head
    cores = card.product.cores * card.chips
    read = weights * card.footprint().matmul_weight - cores * _ON_CHIP_BYTES_A_CORE
    steps = card.product.bandwidth * card.chips / read if read > 0 else math.inf
    by_memory = steps * (1 + _drafts(plan))
    by_arithmetic = cores * _OPERATIONS_A_CORE / (2 * weights)
    speeds = (min(by_memory * rows, by_arithmetic) for rows in (1, plan.batch))
    return Speed(*(math.ceil(100 * speed) / 100 for speed in speeds))


def _drafts(plan: DryRun) -> int:
    speculation = plan.vllm_config.speculative_config
    return speculation.num_speculative_tokens if speculation else 0
