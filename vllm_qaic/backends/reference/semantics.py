"""Make onnxruntime read a graph as the card does: INVALID indices, and the number formats."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.backends.reference.four_bit import unpack_in_float32
from vllm_qaic.backends.reference.half_precision import round_to_fp16
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, states_of, static_dim
from vllm_qaic.graph.microscaling import BLOCK, round_mxfp6, round_mxint8_in_graph
from vllm_qaic.graph.weight_file import PIECE_ELEMENTS, WeightFile, read_weight


@dataclass(frozen=True)
class Numerics:
    """Which of the card's number formats a reference program imitates."""

    mxfp6: bool = False
    # The retained inputs that are kept as MXINT8.
    mxint8: frozenset[str] = frozenset()
    fp16: bool = False
    float32_nodes: frozenset[str] = frozenset()


def write_executable(model: ir.Model, numerics: Numerics, folder: Path) -> None:
    """Fill `folder` with what an Interpreter runs. `model` is a graph for the card's compiler."""
    editor = Editor(model, "reference")
    file = WeightFile(folder)
    if numerics.fp16:
        round_to_fp16(editor, numerics.float32_nodes)
    unpack_in_float32(editor)
    if numerics.mxfp6:
        _round_weights(editor, file)
    for node in editor.nodes(names.SCATTER):
        cache, *_, updates = inputs_of(node)
        if cache.name in numerics.mxint8:
            node.replace_input_with(3, round_mxint8_in_graph(editor, updates, static_dim(cache, 3)))
    _use_plain_operators(editor)
    file.adopt(model.graph)
    ir.save(model, folder / names.GRAPH_FILE)


def make_executable(model: ir.Model) -> None:
    """Change a graph for the card's compiler into one that onnxruntime runs in float32."""
    editor = Editor(model, "reference")
    unpack_in_float32(editor)
    _use_plain_operators(editor)


def _use_plain_operators(editor: Editor) -> None:
    model = editor.model
    editor.finish()
    # The card's own gathers are within its functions. These are the model's.
    others = {node for node in model.graph.all_nodes() if node.op_type == "GatherND"}
    passes.InlinePass()(model)
    has_state = bool(states_of(model.graph))
    for node in list(model.graph.all_nodes()):
        assert isinstance(node.graph, ir.Graph)
        with editor.within(node.graph):
            if node.op_type == "GatherND" and has_state and node not in others:
                _spoil_invalid_reads(editor, node)
            elif node.op_type == "ScatterND":
                _drop_invalid_writes(editor, node)
    editor.finish()


def _round_weights(editor: Editor, file: WeightFile) -> None:
    for weight, uses in _matmul_weights(editor.graph).items():
        exact = read_weight(weight)
        depth, columns = exact.shape[-2:]
        # Blocks lie along the depth, so pieces are cut between them.
        step = max(1, PIECE_ELEMENTS // columns // BLOCK) * BLOCK
        matrices = exact.reshape(-1, depth, columns)
        starts = range(0, depth, step)
        pieces = (round_mxfp6(matrix[at : at + step].T).T for matrix in matrices for at in starts)
        rounded = file.add(f"{weight.name}.mxfp6", np.float32, exact.shape, pieces)
        replacement = editor.initializer(rounded)
        for node, index in uses:
            node.replace_input_with(index, replacement)


def _matmul_weights(graph: ir.Graph) -> dict[ir.Value, list[tuple[ir.Node, int]]]:
    """The weights that a card compresses, each with the inputs at which it is read so.

    A bank of experts is compressed also where a Gather stands between it and its MatMul.
    """
    weights: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
    for node in graph.all_nodes():
        if node.op_type != "MatMul":
            continue
        gather = made_by(node.inputs[1], "Gather")
        reader, index = (gather, 0) if gather else (node, 1)
        weight = inputs_of(reader)[index]
        if weight.is_initializer() and len(weight.shape or ()) in ((3,) if gather else (2, 3)):
            weights.setdefault(weight, []).append((reader, index))
    return weights


def _split_indices(editor: Editor, indices: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Which index tuples hold INVALID, and the indices with any negative one out of range.

    ONNX counts a negative index from the end. What the card does is unknown, so it must fail.
    """
    op = editor.op
    invalid = editor.constant(names.INVALID)
    largest = editor.reduce("ReduceMax", indices, [-1])
    negative = op("Less", indices, editor.constant(0))
    return op("Equal", largest, invalid), op("Where", negative, invalid, indices)


def _drop_invalid_writes(editor: Editor, scatter: ir.Node) -> None:
    op = editor.op
    data, indices, updates = inputs_of(scatter)
    invalid, checked = _split_indices(editor, indices)
    valid = op("Squeeze", op("Not", invalid), editor.constant([-1]))
    kept = op("Transpose", op("NonZero", valid), perm=(1, 0))
    written = op("ScatterND", data, op("GatherND", checked, kept), op("GatherND", updates, kept))
    editor.replace(scatter.outputs[0], written)


def _spoil_invalid_reads(editor: Editor, gather: ir.Node) -> None:
    op = editor.op
    data, indices = inputs_of(gather)
    invalid, checked = _split_indices(editor, indices)
    read = op(
        "GatherND", data, op("Where", invalid, editor.constant(0), checked), **gather.attributes
    )
    garbage = op("CastLike", editor.constant(np.nan, np.float32), data)
    editor.replace(gather.outputs[0], op("Where", invalid, garbage, read))
