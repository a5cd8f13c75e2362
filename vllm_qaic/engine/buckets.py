"""The shapes that a program is compiled for. A card pays for each padded row and position."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_qaic.backends.protocol import Shape
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError

MAX_SHAPES = 64
# The vendor's tools compile no shorter context, and part two lengths by this step.
_SHORTEST_CONTEXT, _CONTEXT_STEP = 1024, 32


class _Mode(NamedTuple):
    """How many decode batch sizes and context lengths, at most."""

    batches: int
    contexts: int


_MODES = {"interactivity": _Mode(5, 4), "balanced": _Mode(3, 3), "throughput": _Mode(1, 3)}


def choose_shapes(
    config: QaicConfig, performance_mode: str, ctx_len: int, slots: int, chunk: int, drafts: int = 0
) -> tuple[Shape, ...]:
    mode = _MODES[performance_mode]
    batches = _ladder(1, slots, mode.batches)
    if config.prefill_only:
        if config.decode_batch_sizes or drafts:
            raise ConfigError("A prefill_only program takes no decode_batch_sizes or speculation.")
        # It still needs single tokens, at the end of the context.
        batches = [1]
    elif config.decode_batch_sizes:
        batches = up_to(config.decode_batch_sizes, "decode_batch_sizes", slots, "max_num_seqs")
    prefill, decode = _contexts(config, mode, ctx_len, chunk)

    sampled = config.include_sampler
    shapes = [Shape(1, chunk, 1, context, sampled) for context in prefill]
    shapes += [Shape(rows, 1, 1, context, sampled) for rows in batches for context in decode]
    shapes += [Shape(rows, drafts + 1, drafts + 1) for rows in batches if drafts]
    # With a sampler on the device, only the largest shapes can also give their logits.
    shapes += [Shape(1, chunk, 1, prefill[-1]), Shape(batches[-1], 1, 1, decode[-1])]
    # For prompt logprobs, so that other requests do not pay for them.
    # The compiler may count this shape as prefill or as decode, so its length is neither's.
    own = _lowered(prefill[-1], [*prefill, *decode]) if prefill[-1] and chunk > 1 else prefill[-1]
    shapes.append(Shape(1, chunk, chunk, own))
    unique = tuple(dict.fromkeys(shapes))
    if len(unique) > MAX_SHAPES:
        raise ConfigError(
            f"These settings need {len(unique)} compiled shapes, and the limit is {MAX_SHAPES}. "
            "List fewer decode_batch_sizes or comp_ctx_lengths_decode."
        )
    return unique


def _contexts(
    config: QaicConfig, mode: _Mode, ctx_len: int, chunk: int
) -> tuple[list[int], list[int]]:
    """For prefill and for decode, shortest first. [0] means no compute context lengths."""
    listed = config.prefill_contexts or config.decode_contexts
    if listed and config.ccl_enabled is False:
        raise ConfigError("ccl_enabled is off, but comp_ctx_lengths are listed. Remove one.")
    if listed:
        prefill, decode = (
            up_to(lengths, f"comp_ctx_lengths_{phase}", ctx_len, "max_model_len")
            for phase, lengths in (
                ("prefill", config.prefill_contexts),
                ("decode", config.decode_contexts),
            )
        )
    elif config.ccl_enabled is False or ctx_len <= _SHORTEST_CONTEXT:
        return [0], [0]
    else:
        steps = _ladder(
            _SHORTEST_CONTEXT // _CONTEXT_STEP, -(-ctx_len // _CONTEXT_STEP), mode.contexts
        )
        prefill = decode = [min(step * _CONTEXT_STEP, ctx_len) for step in steps]
    if chunk == 1:
        return decode, decode

    return sorted({_lowered(length, decode) for length in prefill}), decode


def _lowered(length: int, taken: Sequence[int]) -> int:
    """The compiler cannot give one length to both phases."""
    while length in taken:
        length -= _CONTEXT_STEP if length > 2 * _CONTEXT_STEP else 1
    if not length:
        raise ConfigError(
            "comp_ctx_lengths_decode leaves prefill no length of its own. List fewer."
        )
    return length


def _ladder(lowest: int, highest: int, rungs: int) -> list[int]:
    """Down from `highest` by equal factors."""
    factor = (lowest / highest) ** (1 / max(1, rungs - 1))
    return sorted({round(highest * factor**rung) for rung in range(rungs)})


def up_to(sizes: Sequence[int], key: str, largest: int, argument: str) -> list[int]:
    if max(sizes, default=0) > largest:
        raise ConfigError(f"{key} has {max(sizes)}, which is above {argument}={largest}.")
    return sorted({*sizes, largest})
