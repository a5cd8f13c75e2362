"""Change one choice at a time, the likeliest gain first, and keep what the card confirms."""

import functools
import json
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.plan import plan as make_plan
from vllm_qaic.planner.records import Plan
from vllm_qaic.program.tuning import with_tuned
from vllm_qaic.tools.conformance.tune.bench import Bench, OutOfTime
from vllm_qaic.tools.conformance.tune.choices import Change, Choice, Chosen, changes_for, keys_of
from vllm_qaic.tools.sizing.estimate import Estimate

# A smaller gain may be noise, however steady the timings seem.
_LEAST_GAIN = 1.01
# A change that the card has not timed may be so much better than the cost model says.
_BENEFIT_OF_DOUBT = 2.0


class Candidate(NamedTuple):
    """One program that was tried."""

    chosen: Chosen
    plan: Plan
    # By the cost model alone, and by the card's timings. The second is None after a failure.
    estimated: Estimate
    speed: Estimate | None = None
    failure: str | None = None
    # The time of each of its copy's shapes.
    seconds: tuple[float, ...] = ()
    # The share by which those varied.
    noise: float = 0

    @property
    def rate(self) -> float:
        """Output tokens a second, or 0 if it does not count."""
        return self.speed.output_tokens_per_s if self.speed else 0


class Search:
    """Starts from a plan that the card runs rightly. `deadline` is by time.monotonic()."""

    def __init__(self, bench: Bench, default: Plan, deadline: float) -> None:
        self._bench = bench
        self._default = default
        self._deadline = deadline
        self._planned = functools.cache(self._plan)
        # For each change that was timed: its gain on the card, over its gain by the cost model.
        self._surprises: dict[Change, float] = {}
        self.tried: list[Candidate] = []
        self.best = self._try(Candidate({}, default, bench.estimate(default)), None)

    def consider(self, chosen: Chosen) -> None:
        """Try these whatever the time, so that a short search cannot lose an earlier one's gain."""
        if chosen and (candidate := self._planned(frozenset(chosen.items()))):
            result = self._try(candidate, None)
            self.best = result if self._beats_best(result) else self.best

    def run(self) -> bool:
        """Returns whether it has tried all that is worth a compile before the time ran out."""
        while options := [*self._options()]:
            _, change, candidate = max(options, key=lambda option: option[0])
            if (seconds := self._deadline - time.monotonic()) <= 0:
                return False
            try:
                result = self._try(candidate, seconds)
            except OutOfTime:
                return False
            surprise = result.rate / self.best.rate / self._estimated_gain(result)
            self._surprises[change] = surprise
            if self._beats_best(result):
                back = tuple((choice, self.best.chosen.get(choice)) for choice, _ in change)
                self._surprises[back] = 1 / surprise
                self.best = result
        return True

    def _options(self) -> Iterator[tuple[float, Change, Candidate]]:
        """Each new program that is one change from the best, if it may be better."""
        programs = [_program(candidate.plan) for candidate in self.tried]
        for change in changes_for(self._default):
            chosen = {**self.best.chosen, **dict(change)}
            candidate = self._planned(frozenset((c, v) for c, v in chosen.items() if v is not None))
            if candidate is None or _program(candidate.plan) in programs:
                continue
            surprise = self._surprises.get(change, _BENEFIT_OF_DOUBT)
            if (gain := surprise * self._estimated_gain(candidate)) > _LEAST_GAIN:
                yield gain, change, candidate

    def _plan(self, changes: frozenset[tuple[Choice, object]]) -> Candidate | None:
        """None if the engine would refuse these, or would shorten its context for them."""
        chosen = dict(changes)
        default = self._default
        settings = with_tuned(default.settings, keys_of(chosen))
        try:
            plan = make_plan(settings, default.main.model, default.device)
            if plan.max_model_len < default.max_model_len:
                return None
            return Candidate(chosen, plan, self._bench.estimate(plan))
        except ConfigError:
            return None

    def _beats_best(self, result: Candidate) -> bool:
        return result.rate > self.best.rate * (_LEAST_GAIN + max(result.noise, self.best.noise))

    def _estimated_gain(self, candidate: Candidate) -> float:
        return candidate.estimated.output_tokens_per_s / self.best.estimated.output_tokens_per_s

    def _try(self, candidate: Candidate, seconds: float | None) -> Candidate:
        keys = json.dumps(keys_of(candidate.chosen)) if candidate.chosen else "the default"
        left = max(0, self._deadline - time.monotonic()) / 60
        _show(f"Candidate {len(self.tried) + 1}, with {left:.0f} min left: {keys}")
        bench = self._bench
        plan = candidate.plan
        result = candidate._replace(failure=(failure := bench.failure(plan, seconds)))
        if not failure:
            times = tuple(bench.seconds(plan))
            result = result._replace(
                speed=bench.speed(plan), seconds=times, noise=bench.noise(plan)
            )
        self.tried.append(result)
        _show(f"  {failure.splitlines()[0]}" if failure else f"  {result.rate:.1f} tokens/s")
        return result


def _program(plan: Plan) -> object:
    return plan.spec, plan.main.config.compiler


def _show(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
