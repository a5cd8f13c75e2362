"""What every back end offers. The runner knows this much of a device, and no more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.graph import inputs, names
from vllm_qaic.graph.inputs import TensorSpec
from vllm_qaic.graph.passes.blocked_attention import BlockSpec
from vllm_qaic.graph.passes.experts import ExpertSpec
from vllm_qaic.graph.passes.hidden_states import HiddenSpec
from vllm_qaic.graph.signature import Signature
from vllm_qaic.graph.state.pages import PageSpec
from vllm_qaic.graph.state.rings import RingSpec
from vllm_qaic.store import JSON

if TYPE_CHECKING:
    import onnx_ir as ir


class Shape(NamedTuple):
    """One specialisation of a program."""

    batch_size: int
    seq_len: int
    # The tokens of a row that get logits: its last, or all `seq_len` of them.
    num_logits: int = 1
    # The positions that attention covers (the compute context length). 0: all of them.
    context: int = 0
    # Only the device's own choice of token comes back, and one logit in place of them all.
    sampled: bool = False
    # Above 1 in a mixed batch: so many of the first rows are the tokens of one prefill chunk.
    chunk_rows: int = 1

    @property
    def sequences(self) -> int:
        """How many sequences one run can hold. Each gets logits."""
        return self.batch_size - self.chunk_rows + 1

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of `input_ids`."""
        return self.batch_size, self.seq_len

    @property
    def cost(self) -> tuple[int, ...]:
        """A key that sorts shapes by the work that a card does for them."""
        return self.batch_size * self.seq_len, self.context, self.num_logits, not self.sampled


class SamplerSpec(NamedTuple):
    """A sampler that is part of the program."""

    vocab_size: int
    max_top_k: int
    # Whether it takes a grammar's mask.
    guided: bool = False
    # Whether it can also draw from the whole vocabulary.
    without_top_k: bool = False


class AdapterSpec(NamedTuple):
    """A program's capacity for LoRA adapters. With `max_loras` 0, its adapters are built in."""

    max_loras: int = 0
    rank: int = 0
    # The last parts of the names of the modules that can be adapted.
    kinds: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProgramSpec:
    """The sizes and options with which a decoder's exported graph is compiled."""

    ctx_len: int
    slots: int
    shapes: tuple[Shape, ...]
    mxfp6: bool = False
    mxint8_kv: bool = False
    sampler: SamplerSpec | None = None
    adapters: AdapterSpec | None = None
    # The names and widths of the inputs that have an entry for every token.
    token_inputs: tuple[tuple[str, int], ...] = ()
    # Each of these is for one pass. `planner/rules/` chooses them.
    experts: ExpertSpec | None = None
    rings: RingSpec | None = None
    attention_blocks: BlockSpec | None = None
    pages: PageSpec | None = None
    kv_copies: int = 1
    # Whether the compiler gets each layer as a call of one function.
    subfunctions: bool = False
    hidden: HiddenSpec | None = None
    # How many tokens it embeds, if its logits have another width.
    input_vocab: int = 0
    # Whether its matmuls correct the MXFP6 rounding of their loudest channels.
    refined: bool = False
    task: ClassVar[str] = "generate"

    @property
    def chunk(self) -> int:
        """The most tokens that one row of a run can have."""
        return max(shape.seq_len for shape in self.shapes)

    @cached_property
    def mixes(self) -> bool:
        """Whether a run can hold a prefill chunk and decode rows together."""
        return any(shape.chunk_rows > 1 for shape in self.shapes)

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The program's optional inputs."""
        return (
            *([inputs.LORA_IDS] if self.adapters else []),
            *([self.pages.table(self.ctx_len)] if self.pages else []),
            *(inputs.sampler_inputs(*self.sampler) if self.sampler else ()),
            *(inputs.token_input(name, width) for name, width in self.token_inputs),
        )

    def context_len(self, shape: Shape) -> int:
        """How many positions attention covers at one shape."""
        return shape.context or self.ctx_len

    def symbols(self, shape: Shape) -> dict[str, int]:
        """The graph's symbolic dimensions in one specialisation."""
        symbols = {
            names.BATCH_SIZE: shape.batch_size,
            names.SEQ_LEN: shape.seq_len,
            names.NUM_LOGITS: shape.num_logits,
            names.CTX_LEN: self.ctx_len,
            names.FULL_BATCH_SIZE: self.slots,
            names.TAG: 1 + self.shapes.index(shape),
        }
        if shape.context:
            symbols[names.CONTEXT] = shape.context
        if self.mixes:
            symbols[names.CHUNK_ROWS] = shape.chunk_rows
            symbols[names.LOGITS_ROWS] = shape.sequences
        if self.sampler:
            symbols[names.HOST_LOGITS] = 1 if shape.sampled else 2
            symbols[names.LOGITS_WIDTH] = 1 if shape.sampled else self.sampler.vocab_size
        return symbols


