"""How much of a card's work goes on padding."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_qaic.backends.protocol import ProgramSpec, Run
from vllm_qaic.export.architectures import ModelSize
from vllm_qaic.graph import names


class Workload(NamedTuple):
    """Multiply-adds: those that the real tokens need, and those that the shapes make a card do."""

    useful: int
    total: int


def workload(runs: Sequence[Run], spec: ProgramSpec, size: ModelSize) -> Workload:
    head = size.vocab_size * size.hidden_size
    per_token = size.matmul_weights - head
    per_position = 2 * size.layers * size.heads * size.head_size
    useful = total = 0
    for run in runs:
        padded = per_token + spec.reach(run.shape) * per_position
        for row in run.position_ids.tolist():
            tokens = len(row) - row.count(names.PADDING)
            kept = min(tokens, run.keep) if run.wants_logits else 0
            # Padding is at -1, so it sees no positions.
            seen = sum(row) + len(row)
            useful += tokens * per_token + seen * per_position + kept * head
            total += len(row) * padded + run.keep * head
    return Workload(useful, total)
