"""Choose the shapes that a program is compiled for. A card pays for all their padding."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats, ShapeSettings
from vllm_qaic.config.tables import BATCH_SIZES
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.lengths import ContextLengths, SeveralLogits
from vllm_qaic.graph.passes.mixed_batches import MixedBatches
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec

DEFAULT_CHUNK = 128
# The card attends over the whole compiled context, so a model's own 128k is a poor default.
DEFAULT_CONTEXT = 4096
# Only sizes that a user lists take a program past the first limit.
MAX_DEFAULT_SHAPES = 10
MAX_SHAPES = 64
# The vendor's tools compile no shorter context, and keep two lengths this far apart.
SHORTEST_CONTEXT = 1024
_CONTEXT_STEP = 32


class _Mode(NamedTuple):
    """What a `performance_mode` allows: the most decode batch sizes, and context lengths."""

    batches: int
    contexts: int
    # Whether a lone request is never padded to more rows.
    keeps_one_row: bool = False


_MODES = {"interactivity": _Mode(5, 4, True), "balanced": _Mode(5, 3), "throughput": _Mode(1, 3)}


def decoder_spec(
    ctx_len: int,
    slots: int,
    shapes: Sequence[Shape],
    formats: Formats,
    kind: type[ProgramSpec] = ProgramSpec,
) -> ProgramSpec:
    """A decoder's spec, with the passes that its shapes need."""
    return kind(ctx_len, slots, tuple(shapes), formats).with_passes(
        SeveralLogits() if any(shape.num_logits > 1 for shape in shapes) else None,
        ContextLengths() if any(shape.context for shape in shapes) else None,
        MixedBatches() if any(shape.chunk_rows > 1 for shape in shapes) else None,
    )


def missing_shapes(config: QaicConfig, spec: ProgramSpec) -> Iterator[str]:
    """The settings that ask for a kind of shape which a compiled program lacks."""
    if config.passes.mixed_batches and not spec.find(MixedBatches):
        yield "mixed_batches"
    if config.shapes.asks_for_contexts and not spec.find(ContextLengths):
        yield "compute context lengths"


