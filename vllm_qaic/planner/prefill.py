"""Choose the prefill chunk, and a producer's stages, where the user has not."""

import functools
import math
import statistics
from collections.abc import Iterator

from vllm_qaic.config.tables import BATCH_SIZES, LONG_CHUNKS
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.graph.shape import Shape
from vllm_qaic.planner.records import Facts, ProgramPlan
from vllm_qaic.planner.shapes import DEFAULT_CHUNK, DEFAULT_CONTEXT, SHORTEST_CONTEXT, listed_keys

# Cards have compiled these. One of 1,024 tokens has hung the compiler, at a long context.
_CHUNKS = (DEFAULT_CHUNK, 256, 512)
_MOST_SCORES = 512 * DEFAULT_CONTEXT
_MOST_STAGES = 4
# By performance_mode: the prompts that are planned for, and how much of a pipeline they keep busy.
_TRAFFIC = {
    "interactivity": ((64, 128, 256, 512), 0.0),
    "balanced": ((128, 256, 512, 1024, 2048), 0.5),
    "throughput": ((512, 1024, 2048, 4096), 1.0),
}
# A choice further from the vendor's must be estimated to be so much faster.
_LEAST_GAIN = 1.05


def choose_prefill(facts: Facts, ctx_len: int) -> Facts:
    """The facts with the chunk and the stages that take the least time over the mode's prompts."""
    if not facts.device.cores or facts.precompiled or facts.config.passes.is_baseline:
        return facts
    best, *others = (
        facts._replace(config=facts.config.updated(stages=stages), chunk=chunk)
        for stages in _stages(facts)
        for chunk in _chunks(facts, ctx_len)
    )
    least = _seconds(best, ctx_len) if others else 0
    for other in others:
        if _LEAST_GAIN * (seconds := _seconds(other, ctx_len)) < least:
            best = other
            least = seconds
    return best


def short_chunk(facts: Facts) -> int:
    """Beside a long chunk that the user has not asked for, short prompts keep the usual one."""
    is_own = not (facts.config.shapes.prefill_seq_len or facts.settings.threshold)
    has_whole_images = facts.model.encoder and facts.model.encoder.joined_tokens
    return DEFAULT_CHUNK if is_own and not has_whole_images else 0


def _chunks(facts: Facts, ctx_len: int) -> list[int]:
    settings = facts.settings
    passes = facts.config.passes
    is_fixed = (
        not short_chunk(facts)
        or not {LONG_CHUNKS, BATCH_SIZES}.isdisjoint(passes.skip_passes)
        # Listed sizes may leave no room for a second chunk among the shapes.
        or listed_keys(facts.config.shapes)
        # A hybrid's KV blocks are as long as its chunk, and a mixed batch has a row for each token.
        or facts.model.recurrent_layers
        or passes.mixed_batches
        or facts.model.takes_speech
    )
    # The step's decode rows come out of vLLM's budget first.
    room = settings.token_budget - settings.slots * (1 + settings.drafts)
    longest = min(ctx_len, room, _MOST_SCORES // ctx_len)
    return [facts.chunk, *(n for n in _CHUNKS if facts.chunk < n <= longest and not is_fixed)]


def _stages(facts: Facts) -> list[int]:
    """Experts have run in lanes only on chips that share each layer."""
    config = facts.config
    options = config.compiler
    is_given = (
        "stages" in config.explicit or options.stages > 1 or options.mdp_load_partition_config
    )
    if is_given or options.mdts_mos or facts.model.size.experts or not config.shapes.prefill_only:
        return [options.stages]
    most = min(_MOST_STAGES, facts.model.size.layers)
    return [count for count in range(1, 1 + most) if config.chips.count % count == 0] or [1]


def _seconds(facts: Facts, ctx_len: int) -> float:
    """The time for a prompt, as a geometric mean. A lone one pays for every stage in turn."""
    prompts, busy = _TRAFFIC[facts.settings.performance_mode]
    run = functools.cache(ShapeCost.of(facts.model, facts.config).seconds)
    lengths = {facts.chunk, min(facts.chunk, short_chunk(facts) or facts.chunk)}

    def chunks(prompt: int) -> float:
        context = min(ctx_len, max(prompt, SHORTEST_CONTEXT))
        whole, rest = divmod(prompt - 1, facts.chunk)
        last = min(length for length in lengths if length > rest)
        return whole * run(Shape(1, facts.chunk), context) + run(Shape(1, last), context)

    # A prompt does not end where a chunk does.
    sizes = [min(ctx_len, math.ceil(prompt * share)) for prompt in prompts for share in (0.7, 1)]
    return statistics.geometric_mean(map(chunks, sizes)) / facts.config.compiler.stages**busy


def notes_on(given: Facts, program: ProgramPlan) -> Iterator[str]:
    """A line on each thing that the planner has chosen in place of the usual."""
    before = given.config.compiler
    after = program.config.compiler
    if program.decoder.chunk > given.chunk:
        yield f"the cost model has chosen prefill_seq_len={program.decoder.chunk}"
    if after.stages != before.stages:
        yield f"the cost model has divided the chips into stages={after.stages}"
    if after.mdts_mos != before.mdts_mos:
        yield "mdts_mos=1 keeps each of this producer's experts whole on one chip"
