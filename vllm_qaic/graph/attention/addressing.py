"""Where a layer's cache keeps each position. `Slots` is the plain way; passes bring others."""

from typing import NamedTuple, Protocol

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.signature import StateKind


class Indices(NamedTuple):
    """Where a run writes and reads. The card drops a write, and skips a read, at INVALID."""

    # [batch, 1]: the index into the cache's first axis.
    slots: ir.Value
    # [batch, tokens] and [batch, 1, read_count]: indices into its third axis.
    write_at: ir.Value
    read_at: ir.Value
    read_count: ir.Value
    # [batch, 1, read_count, 1]: true for a read that is skipped.
    unread: ir.Value
    # The positions of the queries, and of the keys that are read. They broadcast to the scores.
    query_positions: ir.Value
    key_positions: ir.Value


class Addressing(Protocol):
    """A layout of the KV cache. The layers that have equal ones share their indices."""

    # Whether a cache of it holds every position of the context.
    holds_context: bool

    def __hash__(self) -> int:
        return id(self)

    def cache(self, kind: StateKind, layer: int) -> tuple[str, int | str, int | str]:
        """The name of a layer's keys or values, and the sizes of their first and third axes."""

    def context(self, editor: Editor, cache: ir.Value) -> ir.Value:
        """How many positions attention covers, in a program with no compute context lengths."""
        return editor.length(cache, axis=2)

    @property
    def fixed_reads(self) -> int:
        """How many keys a run reads, if that does not depend on its context. Otherwise 0."""
        return 0

    def indices(self, editor: Editor, context: ir.Value) -> Indices:
        """Add the nodes that work out a run's indices from its positions."""


class Slots(Addressing):
    """Each sequence has a slot as long as the context, with position p at the index p."""

    holds_context = True

    def cache(self, kind: StateKind, layer: int) -> tuple[str, int | str, int | str]:
        """The vendor's own names and sizes."""
        return kind.name(layer), names.FULL_BATCH_SIZE, names.CTX_LEN

    def indices(self, editor: Editor, context: ir.Value) -> Indices:
        """A row reads up to its newest position."""
        op = editor.op
        constant = editor.constant
        zero = constant(0)
        invalid = constant(names.INVALID)
        positions = editor.input(names.POSITION_IDS)
        padded = op("Less", positions, zero)
        keys = op("Range", zero, context, constant(1))
        newest = op("Unsqueeze", editor.reduce("ReduceMax", positions, [1]), constant([2]))
        beyond = op("Greater", keys, newest)
        return Indices(
            editor.input(names.BATCH_INDEX),
            write_at=op("Where", padded, invalid, positions),
            read_at=op("Where", beyond, invalid, keys),
            read_count=context,
            unread=op("Unsqueeze", beyond, constant([3])),
            # A padded token sees key 0, so that its softmax is not NaN.
            query_positions=op("Unsqueeze", op("Where", padded, zero, positions), constant([1, 3])),
            key_positions=keys,
        )


SLOTS = Slots()
