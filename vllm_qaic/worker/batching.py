"""Cut a step's work into runs of the compiled shapes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.protocol import ProgramSpec, Run, Shape, Transfer, Work
from vllm_qaic.graph import names


class Row(NamedTuple):
    """Consecutive tokens of one sequence."""

    slot: int
    start: int
    tokens: list[int]
    wants_logits: bool
    # Logits after each token, and not only after the last.
    every_token: bool = False
    # For a sequence that has just taken its slot: what must be copied first. Such a row may read
    # what earlier rows write, or overwrite what they read, so it keeps its place in the order.
    arrival: Sequence[Transfer] | None = None


def plan_runs(rows: Sequence[Row], spec: ProgramSpec) -> tuple[list[Work], list[int]]:
    """The work, and for each row of the logits that it will give, its index in `rows`."""
    work: list[Work] = []
    owners: list[int] = []

    def add(indices: Sequence[int], pieces: Sequence[Row]) -> None:
        run = _pad(pieces, spec)
        work.append(run)
        for index, piece in zip(indices, pieces, strict=True) if run.wants_logits else ():
            owners.extend([index] * (len(piece.tokens) if run.keep > 1 else 1))

    decoding = [i for i, row in enumerate(rows) if len(row.tokens) == 1 and row.arrival is None]
    widest = max(shape.batch_size for shape in spec.shapes)
    for first in range(0, len(decoding), widest):
        batch = decoding[first : first + widest]
        add(batch, [rows[index] for index in batch])
    for index, row in enumerate(rows):
        if len(row.tokens) > 1 or row.arrival is not None:
            work += row.arrival or ()
            for chunk in _chunks(row, spec):
                add([index], [chunk])
    return work, owners


def _chunks(row: Row, spec: ProgramSpec) -> Iterator[Row]:
    # A program from elsewhere may keep one token's logits only, and so takes a run for each.
    length = max(shape.keep for shape in spec.shapes) if row.every_token else spec.chunk
    for offset in range(0, len(row.tokens), length):
        last = offset + length >= len(row.tokens)
        yield row._replace(
            start=row.start + offset,
            tokens=row.tokens[offset : offset + length],
            wants_logits=row.every_token or (row.wants_logits and last),
        )


def _cheapest_shape(rows: Sequence[Row], spec: ProgramSpec) -> Shape:
    length = max(len(row.tokens) for row in rows)
    several = length > 1 and any(row.every_token for row in rows)
    fitting = (
        shape
        for shape in spec.shapes
        if shape.batch_size >= len(rows) and shape.seq_len >= length and (shape.keep > 1) == several
    )
    return min(fitting, key=lambda shape: shape.cost)


def _pad(rows: Sequence[Row], spec: ProgramSpec) -> Run:
    shape = _cheapest_shape(rows, spec)
    input_ids = np.zeros(shape.grid, np.int64)
    position_ids = np.full(shape.grid, names.PADDING, np.int64)
    for index, row in enumerate(rows):
        input_ids[index, : len(row.tokens)] = row.tokens
        position_ids[index, : len(row.tokens)] = range(row.start, row.start + len(row.tokens))
    # An idle row gets a real slot that no live row has, as in the vendor's tests on the card.
    used = [row.slot for row in rows]
    used += sorted(set(range(spec.slots)).difference(used))[: shape.batch_size - len(rows)]
    batch_index = np.array(used, np.int64)[:, None]
    wanted = any(row.wants_logits or row.every_token for row in rows)
    return Run(input_ids, position_ids, batch_index, wanted, shape.keep)
