"""Attach the checkpoint's tensors to a traced graph, as float32 external data."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from tqdm import tqdm

from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.export.lazy import read
from vllm_qaic.export.trace import WEIGHT_PREFIX
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.passes.precision import BEYOND_FP16, LARGEST_FP16
from vllm_qaic.graph.weight_file import WeightFile, row_pieces


def attach_weights(model: ir.Model, tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Write `tensors` into `folder`, and turn the graph's weight inputs into initializers."""
    editor = Editor(model, "weights")
    file = WeightFile(folder)

    def store(name: str, tensor: torch.Tensor) -> ir.Value:
        peaks: list[float] = []
        pieces = _finite_pieces(name, torch.atleast_1d(tensor), peaks)
        dtype = np.float32 if tensor.is_floating_point() else tensor.numpy().dtype
        value = editor.initializer(file.add(name, dtype, tensor.shape, pieces))
        if max(peaks, default=0) > LARGEST_FP16:
            value.metadata_props[BEYOND_FP16] = "true"
        return value

    _make_initializers(editor, tensors, store)


def declare_weights(model: ir.Model, tensors: Mapping[str, torch.Tensor]) -> None:
    """Turn the graph's weight inputs into initializers that have a shape and no data."""
    editor = Editor(model, "weights")

    def declare(name: str, tensor: torch.Tensor) -> ir.Value:
        dtype = ir.DataType.FLOAT if tensor.is_floating_point() else ir.DataType.INT64
        absent = ir.ExternalTensor(
            "absent", 0, None, dtype, shape=ir.Shape(tensor.shape), name=name
        )
        return editor.initializer(absent)

    _make_initializers(editor, tensors, declare)


def _make_initializers(
    editor: Editor,
    tensors: Mapping[str, torch.Tensor],
    store: Callable[[str, torch.Tensor], ir.Value],
) -> None:
    model = editor.model
    declared = [value for value in model.graph.inputs if str(value.name).startswith(WEIGHT_PREFIX)]
    for weight in tqdm(declared, desc="Exporting weights", unit="tensor", delay=2):
        model.graph.inputs.remove(weight)
        name = str(weight.name).removeprefix(WEIGHT_PREFIX)
        if name not in tensors:
            raise UnsupportedError(f"The model makes {name} as it runs, which cannot be exported.")
        tensor = read(tensors[name])
        # The card compresses only a weight that feeds its MatMul directly.
        transposes = [node for node in weight.consumers() if node.op_type == "Transpose"]
        for number, node in enumerate(transposes):
            turned = tensor.permute(*node.attributes.get_ints("perm", range(tensor.ndim)[::-1]))
            editor.replace(node.outputs[0], store(f"{name}.T{number or ''}", turned))
            model.graph.remove(node, safe=True)
        if weight.uses():
            editor.replace(weight, store(name, tensor))
    editor.finish()


def _finite_pieces(name: str, tensor: torch.Tensor, peaks: list[float]) -> Iterator[np.ndarray]:
    """Yield a tensor in pieces, and append each one's largest magnitude to `peaks`."""
    for rows in row_pieces(tensor.shape):
        piece = tensor[rows].contiguous().numpy()
        peaks.append(max(float(piece.max(initial=0)), -float(piece.min(initial=0))))
        if not np.isfinite(peaks[-1]):
            raise CheckpointError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
        yield piece
