"""What every back end offers. The runner knows this much of a device, and no more."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vllm_qaic.backends.memory import DeviceMemory


class Shape(NamedTuple):
    """One specialisation of a program."""

    batch_size: int
    seq_len: int


@dataclass(frozen=True)
class ProgramSpec:
    """All that turns an exported graph into one program."""

    ctx_len: int
    slots: int
    shapes: tuple[Shape, ...]
    mxfp6: bool = False
    mxint8_kv: bool = False


@dataclass(frozen=True)
class Run:
    """The int64 inputs of one run, at a compiled shape. Rows are padded on the right."""

    input_ids: np.ndarray
    position_ids: np.ndarray
    batch_index: np.ndarray
    wants_logits: bool = True

    @property
    def shape(self) -> Shape:
        return Shape(*self.input_ids.shape)

    @property
    def lengths(self) -> np.ndarray:
        """Real tokens in each row; 0 in an idle one."""
        return (self.position_ids >= 0).sum(axis=1)


class Footprint(NamedTuple):
    """Bytes that one element takes on a device."""

    matmul_weight: float
    other_weight: float
    kv: float


class Device(Protocol):
    """A loaded program, with the KV cache that it retains from run to run."""

    spec: ProgramSpec

    def run(self, runs: Sequence[Run]) -> list[np.ndarray]:
        """Do the runs in order, and give each one's float32 logits as [live rows, vocabulary].

        A run that wants no logits gives no rows. The arrays are the caller's until the next call.
        """

    def check_health(self) -> None:
        """Raise DeviceError if the device can no longer run."""

    def close(self) -> None:
        """Release the device. Closing twice is harmless."""


class Backend(Protocol):
    name: str
    # The number format of its arithmetic, for the start-up report.
    arithmetic: str

    def identity(self) -> dict[str, Any]:
        """The tools and options that shape its programs, as part of their cache key."""

    def footprint(self) -> Footprint: ...

    def memory(self) -> DeviceMemory: ...

    def compile(self, graph: Path, spec: ProgramSpec, folder: Path) -> None:
        """Fill the empty `folder` with a program."""

    def load(self, folder: Path, spec: ProgramSpec) -> Device: ...
