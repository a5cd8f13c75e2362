"""Count a step's work, and how much of it goes on padding."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_qaic.backends.protocol import Batch, ProgramSpec, Run
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.graph import names


class Workload(NamedTuple):
    """The arithmetic and the memory traffic of one step, as a card would do it."""

    # Multiply-adds: those that the real tokens need, and those that the shapes make a card do.
    useful: int
    total: int
    # Each run reads the weights.
    runs: int
    # Positions of the KV cache.
    read: int = 0
    written: int = 0


def workload(runs: Sequence[Run], spec: ProgramSpec, work: ModelWork) -> Workload:
    """Count the work in a decoder's runs."""
    useful = 0
    total = 0
    read = 0
    written = 0
    for run in runs:
        context_len = spec.context_len(run.shape)
        for index, row in enumerate(run.position_ids.tolist(), 1):
            tokens = len(row) - row.count(names.PADDING)
            # A chunk's rows share the last one's logits, and its read of the cache.
            is_own = index >= run.chunk_rows
            num_logits = min(tokens, run.num_logits) if run.wants_logits and is_own else 0
            useful += _needed(work, row[0], tokens) + num_logits * work.head
            total += len(row) * _computed(work, context_len) + is_own * run.num_logits * work.head
            read += is_own * context_len
            written += tokens
    return Workload(useful, total, len(runs), read, written)


def pooling_workload(batches: Sequence[Batch], work: ModelWork) -> Workload:
    """Count the work in a pooling program's batches."""
    useful = 0
    total = 0
    for mask in (batch[names.ATTENTION_MASK] for batch in batches):
        useful += sum(_needed(work, 0, tokens) for tokens in mask.sum(axis=1).tolist())
        total += mask.size * _computed(work, mask.shape[1])
    return Workload(useful, total, len(batches))


def _needed(work: ModelWork, start: int, tokens: int) -> int:
    """The multiply-adds that consecutive tokens need, from the position `start` on."""
    seen = 0
    for window, layers in work.windows:
        causal = _seen(start + tokens, window) - _seen(start, window)
        seen += layers * (causal if work.is_causal else tokens**2)
    return tokens * work.needed + seen * work.per_position


def _seen(tokens: int, window: int) -> int:
    """How many positions the first `tokens` of a sequence attend to, all together."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) // 2 + (tokens - growing) * window


def _computed(work: ModelWork, context_len: int) -> int:
    """The multiply-adds that a card does for one token, real or padded.

    A sliding window is only a mask, and saves it nothing.
    """
    layers = sum(count for _, count in work.windows)
    return work.computed + context_len * work.per_position * layers
