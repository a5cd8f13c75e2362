"""LoRA's share of an engine's plan."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import AdapterSpec, Backend
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import AdapterError, ConfigError, UnsupportedError
from vllm_qaic.features.lora.peft import read_config
from vllm_qaic.features.lora.validator import AdapterValidator, BuiltInValidator, locate
from vllm_qaic.models.size import projections
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

BUILT_IN_FILE = "adaptername_to_id.json"
_REUSING_LAYERS = ("hrm_text", "zamba2")
MAX_LORAS = 256


def spell_out_lora_modules(args: "EngineArgs", config: QaicConfig) -> None:
    """Rewrite `lora_modules` as plain dicts, because vLLM hashes additional_config as JSON."""
    if isinstance(args.additional_config, dict) and args.additional_config.get("lora_modules"):
        modules = [{"name": name, "path": path} for name, path in config.lora_modules]
        args.additional_config = args.additional_config | {"lora_modules": modules}


def plan_adapters(vllm_config: "VllmConfig", config: QaicConfig) -> AdapterSpec | None:
    """Choose how many adapters the program holds, their rank, and the modules that they adapt.

    None if LoRA is off.
    """
    lora = vllm_config.lora_config
    if lora is None:
        if config.lora_modules:
            raise ConfigError("lora_modules lists adapters, so set enable_lora=True.")
        return None
    if lora.max_loras > MAX_LORAS:
        raise ConfigError(f"max_loras={lora.max_loras} is above {MAX_LORAS}, the limit.")
    if (kind := vllm_config.model_config.hf_config.model_type) in _REUSING_LAYERS:
        raise ConfigError(
            f"{kind} runs one layer in several places, so enable_lora is not supported. Remove "
            "it, and merge the adapter into the checkpoint."
        )
    kinds = {_kind(name) for name in projections(vllm_config.model_config.hf_config)}
    if unknown := sorted(set(lora.target_modules or ()) - kinds):
        raise ConfigError(
            f"lora_target_modules has {unknown[0]!r}. Choose from {', '.join(sorted(kinds))}."
        )
    # Scripts for the vendor's plugin list their adapters, and leave max_lora_rank alone.
    rank = max([lora.max_lora_rank, *(_rank_of(*module) for module in config.lora_modules)])
    return AdapterSpec(lora.max_loras, rank, tuple(sorted(lora.target_modules or kinds)))


def adapter_widths(hf_config: PreTrainedConfig, spec: AdapterSpec) -> dict[str, tuple[int, int]]:
    """The input and output width of each module that can be adapted."""
    widths = projections(hf_config)
    return {name: pair for name, pair in widths.items() if _kind(name) in spec.kinds}


def adapter_elements(hf_config: PreTrainedConfig, spec: AdapterSpec) -> int:
    """How many numbers the device holds for all the adapters, the zeros of index 0 included."""
    widths = sum(map(sum, adapter_widths(hf_config, spec).values()))
    return (spec.max_loras + 1) * spec.rank * widths


def check_precompiled_adapters(
    vllm_config: "VllmConfig", config: QaicConfig, spec: AdapterSpec | None
) -> None:
    """Raise unless the program in qpc_path has room for the adapters that the engine asks for."""
    lora = vllm_config.lora_config
    if lora and not spec:
        raise mismatch(config, "enable_lora", "no adapters")
    if lora and spec and 0 < spec.rank < lora.max_lora_rank:
        raise mismatch(config, f"max_lora_rank={lora.max_lora_rank}", f"{spec.rank}")


def make_validator(
    vllm_config: "VllmConfig", config: QaicConfig, spec: AdapterSpec | None, backend: Backend
) -> AdapterValidator | BuiltInValidator | None:
    """Make the engine's validator, and check `lora_modules` with it. None if LoRA is off."""
    if spec and spec.max_loras and not backend.can_transfer:
        raise UnsupportedError(
            "enable_lora writes adapters to the card: install SDK 1.22 or newer."
        )
    if vllm_config.lora_config is None or spec is None:
        return None
    validator: AdapterValidator | BuiltInValidator
    if config.qpc_path and not spec.max_loras:
        validator = BuiltInValidator(_built_in_ids(config.qpc_path))
    else:
        model = vllm_config.model_config
        widths = adapter_widths(model.hf_config, spec)
        multimodal = model.multimodal_config
        has_encoder = bool(multimodal) and any(
            map(multimodal.get_limit_per_prompt, ("image", "video"))
        )
        validator = AdapterValidator(model.model, widths, spec.rank, has_encoder)
    if config.lora_modules:
        logger.info("lora_modules are checked. A server offers only those in --lora-modules.")
    for name, path in config.lora_modules:
        validator.validate(name, path)
    return validator


def _kind(module: str) -> str:
    return module.rpartition(".")[2]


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
