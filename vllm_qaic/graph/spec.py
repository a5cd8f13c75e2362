"""What to make of an exported graph: a program's sizes, shapes, number formats and passes."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import onnx_ir as ir

from vllm_qaic.config.schema import Formats
from vllm_qaic.graph import names
from vllm_qaic.graph.attention.lowering import lower_attention
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.experts import lower_experts
from vllm_qaic.graph.inputs import TensorSpec
from vllm_qaic.graph.ops.functions import add_functions
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.shape import Shape

_P = TypeVar("_P", bound=Pass)


class _Spec:
    """What the specs of all programs have in common."""

    shapes: tuple[Shape, ...]
    passes: tuple[Pass, ...]

    def find(self, kind: type[_P]) -> _P | None:
        """Its pass of this class, if it has one."""
        return self._by_class.get(kind)

    @cached_property
    def _by_class(self) -> dict[type, Any]:
        return {type(own): own for own in self.passes}

    def with_passes(self, *passes: Pass | None) -> Self:
        """A copy with these passes too. Each replaces any of its class, and None is left out."""
        by_class = self._by_class | {type(new): new for new in passes if new}
        ordered = sorted(by_class.values(), key=lambda own: (own.phase, type(own).__name__))
        return dataclasses.replace(self, passes=tuple(ordered))  # type: ignore[type-var]

    def apply(self, model: ir.Model) -> None:
        """Turn an exported graph into this program's: apply the passes, and lower the markers."""
        for own in self.passes:
            own.apply(model)
        editor = Editor(model, "attention")
        lower_attention(editor)
        lower_experts(model)
        add_functions(model)
        editor.finish()

    def symbols(self, shape: Shape) -> dict[str, int]:
        """The graph's symbolic dimensions in one specialisation."""
        return {
            names.BATCH_SIZE: shape.batch_size,
            names.SEQ_LEN: shape.seq_len,
            names.TAG: 1 + self.shapes.index(shape),
        }

    def specialisations(self) -> list[dict[str, int]]:
        """The graph's symbolic dimensions for each shape."""
        return [self.symbols(shape) for shape in self.shapes]

    def to_json(self) -> dict[str, Any]:
        """Its fields, as the cache key and program.json have them."""
        return dataclasses.asdict(self) | {  # type: ignore[call-overload]
            "kind": type(self).__name__,
            "shapes": [shape._asdict() for shape in self.shapes],
            "passes": [own.to_json() for own in self.passes],
        }


@dataclass(frozen=True)
class ProgramSpec(_Spec):
    """A decoder's program."""

    ctx_len: int
    slots: int
    shapes: tuple[Shape, ...]
    formats: Formats = Formats()
    passes: tuple[Pass, ...] = ()
    # How many tokens it embeds, if its output has another width.
    input_vocab: int = 0
    task: ClassVar[str] = "generate"

    @property
    def chunk(self) -> int:
        """The most tokens that one row of a run can have."""
        return max(shape.seq_len for shape in self.shapes)

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The program's optional inputs."""
        return tuple(given for own in self.passes for given in own.inputs())

    def input(self, name: str) -> TensorSpec | None:
        """The optional input that has this name, if the program has it."""
        return next((given for given in self.inputs if given.name == name), None)

    def context_len(self, shape: Shape) -> int:
        """How many positions attention covers at one shape."""
        return shape.context or self.ctx_len

    def symbols(self, shape: Shape) -> dict[str, int]:
        """The graph's symbolic dimensions in one specialisation."""
        symbols = super().symbols(shape) | {
            names.NUM_LOGITS: shape.num_logits,
            names.CTX_LEN: self.ctx_len,
            names.FULL_BATCH_SIZE: self.slots,
        }
        for own in self.passes:
            symbols |= own.symbols(shape)
        return symbols


@dataclass(frozen=True)
class ChunkedSpec(ProgramSpec):
    """A decoder's program for pooling, whose `logits` are the last layer's hidden states."""

    task: ClassVar[str] = "embed"

    @property
    def every_token(self) -> bool:
        """Whether it can give each token's hidden state, and not only the last one's."""
        return any(shape.num_logits > 1 for shape in self.shapes)


@dataclass(frozen=True)
class EncoderSpec(_Spec):
    """A program with no state, whose runs each give one tensor."""

    task: str
    shapes: tuple[Shape, ...]
    formats: Formats = Formats()
    passes: tuple[Pass, ...] = ()

    @property
    def ctx_len(self) -> int:
        """The most tokens that one input can have."""
        return max(shape.seq_len for shape in self.shapes)

    @property
    def slots(self) -> int:
        """The most inputs that one run can have."""
        return max(shape.batch_size for shape in self.shapes)


Spec = ProgramSpec | EncoderSpec
