"""Time a plan's small copy on the card, and work out the whole model's speed from that."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from vllm_qaic.backends.protocol import Device
from vllm_qaic.cost.timing import RunTime
from vllm_qaic.graph.shape import Shape
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.program.card_trial.attempt import Outcome, attempt
from vllm_qaic.program.card_trial.copies import Copy, copy_of
from vllm_qaic.program.card_trial.verdicts import key_of
from vllm_qaic.program.programs import open_backend
from vllm_qaic.store import Store, hash_json
from vllm_qaic.tools.conformance.timing import run_seconds
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.program_cost import ProgramCost
from vllm_qaic.tools.sizing.timed_program import TimedProgram

# Noise must not leave the layers with no time at all.
_LEAST_SHARE_OF_LAYERS = 0.05
# All shapes are timed so many times over, which shows how steady the host is.
_ROUNDS = 3


class OutOfTime(Exception):
    """A compile has been stopped, because the search must end."""


class Bench:
    """For one engine and its traffic. Each outcome is kept in `journal`, for a later run too."""

    def __init__(self, estimator: Estimator, clients: int, journal: Path, store: Store) -> None:
        self._estimator = estimator
        self._vllm_config = estimator.run.vllm_config
        self._clients = clients
        self._journal = journal
        self._store = store
        self._outcomes: dict[str, Outcome] = {}
        # It is only a saving, so one that cannot be read starts afresh.
        with contextlib.suppress(OSError, ValueError):
            self._outcomes = msgspec.json.decode(journal.read_bytes(), type=dict[str, Outcome])
        self._costs: dict[str, ProgramCost] = {}
        # For each graph and layout: how many times its copy's time each shape takes in the model.
        self._growths: dict[object, list[float]] = {}

    def estimate(self, plan: Plan) -> Estimate:
        """By the cost model alone."""
        return self._estimator.estimate(plan, self._clients)

    def outcome(self, plan: Plan, seconds: float | None = None, layers: int = 1) -> Outcome:
        """Of a copy with so many layers or more. Raises OutOfTime if it needs over `seconds`."""
        key = hash_json([key_of(self._vllm_config, plan, MAIN, open_backend(plan.main)), layers])
        if key not in self._outcomes:
            copy = self._copy(plan, layers)
            config = copy.program.config
            limit = min(config.device.compile_timeout_s, seconds or math.inf)
            limited = dataclasses.replace(
                copy.program, config=config.updated(compile_timeout_s=limit)
            )
            backend = open_backend(limited)
            started = time.monotonic()
            outcome = attempt(copy, backend, self._store, _time_shapes)
            if outcome.failure and seconds and time.monotonic() - started >= seconds:
                raise OutOfTime
            self._outcomes[key] = outcome
            draft = self._journal.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(self._outcomes))
            draft.replace(self._journal)
        return self._outcomes[key]

    def seconds(self, plan: Plan, layers: int = 1) -> list[float]:
        """The least time of each of the copy's shapes. A busy host only adds to it."""
        return [min(times) for times in self._times(plan, layers)]

    def noise(self, plan: Plan) -> float:
        """The share by which a typical shape's time has varied between the rounds."""
        return statistics.median(max(times) / min(times) - 1 for times in self._times(plan, 1))

    def _times(self, plan: Plan, layers: int) -> list[tuple[float, ...]]:
        seconds = self.outcome(plan, None, layers).seconds
        return [seconds[at : at + _ROUNDS] for at in range(0, len(seconds), _ROUNDS)]

    def failure(self, plan: Plan, seconds: float | None) -> str | None:
        """Time all that `speed` needs. Raises OutOfTime if a compile takes over `seconds`."""
        if failure := self.outcome(plan, seconds).failure:
            return failure
        # Candidates that differ only in the compiler's flags share one deeper copy.
        if _layout(plan) not in self._growths:
            layers = 2 * self._copy(plan).layers
            if failure := self.outcome(plan, seconds, layers).failure:
                return failure
            self._growths[_layout(plan)] = [*self._growth(plan, layers)]
        return None

    def speed(self, plan: Plan) -> Estimate:
        """The whole model's, for a plan that has no `failure`."""
        pairs = zip(self.seconds(plan), self._growths[_layout(plan)], strict=True)
        timed = _MeasuredProgram(self._estimator, plan, [time * growth for time, growth in pairs])
        return self._estimator.estimate(plan, self._clients, timed)

    def _growth(self, plan: Plan, layers: int) -> Iterator[float]:
        """Draw a line through the times of two depths, against the cost model's, for each shape."""
        whole = _estimated(self._estimator, plan.main, self._estimator.cost(plan))
        for first, second, less, more, full in zip(
            self.seconds(plan),
            self.seconds(plan, layers),
            self._work(self._copy(plan)),
            self._work(self._copy(plan, layers)),
            whole,
            strict=True,
        ):
            slope = (second - first) / (more - less) if more > less else first / less
            slope = max(slope, _LEAST_SHARE_OF_LAYERS * first / less)
            yield 1 + slope * max(0, full - less) / first

    def _copy(self, plan: Plan, layers: int = 1) -> Copy:
        return copy_of(self._vllm_config, plan, MAIN, layers)

    def _work(self, copy: Copy) -> list[float]:
        config = copy.checkpoint.config
        if (key := config.to_json_string()) not in self._costs:
            self._costs[key] = ProgramCost(config)
        return _estimated(self._estimator, copy.program, self._costs[key])


def _layout(plan: Plan) -> object:
    return plan.spec, plan.main.config.compiler.stages


def _estimated(estimator: Estimator, program: ProgramPlan, cost: ProgramCost) -> list[float]:
    """The cost model's seconds for each of a program's shapes."""
    timed = TimedProgram(program, cost, estimator.run.product, estimator.constants)
    return [sum(timed.time(shape)) for shape in timed.spec.shapes]


def _time_shapes(device: Device) -> Iterator[float]:
    rounds = [[run_seconds(device, shape) for shape in device.spec.shapes] for _ in range(_ROUNDS)]
    return (seconds for times in zip(*rounds, strict=True) for seconds in times)


class _MeasuredProgram(TimedProgram):
    """A full run of each shape takes the given time, and an emptier one less, as estimated."""

    def __init__(self, estimator: Estimator, plan: Plan, seconds: Sequence[float]) -> None:
        cost = estimator.cost(plan)
        super().__init__(plan.main, cost, estimator.run.product, estimator.constants)
        triples = zip(
            self.spec.shapes, seconds, _estimated(estimator, plan.main, cost), strict=True
        )
        self._scales = {shape: given / estimated for shape, given, estimated in triples}

    def time(self, shape: Shape, filled: float = 1) -> RunTime:
        return super().time(shape, filled).scaled(self._scales[shape])
