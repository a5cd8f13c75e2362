"""Read `pytorch_model.bin`, with torch's restricted unpickler and in no other way."""

import pickle
import re
from pathlib import Path

import torch

from vllm_qaic.errors import CheckpointError

SUFFIX = ".bin"
_ZIP_MAGIC = b"PK\x03\x04"


def load_pickled(file: Path) -> dict[str, torch.Tensor]:
    """The file's tensors by name. They are memory-mapped, unless its format predates torch 1.6."""
    try:
        with file.open("rb") as opened:
            is_zip = opened.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise _refusal(file, error) from None
    if not isinstance(tensors, dict):
        raise CheckpointError(f"{file} holds a {type(tensors).__name__}, and no tensors by name.")
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and _is_plain(tensor)):
            raise CheckpointError(
                f"{name!r} in {file} is no plain tensor. Save the model with save_pretrained."
            )
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _is_plain(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_complex())


def _refusal(file: Path, error: Exception) -> CheckpointError:
    """An error without torch's own text, which advises a load that would run the file's code."""
    needed = re.search(r"GLOBAL ([\w.]+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and needed:
        return CheckpointError(
            f"{file} needs {needed[1]} to be unpickled, which could run any code. Only plain "
            "tensors are read. Get the weights as safetensors."
        )
    return CheckpointError(
        f"{file} is damaged, or holds more than plain tensors ({type(error).__name__}). Fetch it "
        "again, or get the weights as safetensors."
    )