def choose_shapes(
    config: QaicConfig,
    cost: ShapeCost,
    performance_mode: str,
    ctx_len: int,
    slots: int,
    chunk: int,
    drafts: int = 0,
    short_chunk: int = 0,
    pool: int = 0,
    replays: bool = False,
    joins_tokens: bool = False,
) -> tuple[Shape, ...]:
    """Choose a decoder's shapes: buckets of batch size and context, for prefill and decode.

    `chunk` is the prefill length, and `drafts` the number of speculative tokens to verify. A
    `short_chunk` adds a prefill shape of that length. `pool` is the tokens that paged KV can hold.
    With `replays`, a row may also begin with the last step's drafts. With `joins_tokens`, a run
    may need the whole chunk. Buckets that the user did not list are pruned by their `cost`, to keep
    within MAX_DEFAULT_SHAPES.
    """
    mode = _MODES[performance_mode]
    keys = config.shapes
    if _skips(config, BATCH_SIZES):
        mode = mode._replace(batches=1, keeps_one_row=False)
        short_chunk = 0
    if _skips(config, ContextLengths.__name__) and not keys.asks_for_contexts:
        keys = replace(keys, ccl_enabled=False)
    batches = _batches(keys, mode, slots)
    # A full batch cannot have more than this context on average, so it needs a shape there.
    share = -(-pool // slots // _CONTEXT_STEP) * _CONTEXT_STEP
    prefill, decode = _contexts(keys, mode, ctx_len, chunk, share)
    sampled = config.sampler.include_sampler
    if keys.prefill_only:
        # It has no decode shape. So its last context must be the whole one.
        prefill = [*prefill[:-1], decode[-1]]
        batches = []

    prefills = [Shape(1, chunk, 1, context, sampled) for context in prefill]
    steps = [Shape(rows, 1, 1, context, sampled) for rows in batches for context in decode]
    verified = 1 + drafts * (2 if replays else 1)
    steps += [Shape(rows, verified, verified) for rows in batches if drafts]

    mixed = _mixed_shapes(config, slots, chunk, decode)

    # With a sampler on the device, only the largest shapes can also give their logits.
    fixed = [Shape(1, chunk, 1, prefill[-1]), *(Shape(n, 1, 1, decode[-1]) for n in batches[-1:])]
    if not _skips(config, SeveralLogits.__name__):
        # For prompt logprobs. With no contexts, only its length can tell it from a prefill run.
        # Its logits take 64 MB for each 128 tokens, so it is no longer.
        length = min(chunk, DEFAULT_CHUNK)
        length = chunk if joins_tokens else length if prefill[-1] else -(-length // 2)
        # The compiler may count this shape as prefill or as decode, so its context is neither's.
        own = (
            _lowered(prefill[-1], [*prefill, *decode]) if prefill[-1] and chunk > 1 else prefill[-1]
        )
        fixed.append(Shape(1, length, length, own))
    if 0 < short_chunk < chunk:
        fixed.append(Shape(1, short_chunk, 1, prefill[0], sampled))

    # The largest shapes stay, as they take any run. So does every size that the user lists.
    required = {*fixed, *mixed[-1:], *(prefills if keys.prefill_contexts else prefills[-1:])}
    kept_rows = {*batches[-1:], 1} if mode.keeps_one_row else {*batches[-1:]}
    required.update(
        shape
        for shape in steps
        if (keys.decode_batch_sizes or shape.batch_size in kept_rows)
        and (keys.decode_contexts or shape.context in (0, decode[-1]))
    )
    required.update(s for s in steps if share and (s.batch_size, s.context) == (slots, share))

    shapes = list(dict.fromkeys([*prefills, *steps, *mixed, *fixed]))
    if len(required) >= MAX_DEFAULT_SHAPES:
        return _with_distinct_contexts([shape for shape in shapes if shape in required], fixed)
    seconds = {shape: cost.seconds(shape, ctx_len) for shape in shapes}
    kept = _prune(seconds, required, _expected_runs(prefills, steps, mixed))
    return _with_distinct_contexts(kept, fixed)


def context_to_prefill(prompt: int) -> int:
    """The least max_model_len whose prefill shapes hold a prompt. The rest goes token by token."""
    return prompt + _CONTEXT_STEP * (prompt > SHORTEST_CONTEXT - _CONTEXT_STEP)


def _skips(config: QaicConfig, name: str) -> bool:
    """The baseline has only the vendor's two shapes, so it skips all that adds more."""
    return config.passes.is_baseline or name in config.passes.skip_passes


def _with_distinct_contexts(shapes: Sequence[Shape], first: Sequence[Shape]) -> tuple[Shape, ...]:
    """Lower the contexts until no two are equal, so that they tell the compiler the shapes apart.

    Of equal ones, those of `first` and then the one with most sequences keep their lengths.
    """
    taken = {shape.context for shape in shapes}
    lowered: dict[Shape, int] = {}
    for shape in sorted(shapes, key=lambda s: (s not in first, s.chunk_rows, -s.batch_size)):
        context = shape.context
        if context and context in lowered.values():
            # If the lengths run out, the graph gets a tag instead.
            context = _free_below(context, taken) or context
            taken.add(context)
        lowered[shape] = context
    return tuple(shape._replace(context=lowered[shape]) for shape in shapes)


def choose_head_shapes(
    target: Sequence[Shape], drafts: int, sampled: bool, block_width: int = 0
) -> tuple[Shape, ...]:
    """A draft head's shapes, for the target's chunks and batch sizes.

    A step's first run takes the tokens that were accepted. A block of drafts follows them in the
    same run. Any other head has a further run for each draft.
    """
    chunk = max(shape.seq_len for shape in target)
    lengths = {shape.seq_len for shape in target if shape.num_logits == 1 < shape.seq_len}
    # A card's probe needs logits.
    prefills = [
        *(Shape(1, n, 1, 0, sampled) for n in sorted({chunk, *lengths})[::-1]),
        Shape(1, chunk),
    ]
    kinds = [(drafts + 1 + block_width, block_width)] if block_width else [(1, 1), (drafts + 1, 1)]
    batches = sorted({shape.batch_size for shape in target if drafts and shape.num_logits > 1})
    # The smallest and the largest ones stay.
    del batches[1 : 1 + max(0, len(batches) - (MAX_DEFAULT_SHAPES - len(prefills)) // len(kinds))]
    steps = [Shape(rows, *kind, 0, sampled) for rows in batches for kind in kinds]
    return tuple(dict.fromkeys([*prefills[:-1], *steps, prefills[-1]]))


def _mixed_shapes(config: QaicConfig, slots: int, chunk: int, contexts: list[int]) -> list[Shape]:
    """For each context, a shape with a row for each token of a chunk and for each other slot."""
    if not config.passes.mixed_batches:
        return []
    if min(slots, chunk) == 1:
        raise ConfigError("mixed_batches needs max_num_seqs and a prefill chunk above 1.")
    return [Shape(chunk + slots - 1, 1, 1, context, chunk_rows=chunk) for context in contexts]


def listed_keys(keys: ShapeSettings) -> str:
    """The keys in which the user has listed sizes, for a message."""
    lists = {
        "decode_batch_sizes": keys.decode_batch_sizes,
        "comp_ctx_lengths_prefill": keys.prefill_contexts,
        "comp_ctx_lengths_decode": keys.decode_contexts,
    }
    return " or ".join(key for key in lists if lists[key])


def warn_of_count(count: int, setting: str) -> tuple[str, ...]:
    """Give a warning for many shapes, and refuse too many. `setting` names the list to shorten."""
    if count > MAX_SHAPES:
        raise ConfigError(
            f"These settings need {count} compiled shapes, and the limit is {MAX_SHAPES}. "
            f"List fewer sizes in {setting}."
        )
    warning = (
        f"These settings need {count} compiled shapes. The vendor's tools stop at "
        f"{MAX_DEFAULT_SHAPES} and blame a limit of the compiler, and shapes may not share their "
        "weights on a card. If the program does not compile or does not fit, list fewer sizes in "
        f"{setting}."
    )
    return (warning,) if count > MAX_DEFAULT_SHAPES else ()


def _prune(
    seconds: Mapping[Shape, float], required: Collection[Shape], runs: Mapping[Shape, float]
) -> tuple[Shape, ...]:
    """Drop shapes until few enough are left, each time the one whose loss adds the least time."""
    kept = sorted(seconds, key=lambda shape: (seconds[shape], shape.cost))
    while len(kept) > MAX_DEFAULT_SHAPES:
        losses = {shape: 0.0 for shape in kept if shape not in required}
        for run, frequency in runs.items():
            fitting = (shape for shape in kept if _can_run(shape, run))
            cheapest = next(fitting)
            if cheapest in losses:
                losses[cheapest] += frequency * (seconds[next(fitting)] - seconds[cheapest])
        kept.remove(min(losses, key=losses.__getitem__))
    return tuple(shape for shape in seconds if shape in kept)


def _can_run(shape: Shape, run: Shape) -> bool:
    return (
        shape.batch_size >= run.batch_size
        and shape.seq_len >= run.seq_len
        and (shape.context or math.inf) >= (run.context or math.inf)
        and (shape.num_logits > 1) == (run.num_logits > 1)
        and shape.chunk_rows == run.chunk_rows
    )


def _expected_runs(
    prefills: Sequence[Shape], steps: Sequence[Shape], mixed: Sequence[Shape]
) -> dict[Shape, float]:
    """How often each shape is the tightest for a run, with nothing known of the traffic.

    Batch sizes and sequence lengths are log-uniform up to their limits. As many tokens are
    prefilled as decoded, and with speculation every other step has drafts.
    """
    runs: dict[Shape, float] = {}
    batch_shares = _shares({shape.batch_size for shape in steps}) if steps else {}
    for shape in steps:
        contexts = {other.context for other in steps if other.num_logits == shape.num_logits}
        # A batch needs the context of its longest row.
        context_shares = _shares(contexts, draws=shape.batch_size)
        runs[shape] = batch_shares[shape.batch_size] * context_shares[shape.context]
    decoded = sum(shape.batch_size * frequency for shape, frequency in runs.items()) or 1
    context_shares = _shares({shape.context for shape in prefills})
    for shape in prefills:
        runs[shape] = runs.get(shape, 0) + decoded / shape.seq_len * context_shares[shape.context]
    for shape in mixed:
        share = _shares({other.context for other in mixed}, draws=shape.sequences)[shape.context]
        runs[shape] = decoded / shape.chunk_rows * share
    return runs


def _shares(sizes: Collection[int], draws: int = 1) -> dict[int, float]:
    """The chance that each size is the first to hold the largest of some log-uniform draws."""
    *smaller, largest = sorted(sizes)
    held = [(math.log1p(size) / math.log1p(largest)) ** draws for size in smaller]
    bounds = itertools.pairwise([0, *held, 1])
    return {size: high - low for size, (low, high) in zip(sorted(sizes), bounds, strict=True)}


def _batches(keys: ShapeSettings, mode: _Mode, slots: int) -> list[int]:
    if keys.decode_batch_sizes:
        return up_to(keys.decode_batch_sizes, "decode_batch_sizes", slots, "max_num_seqs")
    return _buckets(1, slots, mode.batches)


def _contexts(
    keys: ShapeSettings, mode: _Mode, ctx_len: int, chunk: int, share: int
) -> tuple[list[int], list[int]]:
    """The context lengths for prefill and for decode, shortest first. [0] is the whole context."""
    listed = keys.prefill_contexts or keys.decode_contexts
    if listed and keys.ccl_enabled is False:
        raise ConfigError("ccl_enabled is off, but comp_ctx_lengths are listed. Remove one.")
    if listed:
        limit = (ctx_len, "max_model_len")
        prefill = up_to(keys.prefill_contexts, "comp_ctx_lengths_prefill", *limit)
        decode = up_to(keys.decode_contexts, "comp_ctx_lengths_decode", *limit)
    elif keys.ccl_enabled is False or ctx_len <= SHORTEST_CONTEXT:
        return [0], [0]
    else:
        steps = _buckets(
            SHORTEST_CONTEXT // _CONTEXT_STEP, -(-ctx_len // _CONTEXT_STEP), mode.contexts
        )
        decode = [min(step * _CONTEXT_STEP, ctx_len) for step in steps]
        if SHORTEST_CONTEXT < share < ctx_len:
            decode = sorted(
                {decode[0], share, *(length for length in decode if length > 2 * share), ctx_len}
            )
        prefill = decode
    if chunk == 1:
        return decode, decode

    return sorted({_lowered(length, decode) for length in prefill}), decode


def _lowered(length: int, taken: Sequence[int]) -> int:
    """Lower `length` until it is none of `taken`. Prefill and decode cannot share a length."""
    if not (length := _free_below(length, taken)):
        raise ConfigError(
            "comp_ctx_lengths_decode leaves prefill no length of its own. List fewer."
        )
    return length


def _free_below(length: int, taken: Collection[int]) -> int:
    while length and length in taken:
        length -= _CONTEXT_STEP if length > 2 * _CONTEXT_STEP else 1
    return length


def _buckets(lowest: int, highest: int, count: int) -> list[int]:
    """Up to `count` sizes in a geometric series, from `lowest` to `highest`."""
    factor = (lowest / highest) ** (1 / max(1, count - 1))
    return sorted({round(highest * factor**step) for step in range(count)})


def up_to(sizes: Sequence[int], key: str, largest: int, argument: str) -> list[int]:
    """The user's sizes in order, ending in `largest`. A larger one is a ConfigError.

    `key` and `argument` name the two settings in its message.
    """
    if max(sizes, default=0) > largest:
        raise ConfigError(f"{key} has {max(sizes)}, which is above {argument}={largest}.")
    return sorted({*sizes, largest})
