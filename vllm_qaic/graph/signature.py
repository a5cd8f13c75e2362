"""A program's interface as typed data: its optional inputs, and the state that it retains.

The card's runtime describes a program by its tensors' names alone. This module gives each state
its name and is the only one that reads a name back. All other code asks a `Signature`.
"""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_qaic.graph.inputs import TensorSpec

# The compiler keeps an input on the card if an output has its name with this suffix.
_RETAINED_SUFFIX = "_RetainedState"
# Ends the name of a draft head's state, where that is listed beside its target's.
HEAD_SUFFIX = ".head"


class Indexing(enum.Enum):
    """What the first and third axes of a state stand for. This decides how it can be copied."""

    # Slot and position: the KV cache. Any range of positions can be copied.
    POSITION = enum.auto()
    # Slot, and position modulo the length: the KV cache of a layer with a sliding window.
    RING = enum.auto()
    # Slot. Every token overwrites all of it, so it is copied whole and no draft can be undone.
    RECURRENT = enum.auto()
    # Slot. The host writes it once for a request, and runs only read it.
    STATIC = enum.auto()
    # LoRA index and rank. The host writes it, and any row of a run may read it.
    ADAPTER = enum.auto()
    # A state of the vendor's that the plugin does not know.
    UNKNOWN = enum.auto()


class StateKind(NamedTuple):
    """A family of retained tensors, with one for each layer or module."""

    stem: str
    indexing: Indexing

    @property
    def is_kv(self) -> bool:
        """Whether it is part of the KV cache, to which MXINT8 applies."""
        return self.indexing in (Indexing.POSITION, Indexing.RING)

    def name(self, owner: int | str) -> str:
        """The name of the tensor that belongs to a layer or a module."""
        return f"{self.stem}.{owner}"


KEY = StateKind("past_key", Indexing.POSITION)
VALUE = StateKind("past_value", Indexing.POSITION)
RING_KEY = StateKind("ring_key", Indexing.RING)
RING_VALUE = StateKind("ring_value", Indexing.RING)
CONVOLUTION = StateKind("conv_state", Indexing.RECURRENT)
RECURRENCE = StateKind("recurrent_state", Indexing.RECURRENT)
CROSS_KEY = StateKind("cross_key", Indexing.STATIC)
CROSS_VALUE = StateKind("cross_value", Indexing.STATIC)
LORA_A = StateKind("lora_a", Indexing.ADAPTER)
LORA_B = StateKind("lora_b", Indexing.ADAPTER)
_KINDS = {
    kind.stem: kind
    for kind in (
        KEY,
        VALUE,
        RING_KEY,
        RING_VALUE,
        CONVOLUTION,
        RECURRENCE,
        CROSS_KEY,
        CROSS_VALUE,
        LORA_A,
        LORA_B,
    )
}
_RING_KINDS = {KEY: RING_KEY, VALUE: RING_VALUE}
_FULL_LENGTH_KINDS = {ring: full for full, ring in _RING_KINDS.items()}
# A ring's name ends in this and its window, which its shape does not show.
_WINDOW_MARK = ".window_"


class Tensor(NamedTuple):
    """The shape and element type of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype


class StateSpec(NamedTuple):
    """A tensor that stays on the device between runs: [slots, heads, length, width]."""

    kind: StateKind
    shape: tuple[int, ...]
    dtype: np.dtype
    # The sliding window, if it is a ring.
    window: int = 0

    def slice_of(self, length: int | None = None) -> Tensor:
        """One slot's part, [heads, length, width]. Only a KV cache can be cut to a `length`."""
        _, heads, whole, width = self.shape
        is_cut = length is not None and self.kind.is_kv
        return Tensor((heads, (length or 0) if is_cut else whole, width), self.dtype)


@dataclass(frozen=True)
class Signature:
    """What a loaded program takes beside ids, positions and slots, and what it retains."""

    inputs: tuple[TensorSpec, ...]
    states: Mapping[str, StateSpec]

    @classmethod
    def read(cls, inputs: tuple[TensorSpec, ...], retained: Mapping[str, Tensor]) -> "Signature":
        """Make a signature from the retained tensors, as a runtime lists them."""
        states = {
            n: StateSpec(kind_of(n), *tensor, _window_of(n)) for n, tensor in retained.items()
        }
        return cls(inputs, states)

    def states_with(self, *indexings: Indexing) -> dict[str, StateSpec]:
        """The states that are indexed in one of these ways, by name."""
        return {n: state for n, state in self.states.items() if state.kind.indexing in indexings}


def kind_of(name: str) -> StateKind:
    """The kind of the retained tensor that has this name."""
    stem = name.partition(".")[0]
    return _KINDS.get(stem) or StateKind(stem, Indexing.UNKNOWN)


def ring_name(kind: StateKind, layer: int, window: int) -> str:
    """The name of the ring that a layer has in place of a full-length cache of this kind."""
    return f"{_RING_KINDS[kind].name(layer)}{_WINDOW_MARK}{window}"


def full_length_name(ring: str) -> str:
    """The name of the full-length cache whose place a ring takes."""
    layer = ring.partition(_WINDOW_MARK)[0].partition(".")[2]
    return _FULL_LENGTH_KINDS[kind_of(ring)].name(layer)


def _window_of(name: str) -> int:
    window = name.partition(_WINDOW_MARK)[2]
    return int(window) if window.isdecimal() else 0


def retained_output(state: str) -> str:
    """The name of the output that becomes the input `state` of the next run."""
    return state + _RETAINED_SUFFIX


def retained_states(outputs: Collection[str | None]) -> dict[str, StateKind]:
    """The states that a graph with these outputs retains, by the names of their inputs."""
    retained = (name for name in map(str, outputs) if name.endswith(_RETAINED_SUFFIX))
    states = (name.removesuffix(_RETAINED_SUFFIX) for name in retained)
    return {state: kind_of(state) for state in states}
