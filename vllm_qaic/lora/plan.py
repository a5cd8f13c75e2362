"""LoRA's share of an engine's plan."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import AdapterSpec
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import AdapterError, ConfigError
from vllm_qaic.lora.peft import read_config
from vllm_qaic.lora.validator import AdapterDoor, BuiltInDoor, locate
from vllm_qaic.models.architectures import projections

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

BUILT_IN_FILE = "adaptername_to_id.json"
MAX_PLACES = 256


def design_adapters(vllm_config: "VllmConfig", config: QaicConfig) -> AdapterSpec | None:
    lora = vllm_config.lora_config
    if lora is None:
        if config.lora_modules:
            raise ConfigError("lora_modules lists adapters, so set enable_lora=True.")
        return None
    if lora.max_loras > MAX_PLACES:
        raise ConfigError(f"max_loras={lora.max_loras} is above {MAX_PLACES}, the limit.")
    kinds = {_kind(name) for name in projections(vllm_config.model_config.hf_config)}
    if unknown := sorted(set(lora.target_modules or ()) - kinds):
        raise ConfigError(
            f"lora_target_modules has {unknown[0]!r}. Choose from {', '.join(sorted(kinds))}."
        )
    # Scripts for the vendor's plugin list their adapters, and leave max_lora_rank alone.
    rank = max([lora.max_lora_rank, *(_rank_of(*module) for module in config.lora_modules)])
    return AdapterSpec(lora.max_loras, rank, tuple(sorted(lora.target_modules or kinds)))


def adapter_widths(vllm_config: "VllmConfig", spec: AdapterSpec) -> dict[str, tuple[int, int]]:
    widths = projections(vllm_config.model_config.hf_config)
    return {name: pair for name, pair in widths.items() if _kind(name) in spec.kinds}


def open_door(
    vllm_config: "VllmConfig", config: QaicConfig, spec: AdapterSpec | None
) -> AdapterDoor | BuiltInDoor | None:
    if vllm_config.lora_config is None or spec is None:
        return None
    door: AdapterDoor | BuiltInDoor
    if config.qpc_path and not spec.places:
        door = BuiltInDoor(_built_in_ids(config.qpc_path))
    else:
        widths = adapter_widths(vllm_config, spec)
        model = vllm_config.model_config
        media = model.multimodal_config
        has_encoder = bool(media and media.get_limit_per_prompt("image"))
        door = AdapterDoor(model.model, widths, spec.rank, has_encoder)
    if config.lora_modules:
        logger.info("lora_modules are checked. A server offers only those in --lora-modules.")
    for name, path in config.lora_modules:
        door.admit(name, path)
    return door


def _kind(module: str) -> str:
    return module.rpartition(".")[2]


def _rank_of(name: str, path: str) -> int:
    try:
        config = read_config(locate(path))
        return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
    except (AdapterError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise AdapterError(f"lora_modules: {name!r} in {path} is refused: {error}.") from None


def _built_in_ids(program: Path) -> Mapping[str, int]:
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
