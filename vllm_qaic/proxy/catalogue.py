"""The file that lists the models."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vllm_qaic.errors import ConfigError

FORMAT_VERSION = 1
_MAX_BYTES = 2**20
# These belong to the address, or would name files of another product.
_NOT_FOR_A_MODEL = ("host", "port", "uds", "api_key", "served_model_name", "quant_config")


@dataclass(frozen=True)
class Catalogue:
    # By alias: the arguments of `vllm serve`, with the model first.
    models: dict[str, list[str]]
    default: str


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"{repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


def read_catalogue(file: Path) -> Catalogue:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
        data = file.read_bytes()
        # JSON may hold tabs, which YAML forbids.
        top = json.loads(data) if file.suffix.lower() == ".json" else yaml.load(data, _Loader)
        return _read(top, file.parent)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{file}: {error}") from None


def _read(top: Any, folder: Path) -> Catalogue:
    if not (isinstance(top, dict) and isinstance(top.get("models"), dict) and top["models"]):
        raise ValueError("it needs `models`, which maps each alias to its arguments")
    if unknown := top.keys() - {"models", "default_model", "format_version"}:
        raise ValueError(f"{unknown.pop()!r} is unknown; there are models and default_model")
    if top.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError("its format_version is from a newer vllm-qaic")
    models = {alias: _arguments(alias, given, folder) for alias, given in top["models"].items()}
    default = top.get("default_model") or os.environ.get("MODEL") or next(iter(models))
    if not isinstance(default, str) or default not in models:
        raise ValueError(f"the default model {default!r} is not one of {', '.join(models)}")
    return Catalogue(models, default)


def _arguments(alias: Any, given: Any, folder: Path) -> list[str]:
    if not isinstance(alias, str):
        raise ValueError(f"the alias {alias!r} must be text; put it in quotes")
    if not isinstance(given, dict) or not isinstance(given.get("model"), str):
        raise ValueError(f"{alias} needs `model`")
    settings = {str(key).replace("-", "_"): value for key, value in given.items()}
    for key in ("model", "chat_template"):
        if isinstance(path := settings.get(key), str) and os.path.exists(folder / path):
            settings[key] = str((folder / path).absolute())
    arguments = [settings.pop("model")]
    for key, value in settings.items():
        flag = key.replace("_", "-")
        if key in _NOT_FOR_A_MODEL:
            raise ValueError(f"{alias} has {key}, which one model cannot set")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            arguments += [
                f"--{flag}",
                *(json.dumps(v) if isinstance(v, dict) else str(v) for v in items),
            ]
    return arguments
