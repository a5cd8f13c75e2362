"""Refuse a program that this host cannot load, with the command that builds one which it can."""

import shlex
from pathlib import Path

from packaging.version import Version

from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.products import cards_with
from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.settings import Precompiled
from vllm_qaic.program.shipped.record import read_shipped


def require_backend(folder: Path, wanted: str, found: str) -> None:
    """Raise a ConfigError unless the two back ends are the same."""
    if wanted != found:
        raise ConfigError(
            f"The program in {folder} is for the {wanted} back end, and the engine has {found}. "
            f"Set VLLM_QAIC_BACKEND={wanted}, or compile it again here: {_command(folder)}"
        )


def require_target(program: Precompiled, device: DeviceInfo) -> None:
    """Raise a ConfigError if the host's chips or its SDK cannot load the program."""
    if not ((target := program.target) and device.chip_ids):
        return
    if target.hardware != device.hardware:
        fault = f"is for {target.hardware} chips, and these are {device.hardware}"
    elif target.cores > device.cores:
        fault = f"takes {target.cores} cores of a chip, and this engine has {device.cores}"
    # Nobody has published the rule. A runtime is taken to load its own series, and earlier ones.
    elif Version(target.sdk).release[:2] > Version(device.sdk).release[:2]:
        fault = f"is from SDK {target.sdk}, which is newer than this host's {device.sdk}"
    else:
        return
    cards = ["ai200"] if device.hardware == "ai200" else [*cards_with(device.cores, 1)]
    flags = ["--card", cards[0]] if cards else []
    variable = "" if cards else f"VLLM_QAIC_MAX_CORES={device.cores} "
    raise ConfigError(
        f"The program in {program.folder} {fault}. Compile it again, with SDK {device.sdk}: "
        f"{variable}{_command(program.folder, *flags)}"
    )


def _command(folder: Path, *flags: str) -> str:
    shipped = read_shipped(folder)
    source = shipped.source if shipped else ["MODEL"]
    return shlex.join(["vllm-qaic", "compile", *source, *flags, "-o", "NEW_FOLDER"])
