"""Run constant matmuls on int8 kernels that hold the card's MXFP6 weights exactly."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from tqdm import tqdm

from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, static_dim
from vllm_qaic.graph.microscaling import BLOCK, encode_mxfp6
from vllm_qaic.graph.weight_file import WeightFile, read_weight, row_pieces

# Any lower level expands the weights on each run, and decodes over 20 times slower.
_INT8_ACTIVATIONS = 4


def use_int8_matmuls(editor: Editor, file: WeightFile) -> None:
    """Matmuls with one input (Q, K and V; gate and up) become one, which rounds it once."""
    groups: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in constant_matmuls(editor):
        groups[inputs_of(node)[0]].append(node)

    for states, nodes in tqdm(groups.items(), desc="Rounding to MXFP6", unit="matmul", delay=2):
        weights = [inputs_of(node)[1] for node in nodes]
        widths = [static_dim(weight, 1) for weight in weights]
        product = editor.op(
            "com.microsoft::MatMulNBits",
            states,
            *map(editor.initializer, _store(weights, file)),
            K=static_dim(weights[0], 0),
            N=sum(widths),
            bits=8,
            block_size=BLOCK,
            accuracy_level=_INT8_ACTIVATIONS,
        )
        parts = [product]
        if len(nodes) > 1:
            split = editor.multi_op(
                "Split", [product, editor.constant(widths)], len(nodes), axis=-1
            )
            parts = list(split)
        for node, part in zip(nodes, parts, strict=True):
            editor.replace(node.outputs[0], part)


def _store(weights: list[ir.Value], file: WeightFile) -> list[ir.ExternalTensor]:
    columns = sum(static_dim(weight, 1) for weight in weights)
    blocks = -(-static_dim(weights[0], 0) // BLOCK)
    scales: list[np.ndarray] = []

    def elements() -> Iterator[np.ndarray]:
        for weight in weights:
            by_column = read_weight(weight).T
            for piece in row_pieces(by_column.shape):
                eighths, steps = encode_mxfp6(np.ascontiguousarray(by_column[piece]))
                scales.append(steps)
                # The kernel's zero point is 128.
                yield eighths.view(np.uint8) ^ 128

    name = weights[0].name
    return [
        file.add(f"{name}.elements", np.uint8, (columns, blocks, BLOCK), elements()),
        file.add(f"{name}.scales", np.float32, (columns, blocks), scales),
    ]
