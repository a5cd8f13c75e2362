"""Open a program whose graph is of version 1, when its kernels had other names and layouts."""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir

from vllm_qaic.backends.sim.kernels.linear.mxfp6 import BLOCK_BYTES, EIGHTHS
from vllm_qaic.backends.sim.kernels.linear.panels import PANEL
from vllm_qaic.backends.sim.linears import linear, pack_experts
from vllm_qaic.backends.sim.names import ATTENTIONS, DOMAIN, LINEARS, VERSION, VERSION_KEY
from vllm_qaic.backends.sim.pointwise import lower_pointwise
from vllm_qaic.backends.sim.weights import mxfp6_panels
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.weight_file import WeightFile, read_weight

# Each operator of attention, and the attribute that its `span` has become.
_ATTENTIONS = dict(Attention=None, RingAttention="ring", PagedAttention="page", CrossAttention=None)


def migrate(folder: Path, target: Path) -> None:
    """Write the program in `folder` anew, in `target`."""
    model = ir.load(folder / names.GRAPH_FILE)
    editor = Editor(model, "migrated")
    file = WeightFile(target)
    repack = functools.cache(lambda weight: editor.initializer(_repacked(weight, file)))
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        inputs = inputs_of(node)
        if node.op_type == "Linear":
            node.op_type = LINEARS[np.uint8]
            for index, weight in enumerate(inputs[2 : 2 + len(node.outputs)], 2):
                node.replace_input_with(index, repack(weight))
        elif node.op_type == "LayerNorm":
            node.domain = ""
            node.op_type = "LayerNormalization"
        elif node.op_type in _ATTENTIONS:
            span = node.attributes.pop("span", None)
            if span and (name := _ATTENTIONS[node.op_type]):
                node.attributes.add(ir.AttrFloat32(name, span.as_float()))
            if node.op_type == "CrossAttention":
                node.attributes.add(ir.AttrFloat32("shared", 1))
            is_narrow = inputs[3].dtype == ir.DataType.UINT16
            node.op_type = ATTENTIONS[np.uint16 if is_narrow else np.float32]
        elif node.op_type == names.EXPERTS:
            rows, bank, chosen, width, *four_bit = inputs
            if bank.dtype == ir.DataType.UINT8 and not four_bit:
                bank = repack(bank)
            else:
                bank = editor.initializer(pack_experts([bank, *four_bit], False, file)[0])
            (product,) = linear(
                editor, rows, read_weight(width).tolist(), [bank], chosen, routes=1.0
            )
            editor.replace(node.outputs[0], product)
    lower_pointwise(editor)
    file.adopt(model.graph)
    model.metadata_props[VERSION_KEY] = str(VERSION)
    ir.save(model, target / names.GRAPH_FILE)


def _repacked(weight: ir.Value, file: WeightFile) -> ir.ExternalTensor:
    """An MXFP6 weight, or a bank of them, whose panels had 16 columns."""
    old = read_weight(weight)
    *experts, panels, blocks, _ = old.shape
    pairs = (
        matrix[at : at + 2]
        for matrix in old.reshape(-1, *old.shape[-3:])
        for at in range(0, panels, 2)
    )
    shape = (*experts, -(-panels // 2), blocks, BLOCK_BYTES)
    return file.add(f"{weight.name}.2", np.uint8, shape, map(_joined, pairs))


def _joined(pair: np.ndarray) -> np.ndarray:
    """A block was 4 parts and 16 exponents. A part was three arrays of [8 columns, 4 depths].

    Two had the runs of 4 depths each, with the other 8 columns in their high nibbles. The third had
    the steps of all four.
    """
    pair = np.pad(pair, [(0, 2 - len(pair)), (0, 0), (0, 0)])
    blocks = pair.shape[1]
    parts = pair[..., :-16].reshape(2, blocks, 4, 3, 1, 8, 4)
    runs = parts[:, :, :, :2] >> np.array([0, 4]).reshape(2, 1, 1) & 15
    steps = parts[:, :, :, 2:] >> np.array([0, 2, 4, 6]).reshape(2, 2, 1, 1) & 3
    # From (panel, block, part, depths, half, column, depth).
    eighths = EIGHTHS.astype(np.int8)[16 * steps + runs].transpose(0, 4, 5, 1, 2, 3, 6)
    exponents = pair[..., -16:].swapaxes(1, 2).reshape(PANEL, blocks)
    return mxfp6_panels(np.ascontiguousarray(eighths).reshape(PANEL, blocks, -1), exponents)
