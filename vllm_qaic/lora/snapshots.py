"""A checked adapter's copy in the cache. The worker reads only these, and nobody changes one."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch

from vllm_qaic.backends.protocol import Tensor
from vllm_qaic.graph import names
from vllm_qaic.lora.peft import Pair

# Part of a snapshot's key. Raise it with any change to the file.
REVISION = 1
_FILE = "matrices.safetensors"


def write_snapshot(pairs: Mapping[str, Pair], folder: Path) -> None:
    tensors, scales = {}, {}
    for module, (a, b, scale) in pairs.items():
        down, up = names.adapter_names(module)
        tensors[down], tensors[up], scales[up] = a, b, scale
    safetensors.torch.save_file(tensors, folder / _FILE, {"scales": json.dumps(scales)})


def read_snapshot(folder: Path | None, retained: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """What one place of the device must hold: [1, rank, width], zero where the adapter has none."""
    arrays = {n: np.zeros(t.shape[1:], t.dtype) for n, t in retained.items() if names.is_adapter(n)}
    if folder is None:
        return arrays
    with safetensors.safe_open(folder / _FILE, "pt") as file:
        scales = json.loads(file.metadata()["scales"])
        for name in file.offset_keys():
            matrix = file.get_tensor(name).float().numpy()
            matrix = matrix.T * scales[name] if name in scales else matrix
            arrays[name][0, : len(matrix)] = matrix
    return arrays
