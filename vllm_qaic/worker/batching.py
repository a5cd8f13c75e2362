"""Cut a step's work into runs of the compiled shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.protocol import ProgramSpec, Run, Shape
from vllm_qaic.graph import names


class Row(NamedTuple):
    """Consecutive tokens of one sequence."""

    slot: int
    start: int
    tokens: list[int]
    wants_logits: bool


def plan_runs(rows: Sequence[Row], spec: ProgramSpec) -> tuple[list[Run], list[int]]:
    """The runs, and for each row of the logits that they will give, its index in `rows`."""
    prefill = max(spec.shapes, key=lambda shape: shape.seq_len)
    decode = max(spec.shapes, key=lambda shape: (shape.batch_size, -shape.seq_len))
    runs, owners = [], []

    decoding = [index for index, row in enumerate(rows) if len(row.tokens) == 1]
    for first in range(0, len(decoding), decode.batch_size):
        batch = decoding[first : first + decode.batch_size]
        runs.append(_pad([rows[index] for index in batch], decode, spec.slots))
        owners += batch if runs[-1].wants_logits else []
    for index, row in enumerate(rows):
        if len(row.tokens) > 1:
            runs += [_pad([chunk], prefill, spec.slots) for chunk in _chunks(row, prefill.seq_len)]
            owners += [index] if row.wants_logits else []
    return runs, owners


def _chunks(row: Row, length: int) -> list[Row]:
    return [
        Row(
            row.slot,
            row.start + offset,
            row.tokens[offset : offset + length],
            row.wants_logits and offset + length >= len(row.tokens),
        )
        for offset in range(0, len(row.tokens), length)
    ]


def _pad(rows: Sequence[Row], shape: Shape, slots: int) -> Run:
    input_ids = np.zeros(shape, np.int64)
    position_ids = np.full(shape, names.PADDING, np.int64)
    for index, row in enumerate(rows):
        input_ids[index, : len(row.tokens)] = row.tokens
        position_ids[index, : len(row.tokens)] = range(row.start, row.start + len(row.tokens))
    # An idle row gets a real slot that no live row has, as in the vendor's tests on the card.
    used = [row.slot for row in rows]
    used += sorted(set(range(slots)).difference(used))[: shape.batch_size - len(rows)]
    batch_index = np.array(used, np.int64)[:, None]
    return Run(input_ids, position_ids, batch_index, any(row.wants_logits for row in rows))
