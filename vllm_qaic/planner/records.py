"""What the planner decides, and what its rules decide by."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.device import DeviceInfo, Footprint
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec, Spec
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.settings import DRAFT, ENCODER, MAIN, Precompiled, Settings


def is_allowed(own: Pass, config: QaicConfig) -> bool:
    """Whether a program may get a pass that the user has not asked for."""
    keys = config.passes
    return type(own).__name__ not in keys.skip_passes and (own.is_shown or not keys.is_baseline)


class Facts(NamedTuple):
    """All that is known of a decoder's program before its context is chosen."""

    settings: Settings
    # This program's own. A draft's differ from the engine's.
    config: QaicConfig
    model: ModelInfo
    device: DeviceInfo
    # The most tokens that one row of a run can have.
    chunk: int
    # How many drafts it verifies.
    drafts: int = 0
    precompiled: Precompiled | None = None
    # A draft's program has none of the engine's features.
    is_draft: bool = False

    @property
    def footprint(self) -> Footprint:
        """The bytes of an element on the device."""
        return self.device.footprint(self.config.formats)

    def allows(self, own: Pass) -> bool:
        """Whether the settings let a rule add this pass."""
        return is_allowed(own, self.config)

    @property
    def cores(self) -> int:
        """Of one chip. The reference has none of its own, and takes a card's."""
        usual = PRODUCTS["pro"].cores
        return self.config.compiler.num_cores or min(self.device.cores or usual, usual)

    @property
    def chips_a_stage(self) -> int:
        """How many chips share each layer."""
        return max(1, self.config.chips.count // self.config.compiler.stages)


@dataclass(frozen=True)
class ProgramPlan:
    """One program: what to compile from which model, and the memory that it takes."""

    config: QaicConfig
    model: ModelInfo
    spec: Spec
    memory: MemoryPlan
    precompiled: Precompiled | None = None
    # Whether it runs on the same chips, or the same host, as another of the engine's programs.
    is_sharing: bool = False
    # Its part of each shared chip's cores, or 0.
    cores: int = 0
    # Lines for the start-up report, and for the log at once.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def decoder(self) -> ProgramSpec:
        """Its spec, if it is known to be a decoder's."""
        assert isinstance(self.spec, ProgramSpec)
        return self.spec

    @property
    def cheapest_first(self) -> dict[Shape, float]:
        """A decoder's shapes, with the cost model's seconds for each."""
        return ShapeCost.of(self.model, self.config).cheapest_first(self.decoder)

    def with_passes(self, *passes: Pass | None) -> "ProgramPlan":
        """A copy whose spec has these passes too."""
        return replace(self, spec=self.spec.with_passes(*passes))

    def with_warning(self, text: str) -> "ProgramPlan":
        """A copy with one more warning."""
        return replace(self, warnings=(*self.warnings, text))


@dataclass(frozen=True)
class Plan:
    """An engine's programs, and the settings that it ends up with."""

    # Without the features that have had to give way.
    settings: Settings
    device: DeviceInfo
    main: ProgramPlan
    max_model_len: int
    draft: ProgramPlan | None = None
    # None if the engine takes no media, or only vectors, or if the encoder is its main program.
    encoder: ProgramPlan | None = None
    # How many blocks vLLM may allocate.
    kv_blocks: int = 0
    # A line for the start-up report on each setting that has no effect, or has given way.
    notes: tuple[str, ...] = ()

    @property
    def spec(self) -> Spec:
        """The main program's."""
        return self.main.spec

    @property
    def chips(self) -> int:
        """How many chips its programs take together."""
        others = (own for own in (self.draft, self.encoder) if own and not own.is_sharing)
        return sum(own.config.chips.count for own in (self.main, *others))

    @property
    def all_notes(self) -> tuple[str, ...]:
        """The engine's notes, and then each program's."""
        return (*self.notes, *(note for own in self.programs.values() for note in own.notes))

    @property
    def programs(self) -> dict[str, ProgramPlan]:
        """Each program by its role, in the order in which a worker loads them."""
        by_role = {MAIN: self.main, DRAFT: self.draft, ENCODER: self.encoder}
        return {role: program for role, program in by_role.items() if program}
