"""What a model's sentence-transformers files say is to follow the transformer."""

import json
import logging
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_qaic.errors import CheckpointError, UnsupportedError

logger = logging.getLogger(f"vllm.{__name__}")

# By their names in newer files, and in older ones.
_METHODS = {
    **dict.fromkeys(("cls", "cls_token"), "CLS"),
    **dict.fromkeys(("mean", "mean_tokens"), "MEAN"),
    **dict.fromkeys(("max", "max_tokens"), "MAX"),
    "lasttoken": "LAST",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


@dataclass(frozen=True)
class Dense:
    # The bytes of a safetensors file, which can travel to the worker with the plan.
    weights: bytes
    activation: str

    def layer(self) -> torch.nn.Module:
        tensors = safetensors.torch.load(self.weights)
        outputs, inputs = tensors["linear.weight"].shape
        linear = torch.nn.Linear(inputs, outputs, bias="linear.bias" in tensors)
        linear.load_state_dict({k.removeprefix("linear."): v for k, v in tensors.items()})
        return torch.nn.Sequential(linear, getattr(torch.nn, self.activation)())


@dataclass(frozen=True)
class Modules:
    method: str
    dense: tuple[Dense, ...]
    normalises: bool


def has_modules(model: str, revision: str | None) -> bool:
    return get_hf_file_bytes("modules.json", model, revision) is not None


def read_activation(model: str, revision: str | None) -> str | None:
    """A cross-encoder's, by the name of its class."""
    name = _general_settings(model, revision).get("activation_fn")
    if name and not str(name).startswith("torch.nn.modules."):
        raise UnsupportedError(f"The activation {name} is not one of torch's.")
    return name


def _general_settings(model: str, revision: str | None) -> dict[str, Any]:
    name = "config_sentence_transformers.json"
    try:
        return dict(json.loads(get_hf_file_bytes(name, model, revision) or b"{}"))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{name} of {model}: {error!r}") from None


def read_modules(model: str, revision: str | None, need_method: bool) -> Modules | None:
    def read(name: str) -> bytes:
        if (data := get_hf_file_bytes(name, model, revision)) is None:
            raise CheckpointError(f"{model} lacks {name}, which its modules.json calls for.")
        return data

    def settings(module: dict[str, str]) -> dict[str, Any]:
        return json.loads(read(f"{module['path']}/config.json"))

    if not has_modules(model, revision):
        return None
    if prompt := _general_settings(model, revision).get("default_prompt_name"):
        logger.warning("The model's default prompt, %r, is not added: begin texts with it.", prompt)
    try:
        listed = json.loads(read("modules.json"))
        kinds = [module["type"].rpartition(".")[2] for module in listed]
        normalises = kinds[-1] == "Normalize"
        layers = listed[2 : len(listed) - normalises]
        expected = ["Transformer", "Pooling", *["Dense"] * len(layers)]
        if kinds[: len(listed) - normalises] != expected:
            raise UnsupportedError(
                f"modules.json has {', '.join(kinds)}. Supported are a Transformer and Pooling, "
                "then any Dense layers, then Normalize."
            )
        if settings(listed[1]).get("include_prompt") is False:
            logger.warning("include_prompt is false, but a prompt is pooled with its text.")
        dense = (_dense(settings(m), read(f"{m['path']}/model.safetensors")) for m in layers)
        return Modules(_method(settings(listed[1])) if need_method else "", (*dense,), normalises)
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The sentence-transformers files of {model}: {error!r}") from None


def _method(settings: dict[str, Any]) -> str:
    flags = [
        k.removeprefix("pooling_mode_") for k, on in settings.items() if on is True and "mode" in k
    ]
    modes = settings.get("pooling_mode", flags)
    name = modes if isinstance(modes, str) else " and ".join(modes)
    if name not in _METHODS:
        raise UnsupportedError(f"The model pools by {name!r}, which is not supported.")
    return _METHODS[name]


def _dense(settings: dict[str, Any], weights: bytes) -> Dense:
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS or settings.get("use_residual"):
        raise UnsupportedError(f"A Dense module with {settings} is not supported.")
    return Dense(weights, activation)
