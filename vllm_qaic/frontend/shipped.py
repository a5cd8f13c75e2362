"""Save an engine's arguments with its programs, and fill them in when that folder is the model."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub

from vllm_qaic.config import tables
from vllm_qaic.config.parse import keys_in, with_top_key
from vllm_qaic.config.schema import Purpose
from vllm_qaic.errors import CheckpointError, ConfigError
from vllm_qaic.frontend.arguments import purpose_of, settings_of
from vllm_qaic.frontend.command_line import flags_for
from vllm_qaic.frontend.defaults import default_of, is_default
from vllm_qaic.model_files import download
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import DRAFT
from vllm_qaic.program.shipped import record
from vllm_qaic.program.shipped.record import SERVE_FILE, Shipped, read_shipped

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

_SPECULATION = dict(spec_method="method", spec_model="model", spec_tokens="num_speculative_tokens")
# These say where the model was, so only another compile needs them.
SOURCES = ("revision", "tokenizer", "tokenizer_revision", "hf_config_path", "load_format")

_NOT_AGAIN = ("additional_config", "hf_token", "download_dir")


def record_of(given: "EngineArgs", config: "VllmConfig") -> Shipped:
    """For arguments as the user gave them, and the config that they have led to."""
    plan: Plan = config.qaic_plan
    arguments = _set_among(given, record.ARGUMENTS)
    if pooler := arguments.get("pooler_config"):
        arguments["pooler_config"] = _set_among(pooler, [*vars(pooler)])
    if plan.settings.speculation:
        flags = {_SPECULATION[k]: v for k, v in _set_among(given, [*_SPECULATION]).items()}
        arguments["speculative_config"] = flags | arguments.get("speculative_config", {})
    if (chips := plan.device.chips(plan.main.config.chips)) > 1:
        arguments["tensor_parallel_size"] = chips // given.pipeline_parallel_size
    typed = {
        tables.OVERRIDES: _with_variables(keys_in(given.additional_config, tables.OVERRIDES)),
        tables.DRAFT_OVERRIDES: keys_in(given.additional_config, tables.DRAFT_OVERRIDES),
    }
    typed = {level: own for level, own in typed.items() if own}
    source = arguments | _set_among(given, [*SOURCES, "trust_remote_code"])
    source |= {"additional_config": typed} if typed else {}
    keys = {
        level: {k: v for k, v in own.items() if k in record.KEYS} for level, own in typed.items()
    }
    if plan.device.hardware:
        shares = (own.cores for own in plan.programs.values() if own.is_sharing)
        cores = sum(shares) or plan.main.config.compiler.num_cores or plan.device.cores
        keys.setdefault(tables.OVERRIDES, {})["max_cores"] = cores
    if speculation := arguments.get("speculative_config"):
        kept = {k: v for k, v in speculation.items() if k not in ("model", "revision")}
        arguments["speculative_config"] = kept | {"method": config.speculative_config.method}
    return Shipped(record.FORMAT_VERSION, [given.model, *flags_for(source)], arguments, keys)


def unsaved(given: "EngineArgs", plain: "EngineArgs") -> list[str]:
    """The flags that a folder does not keep. `plain` is what the same parser makes of none."""
    kept = {*record.ARGUMENTS, *SOURCES, *_SPECULATION, *_NOT_AGAIN}
    names = (field.name for field in dataclasses.fields(given) if field.name not in kept)
    return flags_for({name: True for name in names if getattr(given, name) != getattr(plain, name)})


def fill_shipped(args: "EngineArgs") -> bool:
    """Whether the model is a folder that `compile` wrote. Its arguments fill in those left out."""
    folder = _folder_of(args)
    if not (folder and (shipped := read_shipped(folder))):
        return False
    if settings_of(args).program.compile_only:
        raise ConfigError(f"{args.model} is compiled already. Its source is {shipped.source[0]}.")
    given = _set_among(args, [*record.ARGUMENTS, *_SPECULATION])
    for name, value in shipped.arguments.items():
        if name == "pooler_config":
            from vllm.config import PoolerConfig

            value = PoolerConfig(**value)
        if name == "speculative_config":
            has_own = (folder / DRAFT).is_dir() and value.get("method") != "mtp"
            value = value | {"model": str(folder / DRAFT) if has_own else None}
            value = None if given.keys() & _SPECULATION else value
        if name not in given:
            setattr(args, name, value)
    keys = {tables.OVERRIDES: {}, **shipped.keys}
    if purpose_of(args) is not Purpose.SIZING:
        keys[tables.OVERRIDES] = keys[tables.OVERRIDES] | {"qpc_path": str(folder)}
    for level, saved in keys.items():
        own = keys_in(args.additional_config, level)
        args.additional_config = with_top_key(args.additional_config, level, _merged(saved, own))
    return True


def _field_of(name: str) -> str:
    """The setting that a key or a variable gives. One may have several names."""
    return getattr(tables.ROWS.get(name), "field", name)


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    taken = {*map(_field_of, over)}
    return {key: value for key, value in under.items() if _field_of(key) not in taken} | over


def _with_variables(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys, with one for each of the plugin's variables that stands for a key."""
    names = {_field_of(key): key for key in reversed(tables.OVERRIDE_KEYS)}
    variables = {
        names[_field_of(name)]: value
        for name, value in os.environ.items()
        if name.startswith("VLLM_QAIC_") and value.strip() and _field_of(name) in names
    }
    return _merged(keys, variables)


def _folder_of(args: "EngineArgs") -> Path | None:
    """The model's folder, or the snapshot of a repository that has a serve.json."""
    model = str(args.model)
    if Path(model).exists():
        return Path(model).absolute()
    try:
        file = download(model, SERVE_FILE, args.revision, args.hf_token, args.download_dir)
    except CheckpointError:
        # The fetch of config.json comes next, and has the words for any fault of the hub.
        return None
    if file and purpose_of(args) is not Purpose.SIZING:
        commit = file.parent.name
        huggingface_hub.snapshot_download(
            model, revision=commit, token=args.hf_token, cache_dir=args.download_dir
        )
    return file and file.parent


def _set_among(config: Any, names: list[str]) -> dict[str, Any]:  # noqa: ANN401
    """Those of a dataclass's fields that are not at their defaults."""
    found = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        # Where None leaves the choice to the engine, False is a choice.
        is_off = value is False and default_of(field) is None
        if field.name in names and (is_off or not is_default(field, value)):
            found[field.name] = value
    return found
