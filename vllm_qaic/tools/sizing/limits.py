"""What follows from a dry run: the largest settings, the concurrency, and a bound on speed."""

import math
from typing import NamedTuple

from vllm_qaic.cost.memory import gib
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.planner.kv_blocks import blocks_for_one_request, host_memory_for
from vllm_qaic.planner.plan import MAX_SLOTS
from vllm_qaic.planner.records import Plan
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


def largest_settings(run: DryRun) -> tuple[int, int]:
    """The longest context at this batch, and the largest batch at this context."""
    memory = run.memory
    context = run.plan.max_model_len
    longest = max(run.vllm_config.model_config.get_and_verify_max_len(None), context)
    longest = min(longest, run.plan.main.model.position_limit or longest)
    fitting = 0 if run.problem else context
    if run.pools:
        # Texts go through a few at a time, so their number costs a card no memory.
        return min(longest, max(memory.longest_text(), fitting)), MAX_SLOTS if fitting else 0
    largest = min(longest, max(memory.largest_context(run.plan.settings.slots), fitting))
    if memory.is_paged:
        return largest, MAX_SLOTS if fitting else 0
    return largest, min(MAX_SLOTS, memory.largest_batch(context))


def concurrency_limits(run: DryRun) -> list[Limit]:
    """Each limit on how many sequences run at once: slots, memory, blocks and token budgets."""
    plan = run.plan
    limits = [Limit("max_num_seqs", plan.settings.slots, "max_num_seqs")]
    if not run.pools:
        limits.append(Limit("card_memory", largest_settings(run)[1], "the card's memory"))
    if run.problem:
        return limits
    if not run.pools:
        limits += _block_limits(plan)
    tokens = plan.max_model_len if run.pools else 1 + plan.settings.drafts
    for name, each in (
        ("max_num_active_seqs", 1),
        ("max_num_batched_tokens", tokens),
        ("max_num_scheduled_tokens", tokens),
    ):
        if budget := getattr(run.vllm_config.scheduler_config, name, None):
            limits.append(Limit(name, budget // each, f"{name}={budget}"))
    return limits


def _block_limits(plan: Plan) -> list[Limit]:
    cache = plan.settings.cache
    each = blocks_for_one_request(plan)
    if (blocks := cache.num_gpu_blocks_override) is not None:
        # vLLM keeps one block for itself.
        sequences = max(0, blocks - 1) // each
        return [Limit("num_gpu_blocks_override", sequences, f"num_gpu_blocks_override={blocks}")]
    if plan.spec.find(Pages):
        tokens = plan.kv_blocks * cache.block_size
        cause = f"the pool of {tokens} tokens, which holds more sequences if they are shorter"
        return [Limit("kv_blocks", plan.kv_blocks // each, cause)]
    if not cache.prefix_caching:
        return []
    pool = gib(plan.main.memory.kv(cache.block_size, plan.kv_blocks))
    cause = f"a prefix cache of {pool} on the host"
    if cache.kv_cache_memory_bytes is None:
        cause += f", if that has {gib(host_memory_for(plan))}"
    return [Limit("host_memory", plan.kv_blocks // each, cause)]


def speed_bound(run: DryRun) -> Speed:
    """An upper bound on decoding speed, from the card's published bandwidth and arithmetic.

    It assumes a short context, and that only the experts which a token needs are read.
    """
    plan = run.plan
    chips = run.config.chips.count
    weights = plan.main.model.work.needed + plan.main.model.work.head
    cores = run.product.cores * chips
    read = weights * plan.device.footprint(run.config.formats).matmul_weight
    read -= cores * _ON_CHIP_BYTES_A_CORE
    steps = run.product.bandwidth * chips / read if read > 0 else math.inf
    by_memory = steps * (1 + plan.settings.drafts)
    by_arithmetic = cores * _OPERATIONS_A_CORE / (2 * weights)
    speeds = (min(by_memory * rows, by_arithmetic) for rows in (1, plan.settings.slots))
    return Speed(*(math.ceil(100 * speed) / 100 for speed in speeds))
