"""Settings that are given to an engine which they are not for: refuse them, or say so."""

from collections.abc import Iterator

from vllm_qaic.config.schema import Purpose
from vllm_qaic.config.tables import DEVICES, Scope, given
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.graph.spec import ChunkedSpec
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import Settings

_USERS = {
    Scope.CARD: "a card",
    Scope.TIMED: "the timed back end",
    Scope.REFERENCE: "the reference back end",
}


def refuse_misplaced(settings: Settings, device: DeviceInfo) -> None:
    """Raise a ConfigError for a setting that needs another one, which is not set."""
    config = settings.config
    keys = config.speculation
    if settings.task == "generate" and (names := [*given(config, Scope.POOLING)]):
        raise ConfigError(f"{names[0]} is for pooling. Remove it, or set runner='pooling'.")
    if keys.draft_settings and settings.draft is Draft.NONE:
        raise ConfigError(f"{keys.draft_settings[0]} is set, and there is no draft model.")
    if keys.acceptance_rate is not None and (device.computes or not settings.speculation):
        raise ConfigError("acceptance_rate needs speculative_config and VLLM_QAIC_BACKEND=timed.")
    if not (settings.speculation or keys.adaptive_speculation):
        raise ConfigError("adaptive_speculation is set, and there is no speculative_config.")
    if config.lora_modules and settings.task == "generate" and not settings.lora:
        raise ConfigError("lora_modules lists adapters, so set enable_lora=True.")
    if config.program.target_card and config.program.purpose is Purpose.SERVE:
        if Scope.CARD not in device.scope:
            raise ConfigError(
                f"Compiling for a card needs the Apps SDK, and the back end is {device.name}. "
                "Install it, give its folder in VLLM_QAIC_SDK_DIR, and unset VLLM_QAIC_BACKEND."
            )
        if not config.program.compile_only:
            raise ConfigError("target_card needs compile_only: an engine runs on the host's chips.")
    if config.program.qpc_path and config.program.compile_only:
        raise ConfigError("qpc_path is precompiled, so compile_only has nothing to do.")


def idle_settings(plan: Plan) -> Iterator[str]:
    """A note on the settings that the engine's task, its device or its program has no use for."""
    config = plan.settings.config
    idle = given(config, Scope.GENERATION) if plan.settings.task == "pool" else {}
    if isinstance(plan.spec, ChunkedSpec):
        idle.pop("prefill_seq_len", None)
    yield from (f"{name} has no effect on pooling" for name in idle)
    settings = plan.settings
    if settings.task == "encode":
        # One set of flags may start both this engine and its decoder's.
        shared = {
            "speculative_config": settings.speculation,
            "kv_transfer_config": settings.transfer,
            "kv_cache_memory_bytes": settings.cache.kv_cache_memory_bytes,
        }
        yield from (f"{name} has no effect on an encoder" for name in shared if shared[name])

    for_devices = {name: s for name, s in given(config, DEVICES).items() if name not in idle}
    unused = {name: scope for name, scope in for_devices.items() if not scope & plan.device.scope}
    for user, title in _USERS.items():
        if names := [name for name, scope in unused.items() if scope & user]:
            unused = {name: scope for name, scope in unused.items() if name not in names}
            yield f"only {title} makes use of {', '.join(names)}"
    for_compiler = given(config, Scope.COMPILER).items()
    too_late = [
        n for n, s in for_compiler if n not in idle and (s & plan.device.scope or not s & DEVICES)
    ]
    if plan.main.precompiled and too_late:
        yield f"qpc_path is compiled already, so these have no effect: {', '.join(too_late)}"
