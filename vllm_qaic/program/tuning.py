"""The settings that `vllm-qaic tune` has found best for a model on a card, and their file."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import msgspec

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.parse import parse_config
from vllm_qaic.config.tables import COMPILER_ARGS, FLAG, OVERRIDES, Scope
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.errors import ConfigError
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import Settings
from vllm_qaic.store import hash_json

FORMAT_VERSION = 1
# The keys of override_qaic_config that the file may have. None changes what a program computes.
TUNABLE = (
    "expert_form",
    "skip_passes",
    "mixed_batches",
    "prefill_seq_len",
    "stages",
    "mos",
    "mdts_mos",
    "aic_enable_depth_first",
    COMPILER_ARGS,
)


class Tuning(msgspec.Struct, forbid_unknown_fields=True):
    """What the file holds."""

    format_version: int
    sdk: str
    settings: dict[str, object]


def tuning_file(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Path:
    """Models of one family and size share it, on as many such chips and in the same formats."""
    import vllm.envs

    config = settings.config
    size = model.size.numbers()
    # This counts an image encoder, if the engine has one.
    del size["other_weights"]
    formats = dataclasses.asdict(config.formats) | {"four_bit": bool(model.stored.four_bit)}
    digest = hash_json([size, formats, device.cores, config.compiler.num_cores])[:12]
    name = f"{model.family}-{config.chips.count}-chips-{digest}.json"
    return Path(vllm.envs.VLLM_CONFIG_ROOT) / "qaic" / "tuning" / name


def save_tuning(file: Path, keys: Mapping[str, object], sdk: str) -> None:
    """Write the file, which appears whole or not at all."""
    fields = {"format_version": FORMAT_VERSION, "sdk": sdk, "settings": dict(keys)}
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    draft.replace(file)


def with_tuned(settings: Settings, keys: Mapping[str, object]) -> Settings:
    """The settings with these keys of override_qaic_config, but for those that the user has set."""
    tuned = _parse(keys)
    config = settings.config
    given = config.explicit | ({"prefill_seq_len"} if settings.threshold else set())
    flags = [pair for pair in tuned.compiler.extra_args if FLAG + pair[0] not in given]
    fields = {
        name: tuned.value(name)
        for name in tuned.explicit - _parse({}).explicit - given
        if not name.startswith(FLAG) and config.value(name) == QaicConfig().value(name)
    }
    if "skip_passes" not in given:
        # The trial may have left some out.
        skipped = {*config.passes.skip_passes, *tuned.passes.skip_passes}
        fields["skip_passes"] = tuple(sorted(skipped))
    return settings.with_keys(**fields, extra_args=(*config.compiler.extra_args, *flags))


def tuned_plan(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    """The plan with the settings that `tune` has saved, if there are any and they suit it."""
    config = settings.config
    # The engines that exchange KV must agree on their programs, wherever each was tuned.
    is_new = settings.task == "generate" and not (settings.precompiled or settings.transfer)
    is_wanted = config.device.use_tuning and not config.passes.is_baseline
    if not (is_new and is_wanted and device.scope & (Scope.CARD | Scope.TIMED)):
        return plan(settings, model, device)
    if not (file := tuning_file(settings, model, device)).exists():
        return plan(settings, model, device)
    saved = read_tuning(file)
    if device.sdk not in ("", saved.sdk):
        note = f"{file} is for SDK {saved.sdk}, so it is not used. Run `vllm-qaic tune` again"
        return _noted(plan(settings, model, device), note)
    try:
        result = plan(with_tuned(settings, saved.settings), model, device)
    except ConfigError as error:
        note = f"{file} is not used: {str(error).removesuffix('.')}"
        return _noted(plan(settings, model, device), note)
    return _noted(
        result, f"the keys that are not set come from {file}: {json.dumps(saved.settings)}"
    )


def _noted(result: Plan, note: str) -> Plan:
    return dataclasses.replace(result, notes=(*result.notes, note))


def _parse(keys: Mapping[str, object]) -> QaicConfig:
    return parse_config({OVERRIDES: keys}, quantization=None, kv_cache_dtype="auto", environ={})


def read_tuning(file: Path) -> Tuning:
    """Raises a ConfigError for a file that this release would not have written."""
    try:
        fields = json.loads(file.read_bytes())
        if fields["format_version"] != FORMAT_VERSION:
            raise ValueError("it is from another release of vllm-qaic")
        saved = msgspec.convert(fields, Tuning)
        if others := saved.settings.keys() - TUNABLE:
            raise ValueError(f"{min(others)} is not one of {', '.join(TUNABLE)}")
        _parse(saved.settings)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"Cannot read {file}: {error!r}. Remove it, or run `vllm-qaic tune` again."
        ) from None
    return saved
