"""Attach the checkpoint's tensors to a traced graph, as float32 external data."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from tqdm import tqdm

from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.export.lazy import read
from vllm_qaic.export.trace import WEIGHT_PREFIX
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.weight_file import WeightFile, row_pieces


def attach_weights(model: ir.Model, tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    editor, file = Editor(model, "weights"), WeightFile(folder)

    def store(name: str, tensor: torch.Tensor) -> ir.Value:
        pieces = _finite_pieces(name, torch.atleast_1d(tensor))
        dtype = np.float32 if tensor.is_floating_point() else tensor.numpy().dtype
        return editor.initializer(file.add(name, dtype, tensor.shape, pieces))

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


def _finite_pieces(name: str, tensor: torch.Tensor) -> Iterator[np.ndarray]:
    for rows in row_pieces(tensor.shape):
        piece = tensor[rows].contiguous().numpy()
        if not np.isfinite(piece).all():
            raise CheckpointError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
        yield piece
