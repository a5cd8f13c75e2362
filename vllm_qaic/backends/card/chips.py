"""The host's chips, as qaic-util reports them, and the choice among them."""

import itertools
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.config.visible_devices import VARIABLE
from vllm_qaic.errors import ChipsTakenError, DeviceError

_QUERY_SECONDS = 30
_SIMULATE = "To run with no card, set VLLM_QAIC_BACKEND=sim."
GROUP_ADVICE = "A chip also shows an error to a user who is not in the group `qaic`."


@dataclass(frozen=True)
class Chip:
    """One device in qaic-util's report. Memory is in bytes."""

    id: int
    status: str
    cores: int
    free_cores: int
    memory: int
    free_memory: int
    board: str
    # Whether it can run its share of a program for several chips.
    multi_device: bool
    hardware: str
    # None where the report has no such line.
    celsius: float | None = field(default=None, compare=False)
    watts: float | None = field(default=None, compare=False)
    board_watts: float | None = field(default=None, compare=False)

    @property
    def ready(self) -> bool:
        """Whether the SDK reports the chip as working."""
        return self.status == "Ready"

    @property
    def idle(self) -> bool:
        """Whether the chip works, and no program uses any of its cores."""
        return self.ready and self.free_cores == self.cores

    def __str__(self) -> str:
        state = f"{self.free_cores} of {self.cores} cores free" if self.ready else self.status
        return f"QID {self.id} ({state})"


def list_chips(sdk: Sdk) -> list[Chip]:
    """Ask qaic-util for the host's chips.

    It is another process, so no driver is loaded into one that vLLM is about to fork.
    """
    try:
        done = _ask(sdk, "-q")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceError(f"Cannot list the chips: {error}. {_SIMULATE}") from None
    chips = parse_chips(done.stdout)
    if done.returncode and not chips:
        words = (done.stderr or done.stdout).strip()
        raise DeviceError(f"{sdk.util} -q ended with code {done.returncode}: {words}. {_SIMULATE}")
    return chips


def peer_to_peer_marks(sdk: Sdk) -> set[str]:
    """Which of P2P+ and P2P- the report on PCIe links has. Its layout is not published."""
    try:
        done = _ask(sdk, "-r", "-v")
        done.check_returncode()
    except (OSError, subprocess.SubprocessError):
        raise DeviceError(f"`{sdk.util} -r -v` failed. It may need root.") from None
    return set(re.findall(r"\bP2P[+-](?!\w)", done.stdout))


def _ask(sdk: Sdk, *flags: str) -> subprocess.CompletedProcess[str]:
    environ = {name: value for name, value in os.environ.items() if name != VARIABLE}
    return subprocess.run(
        [sdk.util, *flags],
        capture_output=True,
        errors="replace",
        timeout=_QUERY_SECONDS,
        env=environ,
    )


def parse_chips(report: str) -> list[Chip]:
    """Read the output of `qaic-util -q`."""
    parts = re.split(r"^\s*QID\s+(\d+)\s*$", report, flags=re.MULTILINE)[1:]
    return [_chip(int(qid), text) for qid, text in zip(parts[::2], parts[1::2], strict=True)]


def _chip(qid: int, text: str) -> Chip:
    pairs = (line.partition(":") for line in text.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in pairs}

    def number(key: str) -> int:
        digits = re.match(r"\d+", fields.get(key, ""))
        return int(digits[0]) if digits else 0

    def reading(key: str) -> float | None:
        found = re.match(r"-?\d+(\.\d+)?", fields.get(key, ""))
        return float(found[0]) if found else None

    def size(key: str) -> int:
        return number(key) * (2**10 if fields.get(key, "").endswith("KB") else 2**20)

    return Chip(
        id=qid,
        status=fields.get("Status", "Unknown"),
        cores=number("Nsp Total"),
        free_cores=number("Nsp Free"),
        memory=size("Dram Total"),
        free_memory=size("Dram Free"),
        board=fields.get("Board serial", ""),
        multi_device="MDP+" in fields.get("Device Capabilities", ""),
        hardware="ai200" if "AIC200" in fields.get("FW IMAGE_VARIANT", "") else "ai100",
        celsius=reading("SoC temperature(degree C)"),
        watts=reading("SOC power(Watts)"),
        board_watts=reading("Board power(Watts)"),
    )


def boards_of(chips: Sequence[Chip]) -> list[list[Chip]]:
    """The chips of each card. One that gives no serial number counts as a card of its own."""
    boards: dict[str | int, list[Chip]] = {}
    for chip in chips:
        boards.setdefault(chip.board or chip.id, []).append(chip)
    return list(boards.values())


def named_chips(chips: Sequence[Chip], group: Sequence[int], together: int = 0) -> list[Chip]:
    """The chips of a device_group. Raises a DeviceError if one cannot be used.

    They need not be idle: programs may share a chip's cores. `together` is how many of them one
    program takes, if not all.
    """
    by_id = {chip.id: chip for chip in chips}
    for qid in group:
        if qid not in by_id:
            raise DeviceError(f"device_group names QID {qid}, but {_inventory(chips)}.")
        if not by_id[qid].ready:
            raise DeviceError(
                f"device_group names {by_id[qid]}, which is not ready. {GROUP_ADVICE}"
            )
        if (together or len(group)) > 1 and not by_id[qid].multi_device:
            raise DeviceError(f"QID {qid} lacks MDP+, which a program for several chips needs.")
    return [by_id[qid] for qid in group]


def idle_chips(chips: Sequence[Chip], count: int) -> list[Chip]:
    """Choose `count` idle chips, from one board if it can: those talk to each other fastest."""
    idle = [chip for chip in chips if chip.idle and (count == 1 or chip.multi_device)]
    if len(idle) < count:
        kind = "idle chip" if count == 1 else "idle chips with MDP+"
        advice = "" if all(chip.ready for chip in chips) else f" {GROUP_ADVICE}"
        raise ChipsTakenError(
            f"The SDK is installed and {count} {kind} must be there, but {_inventory(chips)}."
            f"{advice} To share a chip, name it in device_group. {_SIMULATE}"
        )
    boards = (list(board) for _, board in itertools.groupby(idle, lambda chip: chip.board))
    return next((board for board in boards if len(board) >= count), idle)[:count]


def _inventory(chips: Sequence[Chip]) -> str:
    return f"the host has {', '.join(map(str, chips)) or 'no chip'}"
