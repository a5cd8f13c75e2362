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
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.program.card_trial.attempt import Outcome, attempt
from vllm_qaic.program.card_trial.copies import Copy, copy_of
from vllm_qaic.program.card_trial.verdicts import key_of
from vllm_qaic.program.programs import open_backend
from vllm_qaic.store import Store, hash_json
from vllm_qaic.tools.conformance.timing import run_seconds
from vllm_qaic.tools.sizing.estimate import Estimate, TimedProgram
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.program_cost import ProgramCost

# Noise must not leave the layers with no time at all.
_LEAST_SHARE_OF_LAYERS = 0.05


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
        # What a run takes whatever its layers. The copy's own time would overstate it for each.
        self._overhead = estimator.constants.run_s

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

    def measure_overhead(self, plan: Plan) -> None:
        """Find it from a second, deeper copy: it is the time of a copy with no work."""
        shallow = self._copy(plan)
        layers = 2 * shallow.checkpoint.config.get_text_config().num_hidden_layers
        deep = self._copy(plan, layers)
        works = zip(self._work(shallow), self._work(deep), strict=True)
        times = zip(
            self.outcome(plan).seconds, self.outcome(plan, None, layers).seconds, strict=False
        )
        overheads = [
            (first * more - second * less) / (more - less)
            for (less, more), (first, second) in zip(works, times, strict=False)
            if more > less
        ]
        if overheads:
            self._overhead = max(0, statistics.median(overheads))

    def speed(self, plan: Plan) -> Estimate:
        """The whole model's, with each shape's estimate scaled as the card has timed its copy."""
        seconds = self.outcome(plan).seconds
        overhead = min(self._overhead, (1 - _LEAST_SHARE_OF_LAYERS) * min(seconds))
        pairs = zip(seconds, self._work(self._copy(plan)), strict=True)
        scales = [(measured - overhead) / estimated for measured, estimated in pairs]
        timed = _ScaledProgram(self._estimator, plan, scales, overhead)
        return self._estimator.estimate(plan, self._clients, timed)

    def _copy(self, plan: Plan, layers: int = 1) -> Copy:
        return copy_of(plan.main, self._vllm_config.model_config.hf_config, layers)

    def _work(self, copy: Copy) -> list[float]:
        """The cost model's seconds for each of the copy's shapes, without the overhead."""
        config = copy.checkpoint.config
        if (key := config.to_json_string()) not in self._costs:
            self._costs[key] = ProgramCost(config)
        constants = self._estimator.constants._replace(run_s=0)
        timed = TimedProgram(copy.program, self._costs[key], self._estimator.run.product, constants)
        return [sum(timed.time(shape)) for shape in timed.spec.shapes]


def _time_shapes(device: Device) -> Iterator[float]:
    return (run_seconds(device, shape) for shape in device.spec.shapes)


class _ScaledProgram(TimedProgram):
    def __init__(
        self, estimator: Estimator, plan: Plan, scales: Sequence[float], overhead: float
    ) -> None:
        constants = estimator.constants._replace(run_s=0)
        super().__init__(plan.main, estimator.costs[MAIN], estimator.run.product, constants)
        self._scales = dict(zip(self.spec.shapes, scales, strict=True))
        self._overhead = overhead

    def time(self, shape: Shape, filled: float = 1) -> RunTime:
        scaled = RunTime(*(part * self._scales[shape] for part in super().time(shape, filled)))
        return scaled._replace(host=scaled.host + self._overhead)
