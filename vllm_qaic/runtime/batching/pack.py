"""Cut a step's work into runs of the compiled shapes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from vllm_qaic.backends.feeds import idle_extras
from vllm_qaic.backends.protocol import Run, Work
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.mixed_batches import MixedBatches
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.runtime.batching.row import Row


def pack_rows(
    rows: Sequence[Row], spec: ProgramSpec, cheapest_first: Mapping[Shape, float] | None = None
) -> tuple[list[Work], list[int]]:
    """Turn rows into padded runs and transfers: decode batches first, then prefill chunks.

    Each run takes the first shape in `cheapest_first` that holds it, or else the smallest.
    With none given, a chunk joins the decode rows wherever a shape allows it.

    Returns that work in order, and for each row of logits that it will give, the index in `rows` of
    the row that it belongs to.
    """
    work: list[Work] = []
    owners: list[int] = []
    seconds = cheapest_first or dict.fromkeys(sorted(spec.shapes, key=lambda s: s.cost), 0.0)
    shapes = [shape for shape in seconds if shape.chunk_rows == 1]

    def add(indices: Sequence[int], pieces: Sequence[Row], mixed: Shape | None = None) -> None:
        run = padded_run(pieces, spec, mixed or _first_fitting(pieces, spec, shapes))
        work.append(run)
        work.extend(save for piece in pieces for save in piece.downloads())
        if run.wants_logits:
            for index, piece in zip(indices, pieces, strict=True):
                owners.extend([index] * (len(piece.tokens) if run.shape.num_logits > 1 else 1))

    decoding: list[int] = []
    prefilling: list[int] = []
    # A later row may upload what is saved after the decode batch.
    saving = False
    for index, row in enumerate(rows):
        if row.decodes(is_next=not (prefilling or saving)):
            decoding.append(index)
            saving |= bool(row.ring_saves)
            work += row.transfers
        else:
            prefilling.append(index)
    if spec.find(MixedBatches) and decoding and prefilling:
        together = [rows[index] for index in (prefilling[0], *decoding)]
        if mixed := _mixed_shape(together, spec, seconds):
            work += together[0].transfers
            add([prefilling.pop(0), *decoding], together, mixed)
            decoding = []
    longest = max((len(rows[index].tokens) for index in decoding), default=1)
    several = longest > 1 and any(rows[index].every_token for index in decoding)
    widest = max(
        s.batch_size for s in shapes if (s.num_logits if several else s.seq_len) >= longest
    )
    for first in range(0, len(decoding), widest):
        batch = decoding[first : first + widest]
        add(batch, [rows[index] for index in batch])
    for index in prefilling:
        work += rows[index].transfers
        for chunk in _chunks(rows[index], spec):
            add([index], [chunk])
    return work, owners


def prefills_apart(spec: ProgramSpec) -> bool:
    """Whether a prompt's chunks never wait for a step's decode rows, as in a mixed batch."""
    return not spec.find(MixedBatches)


def _chunks(row: Row, spec: ProgramSpec) -> Iterator[Row]:
    """Cut a row into prefill chunks, which also end wherever its state must be saved.

    Where no shape takes a chunk, as at the very end of the context, tokens go one by one.
    """
    shapes = [s for s in spec.shapes if (s.num_logits > 1) == row.every_token and s.chunk_rows == 1]
    done = 0
    while done < len(row.tokens):
        room = (min(shape.seq_len, spec.context_len(shape) - row.start - done) for shape in shapes)
        pauses = (at - row.start for at in row.saves if at > row.start + done)
        stop = min((done + max((1, *room)), *pauses))
        if row.joins_next is not None:
            stop = 1 + int(np.flatnonzero(row.joins_next[:stop] == 0)[-1])
        yield row.chunk(done, stop)
        done = stop


def _mixed_shape(
    rows: Sequence[Row], spec: ProgramSpec, seconds: Mapping[Shape, float]
) -> Shape | None:
    """The shape in which a prefill row and the decode rows after it are faster than apart."""
    first, *others = rows
    # Only the saves of its slot's old content can go ahead of the decode rows.
    waits = any(first.start or transfer.upload for transfer in first.transfers)
    if waits or any(row.every_token for row in rows):
        return None
    if len(next(_chunks(first, spec)).tokens) < len(first.tokens):
        return None
    plain = [shape for shape in seconds if shape.chunk_rows == 1]
    apart = sum(seconds[_first_fitting(part, spec, plain)] for part in ([first], others))
    context_len = max(row.stop for row in rows)
    fitting = (s for s in seconds if s.chunk_rows > 1 and spec.context_len(s) >= context_len)
    return next((shape for shape in fitting if seconds[shape] <= apart), None)


def _token_rows(row: Row, count: int) -> list[Row]:
    """A row for each of the row's tokens, after as many idle rows as make up `count`."""
    idle = [Row(row.slot, 0, [], False)] * (count - len(row.tokens))
    return idle + [row.chunk(at, at + 1) for at in range(len(row.tokens))]


def _first_fitting(rows: Sequence[Row], spec: ProgramSpec, shapes: Sequence[Shape]) -> Shape:
    length = max(len(row.tokens) for row in rows)
    context_len = max(row.stop for row in rows)
    several = length > 1 and any(row.every_token for row in rows)
    to_host = any(row.gives_logits and not row.sampled for row in rows)
    return next(
        shape
        for shape in shapes
        if shape.batch_size >= len(rows)
        and shape.seq_len >= length
        and spec.context_len(shape) >= context_len
        and (shape.num_logits > 1) == several
        and not (shape.sampled and to_host)
    )


def padded_run(rows: Sequence[Row], spec: ProgramSpec, shape: Shape) -> Run:
    """One run of these rows, padded to a shape. In a mixed batch, the first is the chunk."""
    if shape.chunk_rows > 1:
        rows = [*_token_rows(rows[0], shape.chunk_rows), *rows[1:]]
    length = shape.seq_len
    idle = shape.batch_size - len(rows)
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
    if extras:
        for index, row in enumerate(rows):
            for name in row.extras.keys() & extras.keys():
                extras[name][index] = row.extras[name]
            for name, array in row.per_token.items():
                extras[name][index, : len(array)] = array
    return Run(
        np.array(ids + [0] * idle * length, np.int64).reshape(shape.grid),
        np.array(positions + [names.PADDING] * idle * length, np.int64).reshape(shape.grid),
        np.array(slots, np.int64)[:, None],
        shape,
        any(row.gives_logits for row in rows),
        extras,
    )
