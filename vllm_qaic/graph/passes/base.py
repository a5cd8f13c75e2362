"""What every pass has in common."""

import dataclasses
import enum
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import onnx_ir as ir

from vllm_qaic.graph.inputs import TensorSpec
from vllm_qaic.graph.shape import Shape


class Phase(enum.IntEnum):
    """When a pass runs. The passes of one phase work in any order."""

    INPUTS = enum.auto()
    OUTPUTS = enum.auto()
    FEATURES = enum.auto()
    FORMS = enum.auto()
    LANES = enum.auto()
    WEIGHTS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Pass(ABC):
    """One change to an exported graph.

    Its name, its fields and its revision are in the cache key and in program.json.
    """

    # Raise it whenever `apply` gives another graph than before.
    revision: ClassVar[int] = 1
    phase: ClassVar[Phase] = Phase.FEATURES
    # Where somebody has published a card's run of its pattern, or None if nobody has.
    shown: ClassVar[str | None]
    # What it spells that neither the vendor's graphs nor the SDK's table has: "MatMul ranks 2 4".
    unprecedented: ClassVar[tuple[str, ...]] = ()
    # If so, it is left out of a graph that has no weights, and is only measured.
    reads_weights: ClassVar[bool] = False

    @property
    def is_shown(self) -> bool:
        """Whether a card has shown the pattern that it makes with these fields."""
        return self.shown is not None

    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that each run must then fill."""
        return ()

    def symbols(self, shape: Shape) -> dict[str, int]:
        """The sizes of the symbolic dimensions that it adds, at one shape."""
        return {}

    @abstractmethod
    def apply(self, model: ir.Model) -> None:
        """Change the model in place. Attention and experts are still markers."""

    def to_json(self) -> dict[str, Any]:
        """Its name, revision and fields."""
        return {"name": type(self).__name__, "revision": self.revision, **dataclasses.asdict(self)}