@dataclass(frozen=True)
class ChunkedSpec(ProgramSpec):
    """A decoder's program for pooling, whose `logits` are the last layer's hidden states."""

    # The width of its output does not tell this.
    vocab_size: int = 0
    task: ClassVar[str] = "embed"
    pooling: ClassVar[None] = None

    @property
    def every_token(self) -> bool:
        """Whether it can give each token's hidden state, and not only the last one's."""
        return any(shape.num_logits > 1 for shape in self.shapes)


@dataclass(frozen=True)
class EncoderSpec:
    """The sizes and options of a program with no state, whose runs each give one tensor."""

    task: str
    shapes: tuple[Shape, ...]
    mxfp6: bool = False
    subfunctions: ClassVar[bool] = False
    refined: ClassVar[bool] = False
    # How the graph makes one vector of each row. None: every token's vector comes back.
    pooling: str | None = None

    @property
    def ctx_len(self) -> int:
        """The most tokens that one input can have."""
        return max(shape.seq_len for shape in self.shapes)

    @property
    def slots(self) -> int:
        """The most inputs that one run can have."""
        return max(shape.batch_size for shape in self.shapes)

    def symbols(self, shape: Shape) -> dict[str, int]:
        """The graph's symbolic dimensions in one specialisation."""
        return {
            names.BATCH_SIZE: shape.batch_size,
            names.SEQ_LEN: shape.seq_len,
            names.TAG: 1 + self.shapes.index(shape),
        }


Spec = ProgramSpec | EncoderSpec


def specialisations(spec: Spec) -> list[dict[str, int]]:
    """The values of the graph's symbols, for each compiled shape."""
    return [spec.symbols(shape) for shape in spec.shapes]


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
    wants_logits: bool = True
    num_logits: int = 1
    context: int = 0
    sampled: bool = False
    # The program's other inputs, each with an entry for every row, or for every token.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)
    # In a mixed batch, the chunk's rows come first and are padded at their start.
    chunk_rows: int = 1

    @property
    def shape(self) -> Shape:
        """The specialisation that takes this run."""
        rows, length = self.input_ids.shape
        return Shape(rows, length, self.num_logits, self.context, self.sampled, self.chunk_rows)

    def filled(self, context_len: int) -> float:
        """The share of its rows' context that holds tokens once it has run."""
        newest = self.position_ids[self.chunk_rows - 1 :].max(axis=1)
        return float((newest + 1).mean()) / context_len

    @cached_property
    def lengths(self) -> np.ndarray:
        """Real tokens in each row; 0 in an idle one."""
        return (self.position_ids >= 0).sum(axis=1)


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


class Footprint(NamedTuple):
    """Bytes that one element takes on a device."""

    matmul_weight: float
    other_weight: float
    kv: float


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
    # Whether its devices can take a Transfer. A loaded one may still have a `transfer_fault`.
    can_transfer: bool
    # False if it only keeps time, and so needs no weights and holds no state.
    computes: bool
    # Which of this host's replicas it serves. The worker sets it.
    replica: int = 0

    @property
    def summary(self) -> str:
        """What runs its programs, for the start-up report."""

    def identity(self) -> dict[str, JSON]:
        """The tools and options that shape its programs, as part of their cache key."""

    def footprint(self) -> Footprint:
        """The bytes that a weight and an element of KV cache take on its device."""

    def memory(self) -> DeviceMemory:
        """The device's total and free memory."""

    def share_with(self, guest: "Backend", parts: int = 2) -> bool:
        """Make room for another of an engine's programs. False if that has chips of its own.

        Unless num_cores says otherwise, it gets one in `parts` of the cores.
        """

    def compile(self, model: "ir.Model", spec: Spec, folder: Path) -> None:
        """Fill the empty `folder` with a program. This may change `model`."""

    def load(self, folder: Path, spec: ProgramSpec, transfers: bool = True) -> Device:
        """Load a decoder's program. `transfers` is False if the caller will submit no Transfer."""

    def load_encoder(self, folder: Path, spec: EncoderSpec) -> Encoder:
        """Load a program that retains no state."""
