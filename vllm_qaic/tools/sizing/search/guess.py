"""Size a design by the formula, as far as the replays of similar ones have corrected it."""

import math
from typing import NamedTuple

from vllm_qaic.tools.sizing.search.curve import with_clients
from vllm_qaic.tools.sizing.search.deployment import Deployment, Tier, on_hosts
from vllm_qaic.tools.sizing.search.targets import Targets
from vllm_qaic.tools.sizing.service import ENTRY_READ_BYTES_PER_S, ENTRY_WRITE_BYTES_PER_S
from vllm_qaic.tools.sizing.traffic import Traffic

# One tier, or a producer and a consumer.
Design = tuple[Tier, ...]
# A consumer's part of the time to the first token that an idle pair leaves over.
_CONSUMERS_SHARE = 0.3
# An error in a latency beyond these ratios comes from a queue, and so counts as one in the rate.
_LEAST_RATIO = 0.6
_MOST_RATIO = 1.4
# Each miss adds this margin, so that the next replay is likely to meet the targets.
_MARGIN = 1.03
# Twice the slots must save this much to be chosen: they take memory, and pad the runs.
_PRICE_OF_SLOTS = 1.01


class Guess(NamedTuple):
    """A deployment, with the formula's figures for it."""

    deployment: Deployment
    # Before any correction.
    latencies_ms: tuple[float, float]
    need: float
    # The ratio by which the replicas fall short of the slots that the targets ask for.
    shortage: float
    order: tuple[float, ...]


class Guesser:
    """Holds the corrections for some similar designs."""

    def __init__(self, traffic: Traffic, targets: Targets, replicas: int | None) -> None:
        """`replicas` is their number if the user has set it."""
        self._traffic = traffic
        self._targets = targets
        self._replicas = replicas
        self._rate = traffic.peak_rate(targets.percentile)
        self._ratios = [1.0, 1.0]

    def guess(self, design: Design) -> Guess | None:
        """None if no host could hold the design."""
        targets = self._targets
        last = design[-1]
        needed = [self._rate / rate for rate in self._max_rates(design)]
        for_slots = (targets.concurrency or 0) / last.service.slots
        needed[-1] = max(needed[-1], for_slots) or 1
        need = sum(n * tier.plan.chips for n, tier in zip(needed, design, strict=True))
        deployment = on_hosts(design, [self._replicas] if self._replicas else needed, targets)
        if deployment is None:
            return None
        if self._rate:
            rates = (self._rate / deployment.groups / count for count in deployment.counts)
            ttfts, tpots, loads = zip(*map(_at, design, rates), strict=True)
            latencies = (sum(ttfts) + self._handover_ms(design), tpots[-1])
            price = _PRICE_OF_SLOTS ** math.log2(last.choice.batch)
            need *= price
            # Once one replica is enough, more capacity is of no use, and a faster answer is.
            ms = price * (latencies[0] + last.service.steps * latencies[1])
            rank = max(need, sum(tier.plan.chips for tier in design)) + ms / (1000 + ms)
        else:
            latencies = with_clients(last.service, last.choice.batch, targets.percentile)
            loads = (0,)
            # Of two settings with the same chips, the one with more slots serves more.
            need += 1 / (1 + last.choice.batch)
            rank = need
        shortage = for_slots / (deployment.groups * deployment.counts[-1])
        ttft, tpot = (own * ratio for own, ratio in zip(latencies, self._ratios, strict=True))
        excess = max(shortage, targets.excess(ttft, tpot, max(loads)))
        return Guess(deployment, latencies, need, shortage, deployment.order(excess, rank))

    def learn(self, guess: Guess, latencies_ms: tuple[float, float], excess: float) -> None:
        """Correct the formula by a replay's latencies."""
        rest = []
        for at, most in enumerate(self._targets.latencies_ms):
            if guess.latencies_ms[at] and math.isfinite(most):
                ratio = latencies_ms[at] / guess.latencies_ms[at]
                kept = min(_MOST_RATIO, max(_LEAST_RATIO, ratio)) if self._rate else ratio
                self._ratios[at] = kept
                rest.append(ratio / kept)
        self._rate *= min(2, max(rest, default=1) ** 0.35)
        if excess > 1:
            self.add_margin()

    def add_margin(self) -> None:
        """Plan for a slightly higher rate."""
        self._rate *= _MARGIN

    def _max_rates(self, design: Design) -> list[float]:
        limits = zip(self._targets.latencies_ms, self._ratios, strict=True)
        # Rounding must not put a guess that sits on its target beyond it.
        ttft, tpot = (0.995 * most / ratio for most, ratio in limits)
        if len(design) == 1:
            return [design[0].curve.max_rate(ttft, tpot)]
        producer, consumer = (tier.curve for tier in design)
        ttft -= self._handover_ms(design)
        spare = max(0, ttft - producer.ttft_ms[0] - consumer.ttft_ms[0])
        rate = consumer.max_rate(consumer.ttft_ms[0] + _CONSUMERS_SHARE * spare, tpot)
        return [producer.max_rate(ttft - consumer.at(rate)[0], math.inf), rate]

    def _handover_ms(self, design: Design) -> float:
        size = design[0].plan.main.memory.kv(self._traffic.prompt_len, 1) * (len(design) > 1)
        return 1000 * size * (1 / ENTRY_WRITE_BYTES_PER_S + 1 / ENTRY_READ_BYTES_PER_S)


def _at(tier: Tier, rate: float) -> tuple[float, float, float]:
    return tier.curve.at(rate)
