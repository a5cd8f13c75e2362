"""Unpack the 4-bit weights of bitsandbytes, NF4 and FP4, with that library."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from vllm_qaic.checkpoints.lazy import read, read_stored
from vllm_qaic.checkpoints.libraries import format_library
from vllm_qaic.errors import CheckpointError

# A weight's name, this, and "nf4" or "fp4" name a tensor of bytes that describes it in JSON.
STATE = ".quant_state.bitsandbytes__"
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def take_weight(
    tensors: dict[str, torch.Tensor], state_name: str
) -> tuple[tuple[int, ...], Callable[[], torch.Tensor]]:
    """Remove one weight's tensors. Gives its shape, and a function that computes it."""
    library = format_library("bitsandbytes").functional
    name, _, kind = state_name.partition(STATE)
    state = _read_state(state_name, tensors.pop(state_name), kind)
    elements = math.prod(state["shape"])
    packed = tensors.pop(name)
    parts = {}
    # The library's kernels check no size, and would read past the end of a short tensor.
    for part, (dtype, size) in _parts(elements, state).items():
        parts[part] = tensors.pop(f"{name}.{part}")
        if parts[part].dtype != dtype or parts[part].shape != (size,):
            raise CheckpointError(f"{name}.{part} is damaged: it should be {size} of {dtype}.")

    def weight() -> torch.Tensor:
        # The bytes may be stored under a float type, which must not be converted.
        data = read_stored(packed).reshape(-1).view(torch.uint8)
        if len(data) != -(-elements // 2):
            raise CheckpointError(f"{name} is damaged: it does not hold {elements} numbers.")
        # Blocks run on from one row to the next, so the weight is unpacked as one row.
        flat = {"shape": (elements,), "dtype": "float32", "nested_dtype": "float32"}
        fields = state | flat | {part: read(tensor) for part, tensor in parts.items()}
        own = library.QuantState.from_dict(fields, torch.device("cpu"))
        return library.dequantize_4bit(data[:, None], own).reshape(state["shape"])

    return tuple(state["shape"]), weight


def transpose_conv1d(tensors: dict[str, torch.Tensor], model: torch.nn.Module) -> None:
    """Turn back the weights of GPT-2's Conv1D layers, which were quantised as linear layers."""
    prefix = f"{model.base_model_prefix}."
    modules = (name for name, module in model.named_modules() if isinstance(module, Conv1D))
    weights = {f"{name}.weight".removeprefix(prefix) for name in modules}
    for name, tensor in tensors.items():
        if name.removeprefix(prefix) in weights and getattr(tensor, "was_quantised", False):
            tensors[name] = tensor.t()


def _read_state(name: str, tensor: torch.Tensor, kind: str) -> dict[str, Any]:
    try:
        state = json.loads(read(tensor).numpy().tobytes())
        known = {"quant_type", "blocksize", "dtype", "shape"}
        if "nested_blocksize" in state:
            known |= {"nested_blocksize", "nested_dtype", "nested_offset"}
        is_sound = (
            state.keys() == known
            and state["quant_type"] == kind in ("nf4", "fp4")
            and state["blocksize"] in _BLOCK_SIZES
            and state.get("nested_blocksize", 256) in _BLOCK_SIZES[1:]
            and math.isfinite(state.get("nested_offset", 0))
            and all(isinstance(size, int) and size > 0 for size in state["shape"])
        )
    except (ValueError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise CheckpointError(f"{name} is damaged: it does not describe a 4-bit weight.")
    return state


def _parts(elements: int, state: Mapping[str, Any]) -> dict[str, tuple[torch.dtype, int]]:
    """The type and the length of each tensor that goes with a weight."""
    blocks = -(-elements // state["blocksize"])
    if "nested_blocksize" not in state:
        return {"quant_map": (torch.float32, 16), "absmax": (torch.float32, blocks)}
    return {
        "quant_map": (torch.float32, 16),
        "absmax": (torch.uint8, blocks),
        "nested_quant_map": (torch.float32, 256),
        "nested_absmax": (torch.float32, -(-blocks // state["nested_blocksize"])),
    }
