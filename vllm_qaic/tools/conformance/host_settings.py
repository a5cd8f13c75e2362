"""Doctor's checks of what the SDK asks of its host. They report, and change nothing."""

import resource
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_qaic.backends.card.chips import Chip, boards_of, peer_to_peer_marks
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.errors import DeviceError
from vllm_qaic.tools.conformance.check import Check

TIMEOUT_FILE = Path("/sys/module/qaic/parameters/control_resp_timeout_s")
TIMEOUT_SECONDS = 2600
OPEN_FILES = 1048576
NEWEST_PYTHON = (3, 12)


def python_version(has_runtime: bool) -> Check:
    """Check that the SDK's bindings support this Python.

    `has_runtime` says that qaicrt was imported, which a later SDK may allow on any Python.
    """
    name = "Python"
    ours = ".".join(map(str, sys.version_info[:2]))
    newest = ".".join(map(str, NEWEST_PYTHON))
    if has_runtime or sys.version_info[:2] <= NEWEST_PYTHON:
        return Check(name, "pass", ours)
    advice = f"Install the plugin in an environment with Python {newest}."
    return Check(
        name, "fail", f"This is {ours}, and qaicrt is built for {newest} at most. {advice}"
    )


def open_files() -> Check:
    """Check the limit on open files. A low one is no failure, as it is usual."""
    name = "open files"
    soft, hard = (
        sys.maxsize if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft >= OPEN_FILES:
        return Check(name, "pass", f"the limit is at least {OPEN_FILES}")
    fix = f"run `ulimit -n {OPEN_FILES}`"
    if hard < OPEN_FILES:
        fix = (
            f"set nofile to {OPEN_FILES} in /etc/security/limits.conf, or give Docker "
            f"`--ulimit nofile={OPEN_FILES}`"
        )
    return Check(name, "skipped", f"The limit is {soft}. If a large program does not load, {fix}.")


def response_timeout(chips: Sequence[Chip]) -> Check:
    """Check that the driver waits long enough for a program on several chips."""
    name = "response timeout"
    if len(chips) < 2:
        return Check(name, "skipped", "only a program for several chips needs it")
    fix = (
        f"Several chips need {TIMEOUT_SECONDS} s: after each boot, run "
        f"`echo {TIMEOUT_SECONDS} | sudo tee {TIMEOUT_FILE}` on the host."
    )
    try:
        seconds = int(TIMEOUT_FILE.read_text())
    except (OSError, ValueError):
        return Check(name, "skipped", f"It cannot be read here. {fix}")
    if seconds < TIMEOUT_SECONDS:
        return Check(name, "fail", f"It is {seconds} s. {fix}")
    return Check(name, "pass", f"{seconds} s")


def peer_to_peer(sdk: Sdk, chips: Sequence[Chip]) -> Check:
    """Check that PCIe peer-to-peer transfers are on between the chips of an Ultra card."""
    name = "PCIe peer-to-peer"
    ultras = [board for board in boards_of(chips) if len(board) > 1]
    if not ultras:
        return Check(name, "skipped", "only several chips of an Ultra need it")
    scopes = (" ".join(f"-d {chip.id}" for chip in board) for board in ultras)
    commands = " and ".join(f"`sudo {sdk.util} -a {scope}`" for scope in scopes)
    fix = (
        f"To switch it on for a program on several chips, run {commands} on bare metal, not in a "
        "VM or a container. That lowers the PCIe isolation between devices."
    )
    try:
        marks = peer_to_peer_marks(sdk)
    except DeviceError as error:
        return Check(name, "skipped", f"{error} {fix}")
    if marks == {"P2P+"}:
        return Check(name, "pass", "P2P+")
    if marks == {"P2P-"}:
        return Check(name, "fail", f"It is off. {fix}")
    # Links between two cards may be off while those within each are on.
    seen = "both P2P+ and P2P-" if marks else "neither P2P+ nor P2P-"
    return Check(name, "skipped", f"`{sdk.util} -r -v` shows {seen}. {fix}")
