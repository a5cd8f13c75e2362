"""Read the YAML or JSON file that lists the models of `vllm-qaic serve`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy.documents import as_json, read_document

FORMAT_VERSION = 1
MAX_RESIDENT = 32
# These are the proxy's to set, or would name files of another product.
_NOT_FOR_A_MODEL = ("host", "port", "uds", "api_key", "served_model_name", "quant_config")
# vLLM reads these lists from one argument, as JSON.
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")


@dataclass(frozen=True)
class Catalogue:
    """The models that the switch offers."""

    # By alias: the arguments of `vllm serve`, with the model first.
    models: dict[str, list[str]]
    default: str
    # The aliases that are always loaded.
    resident: tuple[str, ...]
    # By alias: the same arguments, as the file has them.
    settings: dict[str, dict[str, Any]]

    def with_flags(self, shared: Sequence[str]) -> dict[str, list[str]]:
        """`models`, with flags that apply to each unless it has its own."""
        return {alias: [model, *shared, *own] for alias, (model, *own) in self.models.items()}


def read_catalogue(file: Path) -> Catalogue:
    """Read and check the file. Raises a ConfigError that names it."""
    try:
        return _read(read_document(file), file.parent)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file}: {error}") from None


def _read(top: object, folder: Path) -> Catalogue:
    if not (isinstance(top, dict) and isinstance(top.get("models"), dict) and top["models"]):
        raise ValueError("it needs `models`, which maps each alias to its arguments")
    if unknown := top.keys() - {"models", "default_model", "resident", "format_version"}:
        raise ValueError(
            f"{min(unknown)!r} is unknown; there are models, default_model and resident"
        )
    version = top.get("format_version", str(FORMAT_VERSION))
    if version not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
        raise ValueError(f"its format_version, {version}, is wrong or from a newer vllm-qaic")
    settings = {alias: _settings(alias, given, folder) for alias, given in top["models"].items()}
    models = {alias: _arguments(alias, own) for alias, own in settings.items()}
    default = top.get("default_model")
    if default in (None, ""):
        default = os.environ.get("MODEL") or next(iter(models))
    if isinstance(default, bool):
        raise ValueError("default_model must be text; put it in quotes")
    if not isinstance(default, str) or default not in models:
        raise ValueError(f"the default model {default!r} is not one of {', '.join(models)}")
    return Catalogue(models, str(default), _resident(top.get("resident"), [*models]), settings)


def _resident(given: object, aliases: list[str]) -> tuple[str, ...]:
    listed = given if isinstance(given, list) else [] if given is None else [given]
    for alias in listed:
        if alias not in aliases:
            raise ValueError(
                f"resident has {alias!r}. It must be a list of some of {', '.join(aliases)}"
            )
        if listed.count(alias) > 1:
            raise ValueError(f"resident has {alias} twice")
    if len(listed) > MAX_RESIDENT:
        raise ValueError(f"resident may have {MAX_RESIDENT} models at most")
    return tuple(map(str, listed))


def _settings(alias: str, given: object, folder: Path) -> dict[str, Any]:
    """One model's settings by their names. Relative paths may start from `folder`."""
    if not (alias.strip() and alias.isprintable()):
        raise ValueError(f"the alias {alias!r} must be printable text")
    if not (isinstance(given, dict) and isinstance(given.get("model"), str) and given["model"]):
        raise ValueError(f"{alias} needs `model`")
    settings = _by_name(alias, given)
    for key in ("model", "chat_template"):
        path = settings.get(key)
        if path and isinstance(path, str) and os.path.exists(folder / path):
            settings[key] = str((folder / path).absolute())
    return settings


def _arguments(alias: str, given: dict[str, Any]) -> list[str]:
    settings = dict(given)
    arguments = _words(f"{alias}'s model", [settings.pop("model")])
    for key, value in settings.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and (value != [] or key in _JSON_LISTS):
            is_several = isinstance(value, list) and key not in _JSON_LISTS
            arguments += [
                f"--{flag}",
                *_words(f"{alias}'s {key}", value if is_several else [value]),
            ]
    return arguments


def _by_name(alias: str, given: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if not re.fullmatch(r"[A-Za-z][\w.+]*", name, re.ASCII):
            raise ValueError(f"{alias} has {key!r}; give a flag's name, with no dashes before it")
        if name in _NOT_FOR_A_MODEL:
            raise ValueError(f"{alias} has {name}, which one model cannot set")
        if name in settings:
            raise ValueError(f"{alias}'s {name} is given twice")
        settings[name] = value
    return settings


def _words(owner: str, values: list[object]) -> list[str]:
    words = [str(value) if isinstance(value, str) else as_json(value) for value in values]
    for word in words:
        if word.startswith("--"):
            raise ValueError(f"{owner} is {word!r}, which would be taken for a flag")
        if re.search("[\0\ud800-\udfff]", word):
            raise ValueError(f"{owner} is {word!r}, which is not valid text")
    return words
