"""Read an engine's settings for LoRA, and make the validator of its adapters."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import AdapterError, ConfigError
from vllm_qaic.features.lora.peft import read_config
from vllm_qaic.features.lora.rule import adapter_widths
from vllm_qaic.features.lora.validator import AdapterValidator, BuiltInValidator, locate
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import LoraSettings

if TYPE_CHECKING:
    from vllm.config import LoRAConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

BUILT_IN_FILE = "adaptername_to_id.json"


def spell_out_lora_modules(args: "EngineArgs", config: QaicConfig) -> None:
    """Rewrite `lora_modules` as plain dicts, because vLLM hashes additional_config as JSON."""
    if isinstance(args.additional_config, dict) and args.additional_config.get("lora_modules"):
        modules = [{"name": name, "path": path} for name, path in config.lora_modules]
        args.additional_config = args.additional_config | {"lora_modules": modules}


def read_lora(given: "LoRAConfig | None", config: QaicConfig) -> LoraSettings | None:
    """vLLM's settings, with the highest rank of the adapters that are listed."""
    if given is None:
        return None
    listed = max((_rank_of(*module) for module in config.lora_modules), default=0)
    targets = tuple(given.target_modules or ())
    return LoraSettings(given.max_loras, given.max_lora_rank, targets, listed)


def make_validator(model: str, plan: Plan) -> AdapterValidator | BuiltInValidator | None:
    """Make the engine's validator, and check `lora_modules` with it. None if LoRA is off."""
    settings = plan.settings
    config = settings.config
    if settings.lora is None or (adapters := plan.spec.find(Adapters)) is None:
        return None
    validator: AdapterValidator | BuiltInValidator
    if plan.main.precompiled and not adapters.max_loras:
        validator = BuiltInValidator(_built_in_ids(plan.main.precompiled.folder))
    else:
        widths = adapter_widths(plan.main.model, adapters)
        has_encoder = bool(settings.media and settings.media.modalities)
        validator = AdapterValidator(model, widths, adapters.rank, has_encoder)
    if config.lora_modules:
        logger.info("lora_modules are checked. A server offers only those in --lora-modules.")
    for name, path in config.lora_modules:
        validator.validate(name, path)
    return validator


def _rank_of(name: str, path: str) -> int:
    try:
        config = read_config(locate(path))
        return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
    except (AdapterError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise AdapterError(f"lora_modules: {name!r} in {path} is refused: {error}.") from None


def _built_in_ids(program: Path) -> Mapping[str, int]:
    """The LoRA index of each adapter that the vendor's tools compiled into a program, by name."""
    file = program / BUILT_IN_FILE
    try:
        ids = {str(name): int(id_) for name, id_ in json.loads(file.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"The program has built-in adapters, so it needs {file}: {error}"
        ) from None
    if sorted(ids.values()) != list(range(1, len(ids) + 1)):
        raise ConfigError(f"{file} must number its adapters from 1, with no gap.")
    return ids
