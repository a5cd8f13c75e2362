"""The estimated times of one program's runs."""

import functools
from typing import NamedTuple, Protocol

from vllm_qaic.backends.protocol import Run
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.products import Product
from vllm_qaic.cost.timing import Constants, Placement, RunTime, run_time
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import Spec
from vllm_qaic.planner.records import ProgramPlan
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row


class Cost(Protocol):
    """Counts the work of a model's runs."""

    def work(self, shape: Shape, ctx_len: int, spec: Spec) -> GraphWork:
        """One run of a program that has the passes of `spec`."""


class QuickCost(NamedTuple):
    """Counts a decoder's work by the planner's formula, which needs no graph."""

    formula: ShapeCost

    @classmethod
    def of(cls, program: ProgramPlan) -> "QuickCost":
        """For this program alone."""
        return cls(ShapeCost.of(program.model, program.config).with_forms_of(program.decoder))

    def work(self, shape: Shape, ctx_len: int, spec: Spec) -> GraphWork:
        """One run of the program."""
        return self.formula.work(shape, ctx_len)


class TimedProgram:
    """Gives the time of each shape. A decoder's rows are packed as the real runner does it."""

    def __init__(
        self, program: ProgramPlan, cost: Cost, product: Product, constants: Constants
    ) -> None:
        self.plan = program
        self.spec = program.spec
        self.is_head = program.model.head is not None
        self.block = program.model.head.block if program.model.head else None
        self.placement = Placement.of(product, program.config, program.cores)
        self.constants = constants
        self._cost = cost
        self._full = functools.cache(self._empty_and_full)
        self._runs = functools.cache(self._pack)

    def times(
        self,
        rows: int,
        start: int,
        tokens: int,
        held: float,
        chunk: tuple[int, int] | None = None,
        drafts: int = 0,
    ) -> list[RunTime]:
        """The runs of `rows` alike rows, which with any chunk hold `held` tokens of context.

        `chunk` is the start and the length of a prefill row that comes after them.
        """
        runs = self._runs(rows, start, tokens, chunk, drafts)
        return [self.time(shape, share * held) for shape, share in runs]

    def block_time(self, rows: int, held: float) -> RunTime:
        """The one run in which a block draft drafts for so many rows."""
        assert self.block is not None
        steps = (s for s in self._shapes if s.sampled and s.num_logits == self.block.width)
        shape = next(shape for shape in steps if shape.batch_size >= rows)
        return self.time(shape, held / (shape.batch_size * self.spec.ctx_len))

    def time(self, shape: Shape, filled: float = 1) -> RunTime:
        """One run, in which tokens fill this share of the rows' context."""
        (weights, least, *others), full = self._full(shape)
        return RunTime(weights, least + filled * (full.kv - least), *others)

    @functools.cached_property
    def _shapes(self) -> dict[Shape, float]:
        return self.plan.cheapest_first

    def _empty_and_full(self, shape: Shape) -> list[RunTime]:
        # No request of the traffic has an adapter, so a card reads none.
        work = self._cost.work(shape, self.spec.ctx_len, self.spec)._replace(adapters=0)
        return [run_time(work, self.placement, self.constants, filled) for filled in (0, 1)]

    def _pack(
        self, rows: int, start: int, tokens: int, chunk: tuple[int, int] | None, drafts: int
    ) -> list[tuple[Shape, float]]:
        """Each run's shape, and the share of its context that one token of the rows fills."""
        spec = self.plan.decoder
        sampled = spec.find(DeviceSampler) is not None
        # A head wants only a row's last logits.
        verifies = bool(drafts) and not self.is_head
        given = [
            Row(slot, start, [0] * tokens, True, verifies, sampled=sampled, drafts=drafts)
            for slot in range(rows)
        ]
        if chunk:
            given.append(Row(rows, chunk[0], [0] * chunk[1], True))
        held = sum(row.stop for row in given)
        return [
            (run.shape, run.filled(spec.context_len(run.shape)) / held)
            for run in pack_rows(given, spec, self._shapes)[0]
            if isinstance(run, Run)
        ]
