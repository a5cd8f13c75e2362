"""What every back end offers. The runner knows this much of a device, and no more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.graph import names
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import Signature
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir

# The inputs of one run of an encoder, by name, at a compiled shape.
Batch = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Run:
    """The inputs of one run of a decoder, at a compiled shape.

    Ids and positions are int64 [batch, tokens], padded on the right. Slots are int64 [batch, 1].
    """

    input_ids: np.ndarray
    position_ids: np.ndarray
    batch_index: np.ndarray
    shape: Shape
    wants_logits: bool = True
    # The program's other inputs, each with an entry for every row, or for every token.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def last_positions(self) -> np.ndarray:
        """The positions of the rows that end a sequence, and so may get logits."""
        return self.position_ids[-self.shape.sequences :]

    def filled(self, context_len: int) -> float:
        """The share of its rows' context that holds tokens once it has run."""
        newest = self.last_positions.max(axis=1)
        return float((newest + 1).mean()) / context_len

    @cached_property
    def lengths(self) -> np.ndarray:
        """Real tokens in each row; 0 in an idle one."""
        return (self.position_ids >= 0).sum(axis=1)

    @cached_property
    def live_rows(self) -> dict[int, tuple[int, int, int]]:
        """By each row that is not idle: its slot, its first position and its count of tokens."""
        rows = enumerate(zip(self.batch_index.tolist(), self.position_ids.tolist(), strict=True))
        return {
            row: (slot, positions[0], len(positions) - positions.count(names.PADDING))
            for row, ((slot,), positions) in rows
            if positions[0] >= 0
        }


@dataclass(frozen=True)
class Transfer:
    """A copy of a slice of one slot's state to the device, or from it.

    Each array is [heads, tokens, width], of the type and width that its state has in the device's
    signature. Only the device that filled an array knows what the elements mean.
    """

    slot: int
    start: int
    arrays: Mapping[str, np.ndarray]
    upload: bool
    # Where each token of the slice is in the arrays. None: they are the slice itself.
    slot_mapping: np.ndarray | None = None

    def index(self) -> tuple[slice, slice | np.ndarray]:
        """The index of the slice's tokens in each of `arrays`."""
        return slice(None), slice(None) if self.slot_mapping is None else self.slot_mapping

    def length(self, name: str) -> int:
        """How many positions of the state `name` are copied."""
        return self.arrays[name].shape[1] if self.slot_mapping is None else len(self.slot_mapping)

    def apply(self, state: Mapping[str, np.ndarray]) -> None:
        """Do the copy, for a device whose retained state is in the host's memory."""
        for name, array in self.arrays.items():
            part = state[name][self.slot, :, self.start : self.start + self.length(name)]
            if self.upload:
                part[...] = array[self.index()]
            else:
                array[self.index()] = part


Work = Run | Transfer


class Result(NamedTuple):
    """A run's outputs, with an entry for each real token that gets logits."""

    # float32 [tokens, vocabulary]
    logits: np.ndarray
    # What the program's sampler chose, if it has one.
    tokens: np.ndarray
    # float32 [tokens, width], if the program gives them: for every real token, logits or not.
    hidden: np.ndarray | None = None


class Loaded(Protocol):
    """A program that is loaded on a device."""

    def check_health(self) -> None:
        """Raise DeviceError if the device can no longer run."""

    def close(self) -> None:
        """Release the device. Closing twice is harmless."""


class Encoder(Loaded, Protocol):
    """A loaded program that retains no state."""

    spec: EncoderSpec

    def run(self, batches: Sequence[Batch]) -> list[np.ndarray]:
        """Run each batch, and give its output in float32. The padding's entries mean nothing."""


class Device(Loaded, Protocol):
    """A loaded program, with the state that it retains from run to run."""

    spec: ProgramSpec
    signature: Signature
    # Why it takes no Transfer, if it takes none.
    transfer_fault: str | None = None
    # With paged KV: [slots, blocks]. Work uses them as they are when it is submitted.
    block_tables: np.ndarray | None = None

    def submit(self, work: Sequence[Work]) -> None:
        """Queue work, to be done in order. This waits only while the queue is full."""

    def collect(self, runs: int) -> list[Result]:
        """Wait for the oldest `runs` Runs, and for the Transfers before the next.

        The arrays are the caller's until it next submits work.
        """

    def run(self, work: Sequence[Work]) -> list[np.ndarray]:
        """Do the work now, and give each Run's logits."""
        self.submit(work)
        results = self.collect(sum(isinstance(item, Run) for item in work))
        return [result.logits for result in results]


class Backend(Protocol):
    """Compiles exported graphs into programs, and loads those."""

    name: str
    # The number format of its arithmetic, for the start-up report.
    arithmetic: str
    # How many chips a program is divided among.
    chips: int
    # Which of this host's replicas it serves. The worker sets it.
    replica: int = 0

    @property
    def summary(self) -> str:
        """What runs its programs, for the start-up report."""

    def identity(self) -> dict[str, JSON]:
        """The tools and options that shape its programs, as part of their cache key."""

    def info(self) -> DeviceInfo:
        """What the planner must know of its device."""

    def memory(self) -> DeviceMemory:
        """The device's total and free memory."""

    def share(self, cores: int, host: "Backend | None") -> None:
        """Run beside another of the engine's programs, on so many of each chip's cores.

        `host` is the main program's back end, unless this is.
        """

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Fill the empty `folder` with a program. This may change `model`."""

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Load a decoder's program. `transfers` is False if the caller will submit no Transfer."""

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Load a program that retains no state."""
