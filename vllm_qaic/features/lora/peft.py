"""Read a PEFT adapter's files, and refuse by name what a device could not apply exactly."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from vllm_qaic.errors import AdapterError, UnsupportedError
from vllm_qaic.fields import Fields

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "lora_bias": "biases",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "adapted parameters",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's layers",
}
FIELDS = Fields(
    # After the first six, these say how it was trained. Its tensors show which modules it adapts.
    """r lora_alpha use_rslora rank_pattern alpha_pattern base_model_name_or_path
    revision task_type auto_mapping peft_version inference_mode lora_dropout fan_in_fan_out
    target_modules exclude_modules layers_to_transform layers_pattern megatron_core runtime_config
    qalora_group_size ensure_weight_tying loftq_config eva_config corda_config astra_config
    lora_ga_config""",
    {
        "peft_type": ["lora"],
        "bias": ["none"],
        # Other starts change the base weights too. PEFT can convert such an adapter as it saves.
        "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"],
        **dict.fromkeys(_REFUSED, ()),
    },
)
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")


class Pair(NamedTuple):
    """One module's LoRA matrices, `a` [rank, in] and `b` [out, rank].

    The module's output gains `scale * x @ a.T @ b.T`.
    """

    a: torch.Tensor
    b: torch.Tensor
    scale: float


def read_config(folder: Path) -> dict[str, Any]:
    """Read adapter_config.json. Raises an AdapterError for a feature that is not supported."""
    try:
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise AdapterError(f"{CONFIG_FILE} cannot be read: {error}") from None
    for key, feature in _REFUSED.items():
        if config.get(key):
            raise AdapterError(f"it has {key} ({feature}), which is not supported")
    try:
        FIELDS.check(config, CONFIG_FILE)
    except UnsupportedError as error:
        raise AdapterError(str(error).removesuffix(".")) from None
    return config


def read_pairs(folder: Path, config: Mapping[str, Any]) -> dict[str, Pair]:
    """Read an adapter's matrices, keyed by the module's name in the transformers model."""
    if not (folder / WEIGHTS_FILE).is_file():
        raise AdapterError(f"it has no {WEIGHTS_FILE}; weights are read from safetensors only")
    try:
        # Not mapped: a trainer that writes the file again would then kill this process.
        tensors = safetensors.torch.load((folder / WEIGHTS_FILE).read_bytes())
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise AdapterError(f"{WEIGHTS_FILE} is damaged: {error}") from None
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        match = _TENSOR_NAME.fullmatch(name)
        if not (match and tensor.ndim == 2 and tensor.is_floating_point() and tensor.numel()):
            raise AdapterError(f"{name} is no LoRA matrix of an attention or MLP projection")
        if halves.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
            raise AdapterError(f"{match[1]} has lora_{match[2]} twice")
    if not halves:
        raise AdapterError(f"{WEIGHTS_FILE} holds no tensors")
    return {module: _pair(module, found, config) for module, found in halves.items()}


def _pair(module: str, halves: Mapping[str, torch.Tensor], config: Mapping[str, Any]) -> Pair:
    if len(halves) < 2:
        raise AdapterError(f"{module} has only lora_{next(iter(halves))}")
    try:
        rank = _setting(module, config.get("rank_pattern"), config["r"])
        alpha = _setting(module, config.get("alpha_pattern"), config["lora_alpha"])
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        raise AdapterError(f"{CONFIG_FILE} gives {module} no rank and alpha: {error!r}") from None
    a = halves["A"]
    b = halves["B"]
    if not len(a) == b.shape[1] == rank:
        raise AdapterError(f"{module} has rank {len(a)}, and {CONFIG_FILE} says {rank}")
    return Pair(a, b, scale)


def _setting(module: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """A module's rank or alpha. As in PEFT, a pattern matches the last parts of its name."""
    fits = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(fits, default)
