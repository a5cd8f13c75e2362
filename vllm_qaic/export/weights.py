"""Attach the checkpoint's tensors to a traced graph, as float32 external data."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from tqdm import tqdm

from vllm_qaic.errors import CheckpointError
from vllm_qaic.export.trace import WEIGHT_PREFIX
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.weight_file import WeightFile, row_pieces


def attach_weights(model: ir.Model, tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    editor, file = Editor(model, "weights"), WeightFile(folder)

    def store(name: str, tensor: torch.Tensor) -> ir.Value:
        pieces = _finite_pieces(name, torch.atleast_1d(tensor))
        return editor.initializer(file.add(name, np.float32, tensor.shape, pieces))

    declared = [value for value in model.graph.inputs if str(value.name).startswith(WEIGHT_PREFIX)]
    for weight in tqdm(declared, desc="Exporting weights", unit="tensor", delay=2):
        model.graph.inputs.remove(weight)
        name = str(weight.name).removeprefix(WEIGHT_PREFIX)
        # The card compresses only a weight that feeds its MatMul directly.
        transposes = [node for node in weight.consumers() if node.op_type == "Transpose"]
        for number, node in enumerate(transposes):
            turned = tensors[name].permute(*node.attributes["perm"].as_ints())
            editor.replace(node.outputs[0], store(f"{name}.T{number or ''}", turned))
            model.graph.remove(node, safe=True)
        if weight.uses():
            editor.replace(weight, store(name, tensors[name]))
    editor.finish()


def _finite_pieces(name: str, tensor: torch.Tensor) -> Iterator[np.ndarray]:
    for rows in row_pieces(tensor.shape):
        piece = tensor[rows].contiguous().float().numpy()
        if not np.isfinite(piece).all():
            raise CheckpointError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
        yield piece
