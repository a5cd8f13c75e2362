"""Snapshots: copies of checked adapters in the cache. The worker reads only these."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from vllm_qaic.features.lora.peft import Pair
from vllm_qaic.graph.signature import LORA_A, LORA_B, Indexing, Signature

_FILE = "matrices.safetensors"


def write_snapshot(pairs: Mapping[str, Pair], folder: Path) -> None:
    """Save an adapter's matrices, each as float32 [1, rank, width], with the scale applied."""
    arrays = {}
    for module, (a, b, scale) in pairs.items():
        arrays[LORA_A.name(module)] = a.float().numpy()[None]
        arrays[LORA_B.name(module)] = np.multiply(b.float().numpy().T, scale, order="C")[None]
    safetensors.numpy.save_file(arrays, folder / _FILE)


def read_snapshot(folder: Path | None, signature: Signature) -> dict[str, np.ndarray]:
    """Load the arrays for one LoRA index, padded with zeros to the program's rank and modules.

    With no folder they are all zeros, which gives the base model.
    """
    arrays = safetensors.numpy.load_file(folder / _FILE) if folder else {}
    for name, state in signature.states_with(Indexing.ADAPTER).items():
        shape, dtype = state.slice_of()
        own = arrays.get(name)
        if own is None or own.shape != shape or own.dtype != dtype:
            arrays[name] = np.zeros(shape, dtype)
            if own is not None:
                arrays[name][:, : own.shape[1]] = own
    return arrays
