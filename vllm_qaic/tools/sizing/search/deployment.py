"""Replicas on hosts: how many a design needs by the formula, and what a replay says of them."""

import math
from typing import NamedTuple

from vllm_qaic.config.values import MAX_DEVICES
from vllm_qaic.cost.power import chip_watts
from vllm_qaic.cost.products import Product
from vllm_qaic.planner.records import Plan
from vllm_qaic.tools.sizing.estimate import Estimate
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.search.curve import Curve
from vllm_qaic.tools.sizing.search.targets import Targets
from vllm_qaic.tools.sizing.search.variants import Choice, Family, Layout
from vllm_qaic.tools.sizing.service import Service


class Tier(NamedTuple):
    """One kind of replica, with the formula's figures for it."""

    family: Family
    layout: Layout
    choice: Choice
    plan: Plan
    service: Service
    curve: Curve


class Deployment(NamedTuple):
    """So many copies of a group. That is one replica, or one host's producers and consumers."""

    tiers: tuple[Tier, ...]
    # Each tier's replicas in one group.
    counts: tuple[int, ...]
    groups: int
    cards_per_host: int

    @property
    def product(self) -> Product:
        """The card."""
        return self.tiers[0].family.run.product

    @property
    def group_chips(self) -> int:
        """The chips of one group."""
        return sum(n * tier.plan.chips for n, tier in zip(self.counts, self.tiers, strict=True))

    @property
    def groups_a_host(self) -> int:
        """How many groups a full host has. No server takes more replicas than MAX_DEVICES."""
        fitting = self.cards_per_host * self.product.chips // self.group_chips
        return max(1, min(self.groups, fitting, MAX_DEVICES // max(self.counts)))

    @property
    def hosts(self) -> int:
        """How many hosts hold the groups. The last may have fewer."""
        return math.ceil(self.groups / self.groups_a_host)

    @property
    def cards(self) -> int:
        """The cards of all the hosts."""
        full, rest = divmod(self.groups, self.groups_a_host)
        each, last = (
            math.ceil(groups * self.group_chips / self.product.chips)
            for groups in (self.groups_a_host, rest)
        )
        return full * each + last

    @property
    def identity(self) -> object:
        """Equal for two deployments whose replays are the same."""
        return tuple(map(id, self.tiers)), self.counts, self.groups

    def order(self, excess: float, rank: float) -> tuple[float, ...]:
        """On as many cards, less rounding comes first, then fewer features, then fewer chips.

        `rank` is about the chips that it would take if they could be divided.
        """
        formats = self.tiers[-1].layout.formats
        features = sum(
            bool(t.choice.switch) + t.family.looks_up + t.family.whole_prompts for t in self.tiers
        )
        rounding = formats.mxfp6 + formats.mxint8_kv
        return max(1, excess), self.cards, rounding, features + len(self.tiers), rank

    def replay(self, estimator: Estimator, scale: float = 1) -> Estimate:
        """The estimate for one group, under so many times the traffic's rate."""
        engines = [(t.family.run.vllm_config, estimator.times(t.plan)) for t in self.tiers]
        if len(engines) > 1:
            producer, consumer = ((*own, n) for own, n in zip(engines, self.counts, strict=True))
            return estimator.disaggregated(producer, consumer, self.groups / scale)
        if estimator.traffic.requests_per_s:
            return estimator.with_arrivals(*engines[0], self.groups / scale)
        return estimator.with_clients(*engines[0], round(scale * self.tiers[0].choice.batch))


class Candidate(NamedTuple):
    """A deployment that has been replayed."""

    deployment: Deployment
    estimate: Estimate
    # The largest ratio by which it misses a target. At most 1, it meets them.
    excess: float
    order: tuple[float, ...]

    @property
    def output_tokens_per_s(self) -> float:
        """Of all the replicas together."""
        return self.deployment.groups * self.estimate.output_tokens_per_s

    def costs(self, usd_per_card_hour: float | None) -> dict[str, float | None]:
        """Of all the cards, whose spare chips idle."""
        deployment = self.deployment
        product = deployment.product
        spare = deployment.cards * product.chips - deployment.groups * deployment.group_chips
        watts = deployment.groups * self.estimate.watts + spare * chip_watts(product)
        return self.estimate.costs(watts, deployment.cards, deployment.groups, usd_per_card_hour)


def on_hosts(tiers: tuple[Tier, ...], needed: list[float], targets: Targets) -> Deployment | None:
    """The fewest cards that hold so many replicas of each tier. None if no host could."""
    room = targets.cards_per_host * tiers[0].family.run.product.chips
    chips = [tier.plan.chips for tier in tiers]
    if sum(chips) > room:
        return None
    if len(tiers) == 1:
        return Deployment(tiers, (1,), math.ceil(needed[0]), targets.cards_per_host)
    # Entries pass through shared memory, so each host has both roles.
    fewest = math.ceil(sum(n * own for n, own in zip(needed, chips, strict=True)) / room)
    hosts = {math.ceil(n / each) for n in needed for each in range(1, room + 1)}
    choices = (
        Deployment(tiers, tuple(math.ceil(n / h) for n in needed), h, targets.cards_per_host)
        for h in sorted(hosts)
        if h >= fewest
    )
    fitting = (own for own in choices if own.group_chips <= room and max(own.counts) <= MAX_DEVICES)
    return min(fitting, key=lambda own: own.cards)
