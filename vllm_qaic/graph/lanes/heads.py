"""Compute a layer's projections with a leading axis of groups, each with its own heads."""

import functools

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.lanes.chip_sums import add_chips
from vllm_qaic.graph.lanes.weights import rearranged
from vllm_qaic.graph.operators import ELEMENTWISE, constant_numbers

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_SWAP_ROWS_AND_HEADS = (1, 0, 2, 3)


class MixesHeads(Exception):
    """A node reads several heads together, so they cannot lie on different chips."""


class HeadGroups:
    """Adds the grouped nodes. The tokens of all a run's rows become one row of each group."""

    def __init__(self, editor: Editor, groups: int, has_one_row: bool) -> None:
        self._editor = editor
        self._groups = groups
        self._has_one_row = has_one_row
        self._grid = editor.op("Shape", editor.input(names.POSITION_IDS))
        self._for_each_group = functools.cache(self._expand)

    def project(self, by_head: ir.Value) -> ir.Value:
        """The same queries, keys or values, [batch, heads, tokens, size], from grouped nodes."""
        editor = self._editor
        copies: dict[ir.Value, ir.Value] = {}

        def read(value: ir.Value) -> ir.Value:
            if value not in copies:
                node = value.producer()
                if node is None or not _is_projected(value):
                    return value
                inputs = [
                    given and read(given) for given in node.inputs if node.op_type != "MatMul"
                ]
                copies.update(zip(node.outputs, self._copy(node, inputs, by_head), strict=True))
            return copies[value]

        if (grouped := read(by_head)) is by_head:
            raise MixesHeads
        if self._has_one_row:
            result = editor.op("Reshape", grouped, editor.integers(1, -1, 0, 0))
        else:
            heads, size = (editor.integers(static_dim(by_head, axis)) for axis in (1, 3))
            sizes = editor.op("Concat", heads, self._grid, size, axis=0)
            by_row = editor.op("Reshape", grouped, sizes)
            result = editor.op("Transpose", by_row, perm=_SWAP_ROWS_AND_HEADS)
        result.type = by_head.type
        result.shape = by_head.shape
        return result

    def replace_output(self, attended: ir.Value) -> None:
        """Let each group multiply its heads by its rows of the output projection, and sum them."""
        editor = self._editor
        op = editor.op
        groups = self._groups
        value = attended
        for op_type in ("Transpose", "Reshape", "MatMul"):
            readers = value.consumers()
            if [reader.op_type for reader in readers] != [op_type]:
                raise MixesHeads
            (value,) = readers[0].outputs
        weight = inputs_of(readers[0])[1]
        size = static_dim(attended, 3)
        if not self._has_one_row:
            attended = op("Transpose", attended, perm=_SWAP_ROWS_AND_HEADS)
        depth = static_dim(weight, 0) // groups
        grouped = op("Reshape", attended, editor.integers(groups, depth // size, -1, size))
        by_token = op("Transpose", grouped, perm=_SWAP_HEADS_AND_TOKENS)
        shape = (groups, depth, static_dim(weight, 1))
        rows = rearranged(editor, weight, "grouped", shape, np.asarray)
        parts = op("MatMul", op("Reshape", by_token, editor.integers(0, 0, -1)), rows)
        sizes = op("Concat", self._grid, editor.integers(-1), axis=0)
        editor.replace(value, op("Reshape", add_chips(editor, parts, groups), sizes))

    def _copy(
        self, node: ir.Node, inputs: list[ir.Value | None], by_head: ir.Value
    ) -> list[ir.Value]:
        """A node's results for groups. `inputs` are grouped, if they come from the projection."""
        editor = self._editor
        rank = len(node.outputs[0].shape or ())
        sides = [at for at, value in enumerate(inputs) if value and value is node.inputs[at]]
        if node.op_type == "MatMul":
            states, weight = inputs_of(node)
            return [editor.op("MatMul", self._for_each_group(states), self._part(weight, by_head))]
        if node.op_type == "Reshape":
            return [editor.op("Reshape", inputs[0], editor.integers(*_kept_sizes(node)))]
        if node.op_type == "Gather" and node.attributes.get_int("axis") == 1 and rank == 4:
            # These are copies of KV heads. Here their weights are repeated instead.
            return [value for value in inputs[:1] if value]
        if node.op_type in (*ELEMENTWISE, names.ROTARY):
            for at in sides:
                inputs[at] = self._operand(inputs_of(node)[at], rank, by_head)
        elif rank < 4 or not _keeps_heads_apart(node, rank):
            raise MixesHeads
        return list(editor.copy(node, inputs))

    def _operand(self, value: ir.Value, rank: int, by_head: ir.Value) -> ir.Value:
        """What a node of this rank takes beside the projection: a number, a bias, or angles."""
        editor = self._editor
        shape = value.shape or ir.Shape([])
        if len(shape) == 0 or (len(shape) == 1 and (rank > 3 or shape[0] == 1)):
            return value
        if len(shape) == 1 and value.is_initializer():
            return self._part(value, by_head)
        # Rotary takes its angles with no axis for the heads.
        leading = [1] if len(shape) < rank else [1, 1]
        if rank < 4 or len(shape) < rank - 1 or shape[1 : len(leading)] not in ((), (1,)):
            raise MixesHeads
        kept = [0] * (len(shape) - len(leading) - 1)
        return editor.op("Reshape", value, editor.integers(*leading, -1, *kept))

    def _part(self, weight: ir.Value, by_head: ir.Value) -> ir.Value:
        """Each group's columns of a matrix or a bias: [groups, rows, columns]."""
        heads = static_dim(by_head, 1)
        size = static_dim(by_head, 3)
        width = static_dim(weight, -1)
        if heads % self._groups or width % size or heads % (width // size):
            raise MixesHeads
        sources = np.arange(heads) * (width // size) // heads
        columns = (size * sources[:, None] + np.arange(size)).reshape(self._groups, -1)
        rows = static_dim(weight, 0) if len(weight.shape or ()) == 2 else 1
        return rearranged(
            self._editor,
            weight,
            "grouped",
            (self._groups, rows, columns.shape[1]),
            lambda whole: whole.reshape(rows, width)[:, columns].swapaxes(0, 1),
        )

    def _expand(self, states: ir.Value) -> ir.Value:
        editor = self._editor
        one_row = editor.op("Reshape", states, editor.integers(1, -1, 0))
        return editor.op("Expand", one_row, editor.integers(self._groups, 1, 1))


def _is_projected(value: ir.Value) -> bool:
    """Whether its elements follow from a linear layer."""
    node = value.producer()
    if node is None or node.op_type == "Shape":
        return False
    if node.op_type == "MatMul":
        return inputs_of(node)[1].is_initializer()
    return any(map(_is_projected, inputs_of(node)))


def _kept_sizes(reshape: ir.Node) -> list[int]:
    """The shape for a Reshape that splits off the heads, or that rearranges each head."""
    (result,) = reshape.outputs
    old, new = (value.shape or ir.Shape([]) for value in (inputs_of(reshape)[0], result))
    if (len(old), len(new)) == (3, 4):
        return [0, 0, -1, static_dim(result, 3)]
    if min(len(old), len(new)) < 4 or old[:3] != new[:3]:
        raise MixesHeads
    return [0, 0, 0, *(static_dim(result, axis) for axis in range(3, len(new)))]


def _keeps_heads_apart(node: ir.Node, rank: int) -> bool:
    """For a node with an axis of heads: whether it moves whole heads, or works within each."""
    match node.op_type:
        case "Transpose":
            return tuple(node.attributes["perm"].as_ints()) == _SWAP_HEADS_AND_TOKENS
        case "Slice":
            axes = constant_numbers(node.inputs[3])
        case "Unsqueeze":
            axes = constant_numbers(node.inputs[1])
        case "Concat" | "Split":
            axes = [node.attributes.get_int("axis", 0)]
        case _:
            return node.op_type == names.RMS_NORM
    return bool(axes) and all(axis % rank > 2 for axis in axes)
