"""Count a step's work, and how much of it goes on padding."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_qaic.backends.protocol import Batch, Run
from vllm_qaic.cost.formula import multiply_adds, weights_saved
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.models.info import ModelWork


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
    # The weights that gathering has saved reading. Negative if it has read experts many times.
    unread: int = 0


def workload(runs: Sequence[Run], spec: ProgramSpec, work: ModelWork) -> Workload:
    """Count the work in a decoder's runs."""
    useful = 0
    total = 0
    read = 0
    written = 0
    unread = 0
    forms = spec.find(ExpertForms)
    for run in runs:
        shape = run.shape
        context_len = spec.context_len(shape)
        gathers = forms is not None and forms.gathers(run.input_ids.size)
        total += multiply_adds(work, shape, context_len, gathers, spec.find(Rings))
        read += shape.sequences * context_len
        unread += weights_saved(work, run.input_ids.size) if gathers else 0
        # The rows that end a sequence are the last ones, and only they get logits.
        for index, row in enumerate(run.position_ids.tolist(), shape.sequences - shape.batch_size):
            tokens = len(row) - row.count(names.PADDING)
            num_logits = min(tokens, shape.num_logits) if run.wants_logits and index >= 0 else 0
            useful += _needed(work, row[0], tokens) + num_logits * work.head
            written += tokens
    return Workload(useful, total, len(runs), read, written, unread)


def pooling_workload(batches: Sequence[Batch], work: ModelWork) -> Workload:
    """Count the work in a pooling program's batches."""
    useful = 0
    total = 0
    for mask in (batch[names.ATTENTION_MASK] for batch in batches):
        useful += sum(_needed(work, 0, tokens) for tokens in mask.sum(axis=1).tolist())
        total += multiply_adds(work, Shape(*mask.shape), mask.shape[1])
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
