"""vllm-qaic doctor: what this host has, what is wrong with it, and how to fix that."""

import argparse
import dataclasses
import grp
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.cli.cache import default_store
from vllm_qaic.cli.output import Check, Report, Subparsers, add_command, table
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.config.tables import CARDS, VARIABLES
from vllm_qaic.errors import CacheError, ConfigError, explain

if TYPE_CHECKING:
    from vllm_qaic.backends.card.sdk import Sdk

_PACKAGES = "vllm-qaic vllm torch transformers onnx onnx-ir onnxscript onnxruntime numpy protobuf"
_GROUP = "qaic"


def add_parser(commands: Subparsers) -> None:
    """Add `doctor` and its flags."""
    parser = add_command(commands, "doctor", run, "check this host, and say what to fix")
    parser.add_argument("--patches", action="store_true", help="list each patch, and its purpose")
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also compile and run a tiny model, and try what the plugin assumes of a card",
    )
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="also time small programs on the card, and save constants for `plan`",
    )
    parser.add_argument(
        "--card", choices=CARDS, help="the product to calibrate, if its chips do not tell"
    )


def run(args: argparse.Namespace) -> Report:
    """Report the versions, the variables, the host's checks and any tests on the card."""
    if args.card and not args.calibrate:
        raise ConfigError("--card is for --calibrate. Add that, or remove --card.")
    versions = {"python": platform.python_version(), "system": platform.platform()}
    versions |= {name: _version(name) for name in _PACKAGES.split()}
    variables = {n: os.environ[n] for n in (*VARIABLES, "VLLM_PLUGINS") if n in os.environ}
    checks = [*_guarded("plugin", _plugin(args.patches)), _attempt("cache", _cache)]
    checks += _guarded("settings", _host())
    tests = list(_guarded("self-test", _self_test())) if args.self_test else []
    timings = list(_guarded("calibration", _calibrate(args.card))) if args.calibrate else []
    failed = [check.name for check in checks + tests + timings if check.result == "fail"]

    sections: dict[str, list[Any]] = {
        "Versions": list(versions.items()),
        "Variables": list(variables.items()),
        "Checks": _rows(checks),
        "Self-test": _rows(tests),
        "Calibration": _rows(timings),
    }
    parts = [f"{title}\n{table(rows)}" for title, rows in sections.items() if rows]
    parts.append(f"Failed: {'; '.join(failed)}." if failed else "No problem was found.")
    data = {
        "ok": not failed,
        "versions": versions,
        "variables": variables,
        "checks": [check._asdict() for check in checks],
        "self_test": [check._asdict() for check in tests] if args.self_test else None,
        "calibration": [check._asdict() for check in timings] if args.calibrate else None,
    }
    return Report(data, "\n\n".join(parts), ok=not failed)


def _rows(checks: list[Check]) -> list[tuple[str, ...]]:
    return [("FAIL" if c.result == "fail" else c.result, c.name, c.detail) for c in checks]


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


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
    if config.backend == "card" or (config.backend == "auto" and config.sdk_dir.is_dir()):
        yield from _guarded("SDK", _card(config))
    else:
        why = f"the back end is {config.backend}"
        yield Check(
            "SDK", "skipped", why if config.sdk_dir.is_dir() else f"none in {config.sdk_dir}"
        )

    def backend() -> str:
        chosen = select_backend(config)
        return f"{chosen.name}: {chosen.summary}"

    yield _attempt("back end", backend)


def _card(config: QaicConfig) -> Iterator[Check]:
    from vllm_qaic.backends.card.sdk import Sdk
    from vllm_qaic.tools.conformance.host_settings import open_files, python_version

    sdk = Sdk.find(config.sdk_dir)
    yield Check("SDK", "pass", f"{sdk.release} in {sdk.root}")
    compiler = Path(sdk.compiler[0])
    if os.access(compiler, os.X_OK):
        yield Check("compiler", "pass", str(compiler))
    else:
        advice = f"Cannot run {compiler}. Install the Apps SDK, or serve from qpc_path."
        yield Check("compiler", "skipped" if config.qpc_path else "fail", advice)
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

    yield from self_test(dataclasses.replace(_settings(), qpc_path=None))


def _calibrate(card: str | None) -> Iterator[Check]:
    from vllm_qaic.tools.conformance.calibrate import calibrate

    yield from calibrate(dataclasses.replace(_settings(), qpc_path=None), card)
