"""Run the matmuls by constant weights on the Linear kernels."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from vllm_qaic.backends.sim.names import DOMAIN, LINEARS
from vllm_qaic.backends.sim.weights import pack_floats, pack_four_bit, pack_mxfp6
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, made_by, static_dim
from vllm_qaic.graph.microscaling import BLOCK, round_mxfp6
from vllm_qaic.graph.operators import constant_numbers
from vllm_qaic.graph.passes.four_bit import FOUR_BIT_MATMUL
from vllm_qaic.graph.weight_file import WeightFile, read_weight


def linear(
    editor: Editor,
    states: ir.Value,
    widths: Sequence[int],
    weights: Sequence[ir.Value],
    *more: ir.Value,
    **attributes: float,
) -> Sequence[ir.Value]:
    """Add the Linear node for packed weights of one format."""
    assert weights[0].dtype is not None
    name = LINEARS[weights[0].dtype.numpy().type]
    inputs = [states, editor.constant(widths), *weights, *more]
    return editor.multi_op(f"{DOMAIN}::{name}", inputs, len(weights), **attributes)


def use_linear_kernels(editor: Editor, mxfp6: bool, file: WeightFile) -> None:
    """Replace each matmul by a constant with a Linear node, and pack its weight.

    Matmuls with one input (Q, K and V; gate and up) become one node, which prepares it once.
    """
    pack_weight = pack_mxfp6 if mxfp6 else pack_floats

    # Matmuls with different inputs may share a weight, as in Gemma 3n.
    @functools.cache
    def pack(weight: ir.Value) -> ir.Value:
        return editor.initializer(pack_weight(weight, file))

    packed = {}
    for node in tqdm(constant_matmuls(editor), desc="Packing weights", unit="matmul", delay=2):
        weight = inputs_of(node)[1]
        # With float32 weights, onnxruntime's own MatMul is as fast.
        if mxfp6 or (
            weight.const_value is not None and weight.const_value.dtype == ir.DataType.FLOAT16
        ):
            packed[node] = pack(weight), static_dim(weight, 1)
    for node in editor.nodes(FOUR_BIT_MATMUL):
        packed[node] = _four_bit(editor, node, file)

    groups = defaultdict(list)
    for node, (weight, _) in packed.items():
        assert weight.shape is not None
        groups[inputs_of(node)[0], weight.dtype, *weight.shape[1:]].append(node)
    for nodes in groups.values():
        states, repeated = _repeated_channels(inputs_of(nodes[0])[0])
        weights, widths = zip(*(packed[node] for node in nodes), strict=True)
        products = linear(editor, states, [*widths, *repeated], weights)
        for node, product in zip(nodes, products, strict=True):
            editor.replace(node.outputs[0], product)


def round_batched_weights(editor: Editor, file: WeightFile) -> None:
    """Round to MXFP6 each weight with a matrix for each head, as latent attention has."""
    for node in constant_matmuls(editor, ranks=(3,)):
        weight = inputs_of(node)[1]
        exact = read_weight(weight)
        pieces = (round_mxfp6(matrix.T).T for matrix in exact)
        rounded = file.add(f"{weight.name}.mxfp6", np.float32, exact.shape, pieces)
        node.replace_input_with(1, editor.initializer(rounded))


def pack_experts(
    weights: list[ir.Value], mxfp6: bool, file: WeightFile
) -> tuple[ir.ExternalTensor, int]:
    """Pack a bank, or its 4-bit codes, scales and zero points. Also gives its width."""
    bank = weights[0]
    if len(weights) > 1:
        shape = static_dim(bank, 0), static_dim(bank, 1)
        return pack_four_bit(weights, shape, None, file), shape[1]
    return (pack_mxfp6 if mxfp6 else pack_floats)(bank, file), static_dim(bank, 2)


def _four_bit(editor: Editor, node: ir.Node, file: WeightFile) -> tuple[ir.Value, int]:
    """A MatMulNBits' packed weight, and its width. In place of `g_idx`, the input is reordered."""
    states, codes, scales, zeros, *groups = inputs_of(node)
    order = np.argsort(read_weight(groups[0]), kind="stable") if groups else None
    if order is not None:
        # Gather would copy one element at a time.
        places = editor.op("Expand", editor.constant(order), editor.op("Shape", states))
        node.replace_input_with(0, editor.op("GatherElements", states, places, axis=-1))
    width = static_dim(codes, 0)
    return editor.initializer(pack_four_bit([codes, scales, zeros], (width,), order, file)), width


def _repeated_channels(states: ir.Value) -> tuple[ir.Value, list[int]]:
    """The input, and the blocks of its channels that `mxfp6_refine` has put in front of it."""
    join = made_by(states, "Concat")
    if join and len(join.inputs) == 2 and (pick := made_by(join.inputs[0], "Gather")):
        source, channels = inputs_of(pick)
        on_last_axis = all(node.attributes.get_int("axis", 0) == -1 for node in (join, pick))
        repeated = constant_numbers(channels)
        if on_last_axis and source is join.inputs[1] and repeated and not len(repeated) % BLOCK:
            return source, repeated
    return states, []
