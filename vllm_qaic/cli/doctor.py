"""vllm-qaic doctor: what this host has, what is wrong with it, and how to fix that."""

import argparse
import os
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from vllm_qaic.cli.output import Report, Subparsers, add_command, table
from vllm_qaic.config.tables import TIMED_CARDS, VARIABLES
from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.conformance import doctor
from vllm_qaic.tools.conformance.check import Check

_PACKAGES = "vllm-qaic vllm torch transformers onnx onnx-ir onnxscript onnxruntime numpy protobuf"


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
        "--card", choices=TIMED_CARDS, help="the product to calibrate, if its chips do not tell"
    )


def run(args: argparse.Namespace) -> Report:
    """Report the versions, the variables, the host's checks and any tests on the card."""
    if args.card and not args.calibrate:
        raise ConfigError("--card is for --calibrate. Add that, or remove --card.")
    versions = {"python": platform.python_version(), "system": platform.platform()}
    versions |= {name: _version(name) for name in _PACKAGES.split()}
    variables = {n: os.environ[n] for n in (*VARIABLES, "VLLM_PLUGINS") if n in os.environ}
    checks = doctor.check_host(args.patches)
    tests = doctor.run_self_test() if args.self_test else []
    timings = doctor.run_calibration(args.card) if args.calibrate else []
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
