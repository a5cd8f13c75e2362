"""Replay the most promising deployment, correct the formula by the result, and repeat."""

from typing import NamedTuple

from tqdm import tqdm

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.search.deployment import Candidate, Deployment
from vllm_qaic.tools.sizing.search.guess import Design, Guess, Guesser
from vllm_qaic.tools.sizing.search.screen import Screen
from vllm_qaic.tools.sizing.search.targets import Targets

SHOWN = 5
# It stops after so many replays, or twice as many if none has met the targets.
_REPLAYS = 20
_REPLAYS_A_GROUP = 5
# A guess that has been replayed gets more margin, up to so many times, until it is another.
_MOST_MARGINS = 30
# The number of requests in an engine often rises so many standard deviations above its mean.
_SPREADS = 1.5


class Found(NamedTuple):
    """What a search has replayed, best first."""

    # The best of each group of similar settings.
    best: list[Candidate]
    replayed: list[Candidate]

    @property
    def meets_targets(self) -> bool:
        """Whether the first does."""
        return bool(self.best) and self.best[0].excess <= 1

    @property
    def shown(self) -> list[Candidate]:
        """The best few that meet the targets, or else the nearest."""
        return [own for own in self.best if own.excess <= 1 or not self.meets_targets][:SHOWN]


class _Group:
    """Similar designs, for which the formula is taken to err alike."""

    def __init__(self, designs: list[Design], guesser: Guesser, targets: Targets) -> None:
        self._designs = designs
        self._guesser = guesser
        self._targets = targets
        self.replayed: list[Candidate] = []
        self.next = self._best_guess()

    def replay(self, estimator: Estimator) -> None:
        """Replay its next guess, and make another if that promises more."""
        guess = self.next
        assert guess
        deployment = guess.deployment
        estimate = deployment.replay(estimator)
        latencies = estimate.latencies_ms(self._targets.percentile)
        excess = max(guess.shortage, self._targets.excess(*latencies, estimate.load))
        order = deployment.order(excess, guess.order[-1])
        self.replayed.append(Candidate(deployment, estimate, excess, order))
        self.replayed.sort(key=lambda own: own.order)
        slots = deployment.tiers[-1].service.slots
        larger = [own for own in self._designs if own[-1].service.slots > slots]
        if excess > 1 and larger and _lacks_slots(deployment, estimate):
            # The wait for a slot says nothing of the designs that have more.
            self._designs = larger
        else:
            self._guesser.learn(guess, latencies, excess)
        self.next = self._best_guess() if len(self.replayed) < _REPLAYS_A_GROUP else None

    def _best_guess(self) -> Guess | None:
        """The best that is new, and would beat those that have been replayed."""
        tried = {own.deployment.identity for own in self.replayed}
        for _ in range(_MOST_MARGINS):
            guesses = filter(None, map(self._guesser.guess, self._designs))
            better = [g for g in guesses if not tried or g.order[:-1] < self.replayed[0].order[:-1]]
            if not better:
                break
            best = min(
                better, key=lambda g: (g.order[:-1], g.deployment.identity in tried, g.order)
            )
            if best.deployment.identity not in tried:
                return best
            self._guesser.add_margin()
        return None


def _lacks_slots(deployment: Deployment, estimate: Estimate) -> bool:
    """Whether, under arrivals, requests often found every slot taken."""
    service = deployment.tiers[-1].service
    if not (estimate.load and estimate.tpot_ms):
        return False
    stay = (estimate.ttft_ms + service.steps * estimate.tpot_ms) / 1000
    held = stay * estimate.requests_per_s / deployment.counts[-1]
    return held + _SPREADS * held**0.5 > service.slots


def search(estimator: Estimator, targets: Targets) -> Found:
    """Shows its progress on stderr."""
    run = estimator.run
    transfer = run.plan.settings.transfer
    if targets.max_tpot_ms and (run.pools or (transfer and not transfer.consumes)):
        raise ConfigError("This engine gives no later tokens. Use --max-ttft-ms for its latency.")
    given = run.arguments.data_parallel_size
    replicas = given if run.config.chips.device_group or given > 1 else None
    with tqdm(desc="Planning", unit=" settings", leave=False) as progress:
        screened = Screen(estimator, targets, replicas, progress.update).groups()
    traffic = estimator.traffic
    groups = [_Group(own, Guesser(traffic, targets, replicas), targets) for own in screened]
    found = Found([], [])
    with tqdm(desc="Replaying the traffic", total=_REPLAYS, leave=False) as progress:
        while len(found.replayed) < _REPLAYS * (1 if found.meets_targets else 2):
            waiting = [(group.next.order, at) for at, group in enumerate(groups) if group.next]
            if not waiting:
                break
            order, at = min(waiting)
            if len(found.shown) == SHOWN and order >= found.shown[-1].order:
                break
            groups[at].replay(estimator)
            progress.total = max(_REPLAYS, progress.n + 1)
            progress.update()
            best = [group.replayed[0] for group in groups if group.replayed]
            every = [own for group in groups for own in group.replayed]
            found = Found(*(sorted(own, key=lambda c: c.order) for own in (best, every)))
    return found
