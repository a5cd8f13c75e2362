"""Cut a step's work into runs of the compiled shapes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from vllm_qaic.backends.feeds import idle_extras
from vllm_qaic.backends.protocol import ProgramSpec, Run, Shape, Transfer, Work
from vllm_qaic.batching.buckets import estimate_work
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
    # The program's own sampler chooses the next token, so the logits may stay on the device.
    sampled: bool = False
    # This row's entries in the program's other inputs.
    extras: Mapping[str, Any] = MappingProxyType({})
    # The same for the inputs that have an entry for each token. Any that is left out is zeros.
    per_token: Mapping[str, np.ndarray] = MappingProxyType({})
    # How many of its last tokens are drafts.
    drafts: int = 0
    # What to copy out once the slot holds just so many tokens.
    saves: Mapping[int, Sequence[Transfer]] = MappingProxyType({})

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def decodes(self, is_next: bool) -> bool:
        """Whether it can join the decode batch, which runs before every other row."""
        # The next in order can, unless it must first copy out what that batch may write.
        is_ready = self.arrival is None or (is_next and all(t.upload for t in self.arrival))
        return len(self.tokens) == 1 + self.drafts and is_ready


def plan_runs(rows: Sequence[Row], spec: ProgramSpec) -> tuple[list[Work], list[int]]:
    """The work, and for each row of the logits that it will give, its index in `rows`."""
    work: list[Work] = []
    owners: list[int] = []

    def add(indices: Sequence[int], pieces: Sequence[Row]) -> None:
        run = _pad(pieces, spec)
        work.append(run)
        work.extend(save for piece in pieces for save in piece.saves.get(piece.stop, ()))
        for index, piece in zip(indices, pieces, strict=True) if run.wants_logits else ():
            owners.extend([index] * (len(piece.tokens) if run.keep > 1 else 1))

    decoding: list[int] = []
    prefilling: list[int] = []
    for index, row in enumerate(rows):
        joins = row.decodes(is_next=not prefilling)
        (decoding if joins else prefilling).append(index)
        work += (row.arrival or ()) if joins else ()
    longest = max((len(rows[index].tokens) for index in decoding), default=1)
    widest = max(shape.batch_size for shape in spec.shapes if shape.keep >= longest)
    for first in range(0, len(decoding), widest):
        batch = decoding[first : first + widest]
        add(batch, [rows[index] for index in batch])
    for index in prefilling:
        work += rows[index].arrival or ()
        for chunk in _chunks(rows[index], spec):
            add([index], [chunk])
    return work, owners


def _chunks(row: Row, spec: ProgramSpec) -> Iterator[Row]:
    """Where no shape takes a chunk, as at the very end of the context, tokens go one by one."""
    shapes = [shape for shape in spec.shapes if (shape.keep > 1) == row.every_token]
    done = 0
    while done < len(row.tokens):
        room = (min(shape.seq_len, spec.reach(shape) - row.start - done) for shape in shapes)
        pauses = (at - row.start for at in row.saves if at > row.start + done)
        stop = min((done + max((1, *room)), *pauses))
        if names.LOOKAHEAD in row.per_token:
            # The tokens of a tile see one another, so they share a run.
            stop = 1 + int(np.flatnonzero(row.per_token[names.LOOKAHEAD][:stop] == 0)[-1])
        yield row._replace(
            per_token={name: array[done:stop] for name, array in row.per_token.items()},
            start=row.start + done,
            tokens=row.tokens[done:stop],
            wants_logits=row.every_token or (row.wants_logits and stop >= len(row.tokens)),
        )
        done = stop


@functools.lru_cache(maxsize=16)
def _by_cost(spec: ProgramSpec) -> list[Shape]:
    # Not every batch size has every context, and idle rows can cost less than a long context.
    return sorted(spec.shapes, key=lambda shape: (estimate_work(shape, spec.ctx_len), shape.cost))


def _cheapest_shape(rows: Sequence[Row], spec: ProgramSpec) -> Shape:
    length = max(len(row.tokens) for row in rows)
    reach = max(row.stop for row in rows)
    several = length > 1 and any(row.every_token for row in rows)
    to_host = any(row.wants_logits and not row.sampled for row in rows)
    return next(
        shape
        for shape in _by_cost(spec)
        if shape.batch_size >= len(rows)
        and shape.seq_len >= length
        and spec.reach(shape) >= reach
        and (shape.keep > 1) == several
        and not (shape.sampled and to_host)
    )


def _pad(rows: Sequence[Row], spec: ProgramSpec) -> Run:
    shape = _cheapest_shape(rows, spec)
    length, idle = shape.seq_len, shape.batch_size - len(rows)
    ids: list[int] = []
    positions: list[int] = []
    for row in rows:
        gap = length - len(row.tokens)
        ids += row.tokens + [0] * gap
        positions += [*range(row.start, row.start + length - gap)] + [names.PADDING] * gap
    # An idle row gets a real slot that no live row has, as in the vendor's tests on the card.
    slots = [row.slot for row in rows]
    slots += sorted(set(range(shape.batch_size)).difference(slots))[:idle]

    extras = idle_extras(spec, shape)
    for index, row in enumerate(rows) if extras else ():
        for name in row.extras.keys() & extras.keys():
            extras[name][index] = row.extras[name]
        for name, array in row.per_token.items():
            extras[name][index, : len(array)] = array
    return Run(
        np.array(ids + [0] * idle * length, np.int64).reshape(shape.grid),
        np.array(positions + [names.PADDING] * idle * length, np.int64).reshape(shape.grid),
        np.array(slots, np.int64)[:, None],
        any(row.wants_logits or row.every_token for row in rows),
        shape.keep,
        shape.context,
        shape.sampled,
        extras,
    )
