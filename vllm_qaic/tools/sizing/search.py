"""Search for the settings that meet a target of latency or rate on the fewest cards."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from vllm_qaic.config.parse import with_override
from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.timing import Placement
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.graph.ops.recurrent import MAX_CHUNK
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import ContextRule, Settings
from vllm_qaic.tools.sizing.dry_run import DryRun, card_device
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator

# Beyond this, the search adds replicas.
_LARGEST_BATCH = 256


class Targets(NamedTuple):
    """What a deployment must achieve. None sets no target."""

    max_ttft_ms: float | None
    max_tpot_ms: float | None
    requests_per_s: float | None
    # How many requests it must hold at once.
    concurrency: int | None


class Candidate(NamedTuple):
    """Replicas of one program, and the estimate for one of them with every slot in use."""

    placement: Placement
    batch: int
    chunk: int
    replicas: int
    estimate: Estimate
    # The largest ratio by which it misses a target. At most 1, it meets them.
    excess: float

    @property
    def cards(self) -> int:
        """How many cards hold all the replicas."""
        return math.ceil(self.placement.chips * self.replicas / self.placement.product.chips)

    @property
    def output_tokens_per_s(self) -> float:
        """Of all the replicas together."""
        return self.replicas * self.estimate.output_tokens_per_s


def search(estimator: Estimator, targets: Targets) -> list[Candidate]:
    """Every setting that the engine would take. Those that meet the targets come first."""
    run = estimator.run
    if run.plan.settings.speculation:
        raise UnsupportedError("plan cannot search for settings with speculative decoding.")
    device = card_device(run.card)
    given_replicas = run.arguments.data_parallel_size
    has_replicas = run.config.chips.device_group or given_replicas > 1
    candidates = []
    for settings in _variants(run, targets):
        try:
            planned = plan(settings, run.plan.main.model, device)
        except ConfigError:
            continue
        result = estimator.estimate(planned, settings.slots)
        needed = max(
            (targets.concurrency or 1) / _most_running(planned, estimator),
            (targets.requests_per_s or 0) / result.requests_per_s,
        )
        replicas = given_replicas if has_replicas else math.ceil(needed)
        excess = max(
            needed / replicas,
            result.ttft_ms / (targets.max_ttft_ms or math.inf),
            result.tpot_ms / (targets.max_tpot_ms or math.inf),
        )
        placement = Placement.of(run.product, settings.config)
        chunk = settings.threshold
        candidates.append(Candidate(placement, settings.slots, chunk, replicas, result, excess))
    return sorted(candidates, key=_rank)


def _variants(run: DryRun, targets: Targets) -> Iterator[Settings]:
    """The settings to try. What the command line sets stays as it is."""
    given = run.arguments
    settings = run.plan.settings
    config = settings.config
    context = run.plan.max_model_len
    # With expert parallelism the stages follow from the chips, so neither can vary alone.
    has_chips = given.tensor_parallel_size or settings_of(given).chips.num_devices
    chips = [config.chips.count] if has_chips or given.enable_expert_parallel else (1, 2, 4, 8, 16)
    stages = [config.compiler.stages] if config.compiler.stages > 1 else (1, 2, 4)
    formats = dict.fromkeys(
        [config.formats, Formats(True, config.formats.mxint8_kv), Formats(True, True)]
    )
    clients = min(targets.concurrency or 64, _LARGEST_BATCH, settings.token_budget)
    sizes = {clients, *(2**n for n in range(clients.bit_length()))}
    batches = sorted({max((size, *config.shapes.decode_batch_sizes)) for size in sizes})[-7:]
    chunks = [128, MAX_CHUNK if run.plan.main.model.recurrent_layers else 512]
    if chunk := config.shapes.prefill_seq_len or given.long_prefill_token_threshold:
        chunks = [chunk]
    for batch, chunk, count, stage_count, own_formats in itertools.product(
        [given.max_num_seqs] if given.max_num_seqs else batches,
        sorted({min(size, context) for size in chunks}),
        chips,
        stages,
        formats,
    ):
        changed = settings.with_keys(num_devices=count, stages=stage_count, formats=own_formats)
        # Or the planner would choose a producer's stages again.
        changed = changed.with_keys(explicit=config.explicit | {"stages"})
        yield dataclasses.replace(
            changed, context=context, context_rule=ContextRule.GIVEN, slots=batch, threshold=chunk
        )


def _most_running(planned: Plan, estimator: Estimator) -> int:
    """How many requests a replica holds at once, if the user has sized its KV blocks."""
    cache = planned.settings.cache
    if not (cache.num_gpu_blocks_override or cache.kv_cache_memory_bytes):
        return planned.settings.slots
    # vLLM keeps one block for itself.
    blocks = (cache.num_gpu_blocks_override or planned.kv_blocks + 1) - 1
    each = -(-(estimator.input_len + estimator.output_len) // cache.block_size)
    return min(planned.settings.slots, max(1, blocks // each))


def _rank(candidate: Candidate) -> tuple[float, ...]:
    """On as many cards, a setting that rounds less comes first, and then the faster."""
    rounding = candidate.placement.mxfp6 + candidate.placement.mxint8_kv
    return max(1, candidate.excess), candidate.cards, rounding, -candidate.output_tokens_per_s


def chosen_flags(run: DryRun, candidate: Candidate) -> list[str]:
    """The flags of `vllm serve` that the search has chosen, to follow the user's own."""
    placement = candidate.placement
    given = run.arguments
    config = run.plan.settings.config
    context = run.plan.max_model_len
    chosen = {
        "max-model-len": given.max_model_len != context and context,
        "tensor-parallel-size": not given.tensor_parallel_size
        and placement.chips // given.pipeline_parallel_size,
        "data-parallel-size": candidate.replicas != given.data_parallel_size and candidate.replicas,
        "max-num-seqs": not given.max_num_seqs and candidate.batch,
        "long-prefill-token-threshold": not given.long_prefill_token_threshold and candidate.chunk,
        "quantization": placement.mxfp6 > config.formats.mxfp6 and "mxfp6",
        "kv-cache-dtype": placement.mxint8_kv > config.formats.mxint8_kv and "mxint8",
    }
    if placement.stages != config.compiler.stages or config.shapes.prefill_only:
        with_stages = with_override(given.additional_config, "stages", placement.stages)
        chosen["additional-config"] = json.dumps(with_stages)
    return [word for flag, value in chosen.items() if value for word in (f"--{flag}", str(value))]
