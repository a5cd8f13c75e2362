"""What this host has, what is wrong with it, and how to fix that."""

import grp
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.errors import CacheError, ConfigError, explain
from vllm_qaic.store import default_store
from vllm_qaic.tools.conformance.check import Check

if TYPE_CHECKING:
    from vllm_qaic.backends.card.sdk import Sdk

_GROUP = "qaic"


def check_host(lists_patches: bool) -> list[Check]:
    """Check the plugin, the cache, the settings, and any SDK and chips."""
    plugin = _guarded("plugin", _plugin(lists_patches))
    return [*plugin, _attempt("cache", _cache), *_guarded("settings", _host())]


def run_self_test() -> list[Check]:
    """Try on the device each thing that the plugin assumes of a card."""
    return list(_guarded("self-test", _self_test()))


def run_calibration(card: str | None) -> list[Check]:
    """Time the card, and save the cost model's constants."""
    return list(_guarded("calibration", _calibrate(card)))


def _guarded(name: str, checks: Iterator[Check]) -> Iterator[Check]:
    """Yield the checks, and turn an error into a failed one so that the report goes on."""
    try:
        yield from checks
    except Exception as error:
        yield Check(name, "fail", explain(error))


def _attempt(name: str, look: Callable[[], str]) -> Check:
    try:
        return Check(name, "pass", look())
    except Exception as error:
        return Check(name, "fail", explain(error))


def _settings() -> QaicConfig:
    return parse_config(None, quantization=None, kv_cache_dtype="auto")


def _plugin(lists_patches: bool) -> Iterator[Check]:
    from vllm.platforms import current_platform

    if current_platform.device_name != "qaic":
        raise ConfigError(
            f"vLLM chose {type(current_platform).__name__}. Install vllm-qaic in vLLM's "
            "environment, and add qaic to VLLM_PLUGINS if that is set."
        )
    from vllm_qaic.patch import PATCHES, states

    yield Check("plugin", "pass", "vLLM runs on the qaic platform")
    if not any(state.broken for state in states()):
        active = sum(state.active for state in states())
        unused = f", and this vLLM needs no other of the {len(PATCHES)}" * (active < len(PATCHES))
        yield Check("patches", "pass", f"{active} are in force{unused}")
    for patch, state in zip(PATCHES, states(), strict=True):
        if state.broken:
            yield Check(
                state.name, "fail", f"{state.reason} It stops: {patch.used_by.description}."
            )
        elif lists_patches:
            detail = f"in force, as {state.reason}" if state.active else state.reason
            yield Check(state.name, "pass" if state.active else "skipped", detail)


def _cache() -> str:
    root = default_store().root
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise CacheError(f"Cannot write to {root}. Set VLLM_CACHE_ROOT to a writable folder.")
    return f"{root}, {shutil.disk_usage(nearest).free / 2**30:.0f} GiB free"


def _host() -> Iterator[Check]:
    from vllm_qaic.backends import select_backend

    config = _settings()
    yield Check("settings", "pass", " ".join(config.notes) or "the variables are valid")
    if config.device.backend == "card" or (
        config.device.backend == "auto" and config.device.sdk_dir.is_dir()
    ):
        yield from _guarded("SDK", _card(config))
    else:
        why = f"the back end is {config.device.backend}"
        yield Check(
            "SDK",
            "skipped",
            why if config.device.sdk_dir.is_dir() else f"none in {config.device.sdk_dir}",
        )

    def backend() -> str:
        chosen = select_backend(config)
        return f"{chosen.name}: {chosen.summary}"

    yield _attempt("back end", backend)


def _card(config: QaicConfig) -> Iterator[Check]:
    from vllm_qaic.backends.card.sdk import Sdk
    from vllm_qaic.tools.conformance.host_settings import open_files, python_version

    sdk = Sdk.find(config.device.sdk_dir)
    yield Check("SDK", "pass", f"{sdk.release} in {sdk.root}")
    compiler = Path(sdk.compiler[0])
    if os.access(compiler, os.X_OK):
        yield Check("compiler", "pass", str(compiler))
    else:
        advice = f"Cannot run {compiler}. Install the Apps SDK, or serve from qpc_path."
        yield Check("compiler", "skipped" if config.program.qpc_path else "fail", advice)
    runtime = _attempt("qaicrt", lambda: str(sdk.runtime().__file__))
    yield runtime
    yield python_version(has_runtime=runtime.result == "pass")
    yield _attempt("QAicApi_pb2", lambda: str(sdk.messages().__file__))
    chips = list(_guarded("chips", _chips(sdk)))
    yield from chips
    yield _group(needed=not any(check.result == "pass" for check in chips))
    yield open_files()


def _chips(sdk: "Sdk") -> Iterator[Check]:
    from vllm_qaic.backends.card.chips import GROUP_ADVICE, boards_of, list_chips
    from vllm_qaic.cost.products import cards_with
    from vllm_qaic.tools.conformance.host_settings import peer_to_peer, response_timeout

    chips = list_chips(sdk)
    if not chips:
        yield Check("chips", "fail", f"{sdk.util} lists no chip. Check the card and its driver.")
    on_its_board = {chip.id: len(board) for board in boards_of(chips) for chip in board}
    for chip in chips:
        if not chip.ready:
            yield Check(f"QID {chip.id}", "fail", f"Its status is {chip.status}. {GROUP_ADVICE}")
            continue
        detail = (
            f"{chip.hardware}, {chip.free_cores} of {chip.cores} cores and "
            f"{chip.free_memory >> 20} of {chip.memory >> 20} MB free, "
            f"{'with' if chip.multi_device else 'no'} MDP+"
        )
        if chip.hardware == "ai100" and (cards := cards_with(chip.cores, on_its_board[chip.id])):
            detail += f" ({' or '.join(card.title for card in cards.values())})"
        yield Check(f"QID {chip.id}", "pass", detail)
    ready = [chip for chip in chips if chip.ready]
    yield peer_to_peer(sdk, ready)
    yield response_timeout(ready)


def _group(needed: bool) -> Check:
    """Check that the user is in the devices' group. If a chip is usable, that is not `needed`."""
    name = f"group {_GROUP}"
    if os.geteuid() == 0:
        return Check(name, "pass", "root needs no group")
    groups = {os.getegid(), *os.getgroups()}
    if any(group.gr_name == _GROUP and group.gr_gid in groups for group in grp.getgrall()):
        return Check(name, "pass", "the user is a member")
    if not needed:
        return Check(name, "skipped", "the user is no member, but a chip is ready all the same")
    return Check(name, "fail", f"Run `sudo usermod -aG {_GROUP} $USER`, then log in again.")


def _self_test() -> Iterator[Check]:
    from vllm_qaic.tools.conformance.self_test import self_test

    yield from self_test(_settings().updated(qpc_path=None))


def _calibrate(card: str | None) -> Iterator[Check]:
    from vllm_qaic.tools.conformance.calibrate import calibrate

    yield from calibrate(_settings().updated(qpc_path=None), card)
