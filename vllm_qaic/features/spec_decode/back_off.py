"""Choose how many tokens to draft, down to none, from their acceptance so far and their cost."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vllm_qaic.features.spec_decode.costs import RunCosts
from vllm_qaic.runtime.batching.request import Request

# An engine begins by taking this share of drafts to be accepted.
_INITIAL_ACCEPTANCE_RATE = 0.75
# How much of its evidence a request keeps from one step to the next, and the engine for each draft.
_REQUEST_MEMORY = 0.95
_ENGINE_MEMORY = 0.99
# The engine's rate counts for a request as so many drafts of its own.
_PRIOR_WEIGHT = 4
# Drafts must promise this much more speed, since the costs leave out the host's work.
_MARGIN = 1.05
# The share of the time that goes on trying drafts which do not seem to pay.
_EXPLORATION = 0.01
# A backlog is taken to serve at most so many further tokens.
_HORIZON = 64
# Choosing takes 3% of a small model's step. So a choice of no drafts holds for so many more steps.
_IDLE_STEPS = 15


@dataclass
class _Rate:
    """A running count of accepted drafts."""

    accepted: float = 0
    tried: float = 0

    def fade(self, memory: float) -> None:
        """Let the count so far weigh less."""
        self.accepted *= memory
        self.tried *= memory

    def given(self, prior: float) -> float:
        """The chance of the next draft, which is `prior` while there is no evidence."""
        return (self.accepted + _PRIOR_WEIGHT * prior) / (self.tried + _PRIOR_WEIGHT)


@dataclass
class _Record:
    """How a request's drafts have fared."""

    # For a draft that begins a guess, and for one that follows an accepted draft.
    rates: tuple[_Rate, _Rate] = field(default_factory=lambda: (_Rate(), _Rate()))
    # Its latest drafts, verified or not, and the position of the first.
    drafts: Sequence[int] = ()
    position: int = 0
    # Whether a lookup that has been right so far goes on.
    on_track: bool = False


class BackOff:
    """Gives each request the number of drafts with which the batch makes most tokens a second."""

    def __init__(self, target: RunCosts, draft: RunCosts | None, slots: int) -> None:
        """`draft` is None for a lookup, whose drafts cost nothing until they are verified."""
        self._target = target
        self._draft = draft
        # What each further row adds to a run of the proposer.
        rows = [draft.decode(count) for count in range(1, slots + 1)] if draft else [0.0] * slots
        self._row_costs = np.diff([0, *rows])
        self._records: dict[str, _Record] = defaultdict(_Record)
        # Acceptance falls with the temperature, so the engine's rates go by that.
        self._engine: dict[int, tuple[_Rate, _Rate]] = defaultdict(lambda: (_Rate(), _Rate()))
        # The seconds of the latest batch with no drafts, and those that may be spent on trying.
        self._plain = 0.0
        self._credit = 0.0
        # The batch that last got no drafts, and for how many more steps that holds.
        self._idle_batch: list[str] = []
        self._idle_steps = 0

    def choose(
        self, requests: Sequence[Request], limits: Sequence[int], backlogs: Sequence[int]
    ) -> list[int]:
        """How many drafts each request of a step should have, up to its limit.

        `backlogs` are the tokens that the proposer would first have to prefill.
        """
        batch = [request.id for request in requests]
        if self._idle_steps and batch == self._idle_batch:
            self._idle_steps -= 1
            self._credit += _EXPLORATION * self._plain
            return [0] * len(batch)
        self._idle_steps = 0
        chances = [self._update(request) for request in requests]
        if not any(limits):
            return list(limits)
        self._plain = self._target.decode(len(batch))
        counts = self._fastest(requests, np.array(chances), limits, backlogs)
        # A lookup is scored in every step, for nothing.
        if self._draft and not any(counts):
            counts = self._explore(self._draft, limits, backlogs)
            if not any(counts):
                self._idle_batch = batch
                self._idle_steps = _IDLE_STEPS
        return counts

    def _fastest(
        self,
        requests: Sequence[Request],
        chances: np.ndarray,
        limits: Sequence[int],
        backlogs: Sequence[int],
    ) -> list[int]:
        count = len(requests)
        depths = np.arange(max(limits))
        # The chance that each draft is accepted, and what making it costs: [requests, depths].
        gains = chances[:, :1] * chances[:, 1:] ** depths * (depths < np.array(limits)[:, None])
        ranks = np.argsort(np.argsort(-gains, axis=0, kind="stable"), axis=0)
        costs = self._row_costs[ranks]
        if self._draft and self._draft.drafts_at_once:
            costs[:, 1:] = 0
        for at, (request, backlog) in enumerate(zip(requests, backlogs, strict=True)):
            if backlog and self._draft:
                served = min(_HORIZON, max(1, request.max_len - len(request)))
                costs[at, 0] += self._draft.prefill(backlog) / served
        best_first = np.argsort(-gains, axis=None, kind="stable")[: sum(limits)]
        totals = np.arange(1, len(best_first) + 1)
        seconds = self._target.verify(count, totals) + costs.ravel()[best_first].cumsum()
        speeds = (count + gains.ravel()[best_first].cumsum()) / seconds
        if speeds.max() <= _MARGIN * count / self._plain:
            return [0] * count
        chosen = best_first[: speeds.argmax() + 1] // len(depths)
        return np.bincount(chosen, minlength=count).tolist()

    def note(self, request: Request, drafts: Sequence[int]) -> None:
        """Keep what was drafted, to compare it with the tokens that come."""
        record = self._records[request.id]
        record.drafts = drafts
        record.position = len(request)

    def forget(self, request_id: str) -> None:
        """Drop the record of a request that has ended."""
        self._records.pop(request_id, None)

    def _update(self, request: Request) -> tuple[float, float]:
        """Score its last drafts. Gives the chances of its next first draft, and of later ones."""
        record = self._records[request.id]
        shared = self._engine[min(4, round(2 * request.sampling.temperature))]
        for rate in record.rates:
            rate.fade(_REQUEST_MEMORY)
        follows = record.on_track
        record.on_track = False
        came = request.tokens(record.position, record.position + len(record.drafts))
        for draft, token in zip(record.drafts, came, strict=False):
            shared[follows].fade(_ENGINE_MEMORY)
            for rate in (record.rates[follows], shared[follows]):
                rate.accepted += draft == token
                rate.tried += 1
            follows = draft == token
            record.on_track = follows and self._draft is None
            if not follows:
                break
        record.drafts = ()
        first = record.rates[0].given(shared[0].given(_INITIAL_ACCEPTANCE_RATE))
        later = record.rates[1].given(shared[1].given(first))
        return later if record.on_track else first, later

    def _explore(
        self, draft: RunCosts, limits: Sequence[int], backlogs: Sequence[int]
    ) -> list[int]:
        """One draft for one request, if that can be afforded."""
        counts = [0] * len(limits)
        self._credit += _EXPLORATION * self._plain
        at = min((at for at, limit in enumerate(limits) if limit), key=backlogs.__getitem__)
        extra = self._target.verify(len(limits), np.ones(1))[0] - self._plain
        price = draft.prefill(backlogs[at]) + self._row_costs[0] + extra
        if price <= self._credit:
            self._credit -= price
            counts[at] = 1
        return counts
