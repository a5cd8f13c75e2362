"""Run constant matmuls on a kernel that holds the card's MXFP6 weights exactly, in 6.25 bits."""

import functools
from collections import defaultdict

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from vllm_qaic.backends.sim.kernels import DOMAIN
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, made_by, static_dim
from vllm_qaic.graph.microscaling import BLOCK, encode_mxfp6, round_mxfp6
from vllm_qaic.graph.operators import constant_numbers
from vllm_qaic.graph.weight_file import WeightFile, read_weight

# The layout is that of `Packed` in kernels/linear.c, and the table that of kernels/bytes.h.
_PANEL = 16
_PACKED_BYTES = 400
_RUN_STARTS = np.array([0, 1, 2, 3, 16, 18, 32, 48, -12, -13, -14, -15, -28, -30, -44, -60])
# By an element in eighths, as a byte: 4 times its run's number, plus its steps along that run.
_CODES = np.zeros(256, np.uint8)
_CODES[(_RUN_STARTS[:, None] + 4 * np.arange(4)).ravel()] = np.arange(64)
_MAX_WEIGHTS_IN_A_NODE = 8
# Small enough to stay in the CPU's cache through the rounding's many passes.
_PIECE_ELEMENTS = 2**16


def use_mxfp6_kernel(editor: Editor, file: WeightFile) -> None:
    """Replace each matmul by a constant with the Linear kernel, and pack its weight.

    Matmuls with one input (Q, K and V; gate and up) become one node, which rounds it once.
    """
    groups: dict[ir.Value, list[list[ir.Node]]] = defaultdict(lambda: [[]])
    for node in constant_matmuls(editor):
        sharing = groups[inputs_of(node)[0]]
        if len(sharing[-1]) == _MAX_WEIGHTS_IN_A_NODE:
            sharing.append([])
        sharing[-1].append(node)

    # Matmuls with different inputs may share a weight, as in Gemma 3n.
    @functools.cache
    def pack(weight: ir.Value) -> ir.Value:
        return editor.initializer(pack_weight(weight, file))

    merged = [nodes for sharing in groups.values() for nodes in sharing]
    for nodes in tqdm(merged, desc="Rounding to MXFP6", unit="matmul", delay=2):
        weights = [inputs_of(node)[1] for node in nodes]
        states, repeated = _repeated_channels(inputs_of(nodes[0])[0])
        widths = editor.constant([*(static_dim(weight, 1) for weight in weights), *repeated])
        inputs = [states, widths, *map(pack, weights)]
        products = editor.multi_op(f"{DOMAIN}::Linear", inputs, len(nodes))
        for node, product in zip(nodes, products, strict=True):
            editor.replace(node.outputs[0], product)
    # The kernel takes no matrix for each head, as latent attention has. Those are only rounded.
    for node in constant_matmuls(editor, ranks=(3,)):
        weight = inputs_of(node)[1]
        exact = read_weight(weight)
        pieces = (round_mxfp6(matrix.T).T for matrix in exact)
        rounded = file.add(f"{weight.name}.mxfp6", np.float32, exact.shape, pieces)
        node.replace_input_with(1, editor.initializer(rounded))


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


def pack_weight(weight: ir.Value, file: WeightFile) -> ir.ExternalTensor:
    """Write a [depth, columns] weight, or one for each expert, in the kernel's layout."""
    exact = read_weight(weight)
    *experts, depth, columns = exact.shape
    step = max(1, _PIECE_ELEMENTS // depth // _PANEL) * _PANEL
    matrices = exact.reshape(-1, depth, columns)
    starts = range(0, columns, step)
    pieces = (_pack(matrix.T[start : start + step]) for matrix in matrices for start in starts)
    shape = (*experts, -(-columns // _PANEL), -(-depth // BLOCK), _PACKED_BYTES)
    return file.add(f"{weight.name}.mxfp6", np.uint8, shape, pieces)


def _pack(by_column: np.ndarray) -> np.ndarray:
    padded = np.pad(by_column, [(0, -len(by_column) % _PANEL), (0, 0)])
    eighths, scales = encode_mxfp6(np.ascontiguousarray(padded))
    panels = len(padded) // _PANEL
    blocks = scales.shape[1]
    # From (panel, half, column, block, part, depths, depth) to (panel, block, part, vector, byte).
    codes = _CODES[eighths.view(np.uint8)].view(np.uint32).reshape(panels, 2, 8, blocks, 4, 2)
    codes = np.ascontiguousarray(codes.transpose(0, 3, 4, 5, 1, 2)).view(np.uint8)
    vectors = np.moveaxis(codes.reshape(panels, blocks, 4, 4, 32), 3, 0)
    runs = vectors >> 2
    steps = vectors & 3
    all_steps = steps[0] | steps[1] << 2 | steps[2] << 4 | steps[3] << 6
    parts = np.stack([runs[0] | runs[1] << 4, runs[2] | runs[3] << 4, all_steps], axis=3)
    exponents = (scales.view(np.uint32) >> 23).astype(np.uint8).reshape(panels, _PANEL, blocks)
    return np.concatenate([parts.reshape(panels, blocks, -1), exponents.swapaxes(1, 2)], axis=2)
