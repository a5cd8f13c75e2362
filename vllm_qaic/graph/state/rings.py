"""Keep the KV cache of each sliding-window layer as a ring.

Position p lies at the place p mod the ring's length. A run writes before it reads, so a ring has
room for a window and for a chunk. That room also keeps a rejected draft from overwriting a
position that is still in the window.
"""

import functools
from typing import NamedTuple

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names, signature
from vllm_qaic.graph.editor import Editor, inputs_of, made_by
from vllm_qaic.graph.state.wiring import before_window

# The simulator stores keys in strips of so many places.
_ALIGNMENT = 16
# Indices among the inputs of an attention node.
_CACHES = slice(3, 5)
_WRITE_AT = 6
_READ_COUNT = 8


class RingSpec(NamedTuple):
    """The rings of a program."""

    window: int
    # How many places each ring has.
    length: int
    # How many layers the memory plan takes to have a ring.
    layers: int

    @classmethod
    def of(cls, window: int, chunk: int, layers: int) -> "RingSpec":
        """The shortest rings for rows of up to `chunk` tokens."""
        return cls(window, -(-(window + chunk - 1) // _ALIGNMENT) * _ALIGNMENT, layers)

    @property
    def longest_row(self) -> int:
        """The most tokens that a row can write, and overwrite none that its first one sees."""
        return self.length - self.window + 1


class _Places(NamedTuple):
    """The inputs of an attention node that say where it writes and reads, in their order."""

    write_at: ir.Value
    read_at: ir.Value
    read_count: ir.Value
    unread: ir.Value
    hidden: ir.Value


def use_rings(model: ir.Model, rings: RingSpec) -> None:
    """Turn the caches of the layers that have the window into rings.

    Raises an UnsupportedError if the graph has fewer such layers than were planned.
    """
    editor = Editor(model, "ring")
    layers = editor.nodes(names.ATTENTION)
    sliding = [node for node in layers if node.attributes["window"].as_int() == rings.window]
    if len(sliding) < rings.layers:
        raise UnsupportedError(
            f"The config gives {rings.layers} layer(s) a sliding_window of {rings.window}, and the "
            f"model's code gives it to {len(sliding)}. Correct layer_types or sliding_window "
            "with hf_overrides."
        )
    context = inputs_of(layers[0])[_READ_COUNT]
    if full := [node for node in layers if node not in sliding]:
        _read_context_from(context, inputs_of(full[0])[_CACHES][0])
    places = functools.cache(functools.partial(_places, editor, rings, context))
    for node in sliding:
        # A node that shares another's caches retains none.
        for cache, retained in zip(inputs_of(node)[_CACHES], node.outputs[1:], strict=False):
            _shorten(cache, retained, rings)
        for index, value in enumerate(places(names.CHUNKED in node.overload), _WRITE_AT):
            node.replace_input_with(index, value)
    editor.finish()


def _read_context_from(context: ir.Value, cache: ir.Value) -> None:
    """If the context is the length of the first layer's cache, make it that of `cache`."""
    gather = made_by(context, "Gather")
    shape = made_by(gather.inputs[0], "Shape") if gather else None
    if shape and inputs_of(shape)[0].name != names.CONTEXT:
        shape.replace_input_with(0, cache)


def _shorten(cache: ir.Value, retained: ir.Value, rings: RingSpec) -> None:
    assert cache.shape is not None
    slots, heads, _, width = cache.shape
    cache.name = signature.ring_name(str(cache.name), rings.window)
    cache.shape = ir.Shape([slots, heads, rings.length, width])
    retained.name = signature.retained_output(cache.name)
    retained.shape = cache.shape


def _first_in_slot(editor: Editor, positions: ir.Value) -> ir.Value:
    """For each row, the first position that the run writes in its slot: [batch, 1].

    In a mixed batch, a chunk is several rows, and the last reads for them all.
    """
    op = editor.op
    invalid = editor.constant(names.INVALID)
    slots = editor.input(names.BATCH_INDEX)
    firsts = op("Gather", positions, editor.constant([0]), axis=1)
    live = op("Where", op("Less", firsts, editor.constant(0)), invalid, firsts)
    same_slot = op("Equal", slots, op("Transpose", slots, perm=[1, 0]))
    candidates = op("Where", same_slot, op("Transpose", live, perm=[1, 0]), invalid)
    return editor.reduce("ReduceMin", candidates, [1])


def _places(editor: Editor, rings: RingSpec, context: ir.Value, chunked: bool) -> _Places:
    """Work out which position each place holds, from a row's newest one."""
    op = editor.op
    constant = editor.constant
    zero = constant(0)
    invalid = constant(names.INVALID)
    length = constant(rings.length)
    window = constant(rings.window)
    positions = editor.input(names.POSITION_IDS)
    padded = op("Less", positions, zero)
    # No operand of Mod is negative, since runtimes differ on the sign of the result.
    write_at = op("Where", padded, invalid, op("Mod", op("Add", positions, length), length))

    # In a context shorter than the ring, no row has wrapped around.
    read_count = op("Min", context, length)
    places = op("Range", zero, read_count, constant(1))
    row_newest = editor.reduce("ReduceMax", positions, [1])
    newest = op("Unsqueeze", row_newest, constant([2]))
    age = op("Mod", op("Sub", op("Add", newest, length), places), length)
    unwritten = op("Greater", places, newest)
    held = op("Where", unwritten, places, op("Sub", newest, age))

    # What lies before the first token's window may be a rejected draft's, or another request's.
    first = op("Unsqueeze", _first_in_slot(editor, positions), constant([2]))
    skipped = op("Or", unwritten, op("GreaterOrEqual", op("Sub", first, window), held))
    read_at = op("Where", skipped, invalid, places)
    unread = op("Unsqueeze", skipped, constant([3]))

    # A padded token sees what the newest one does, or key 0, so that its softmax is not NaN.
    seeing = op("Where", padded, op("Max", row_newest, zero), positions)
    own = op("Unsqueeze", seeing, constant([1, 3]))
    last = own
    if any(value.name == names.LOOKAHEAD for value in editor.graph.inputs):
        last = op("Add", own, op("Unsqueeze", editor.input(names.LOOKAHEAD), constant([1])))
    keys = op("Unsqueeze", held, constant([1]))
    earlier = before_window(editor, own, keys, rings.window, chunked)
    hidden = op("Or", op("Greater", keys, last), earlier)
    return _Places(write_at, read_at, read_count, unread, hidden)
