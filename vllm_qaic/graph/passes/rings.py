"""Keep the KV cache of each sliding-window layer as a ring.

Position p lies at the index p mod the ring's length. A run writes before it reads, so a ring has
room for a window and for a chunk. That room also keeps a rejected draft from overwriting a
position that is still in the window.
"""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.attention.addressing import Indices
from vllm_qaic.graph.attention.markers import attention_layers
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.signature import StateKind, ring_name

# The simulator stores keys in strips of so many positions.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Rings(Pass):
    """A layer with a sliding window keeps only its latest positions."""

    window: int
    # How many positions each ring holds.
    length: int
    # How many layers the memory plan takes to have a ring.
    layers: int

    shown = None
    holds_context = False

    @classmethod
    def of(cls, window: int, chunk: int, layers: int) -> "Rings":
        """The shortest rings for rows of up to `chunk` tokens."""
        return cls(window, -(-(window + chunk - 1) // _ALIGNMENT) * _ALIGNMENT, layers)

    @property
    def fixed_reads(self) -> int:
        """A run reads the whole ring."""
        return self.length

    @property
    def longest_row(self) -> int:
        """The most tokens that a row can write, and overwrite none that its first one sees."""
        return self.length - self.window + 1

    def apply(self, model: ir.Model) -> None:
        """Make this the addressing of the layers with the window, unless they are too few."""
        layers = attention_layers(Editor(model, "ring"))
        sliding = [layer for layer in layers if layer.kind.window == self.window]
        if len(sliding) < self.layers:
            raise UnsupportedError(
                f"The config gives {self.layers} layer(s) a sliding_window of {self.window}, and "
                f"the model's code gives it to {len(sliding)}. Correct layer_types or "
                "sliding_window with hf_overrides."
            )
        for layer in sliding:
            layer.addressing = self

    def cache(self, kind: StateKind, layer: int) -> tuple[str, int | str, int | str]:
        """A ring for each slot."""
        return ring_name(kind, layer, self.window), names.FULL_BATCH_SIZE, self.length

    def context(self, editor: Editor, cache: ir.Value) -> ir.Value:
        """The ring's own length. This is asked only if every layer has a ring."""
        return editor.length(cache, axis=2)

    def indices(self, editor: Editor, context: ir.Value) -> Indices:
        """Work out which position each index holds, from a row's newest one."""
        op = editor.op
        constant = editor.constant
        zero = constant(0)
        invalid = constant(names.INVALID)
        length = constant(self.length)
        positions = editor.input(names.POSITION_IDS)
        padded = op("Less", positions, zero)
        # No operand of Mod is negative, since runtimes differ on the sign of the result.
        write_at = op("Where", padded, invalid, op("Mod", op("Add", positions, length), length))

        # In a context shorter than the ring, no row has wrapped around.
        read_count = op("Min", context, length)
        indices = op("Range", zero, read_count, constant(1))
        row_newest = editor.reduce("ReduceMax", positions, [1])
        newest = op("Unsqueeze", row_newest, constant([2]))
        age = op("Mod", op("Sub", op("Add", newest, length), indices), length)
        unwritten = op("Greater", indices, newest)
        held = op("Where", unwritten, indices, op("Sub", newest, age))

        # What lies before the first token's window may be a rejected draft's, or another request's.
        first = op("Unsqueeze", _first_in_slot(editor, positions), constant([2]))
        too_old = op("GreaterOrEqual", op("Sub", first, constant(self.window)), held)
        skipped = op("Or", unwritten, too_old)
        # A padded token sees what the newest one does, or key 0, so that its softmax is not NaN.
        queries = op("Where", padded, op("Max", row_newest, zero), positions)
        return Indices(
            editor.input(names.BATCH_INDEX),
            write_at,
            read_at=op("Where", skipped, invalid, indices),
            read_count=read_count,
            unread=op("Unsqueeze", skipped, constant([3])),
            query_positions=op("Unsqueeze", queries, constant([1, 3])),
            key_positions=op("Unsqueeze", held, constant([1])),
        )


def _first_in_slot(editor: Editor, positions: ir.Value) -> ir.Value:
    """For each row, the first position that any row of the run writes in its slot: [batch, 1]."""
    op = editor.op
    invalid = editor.constant(names.INVALID)
    slots = editor.input(names.BATCH_INDEX)
    firsts = op("Gather", positions, editor.constant([0]), axis=1)
    live = op("Where", op("Less", firsts, editor.constant(0)), invalid, firsts)
    same_slot = op("Equal", slots, op("Transpose", slots, perm=[1, 0]))
    candidates = op("Where", same_slot, op("Transpose", live, perm=[1, 0]), invalid)
    return editor.reduce("ReduceMin", candidates, [1])
