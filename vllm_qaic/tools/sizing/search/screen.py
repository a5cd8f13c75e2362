"""Plan some hundred settings, and group those that the formula finds promising."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.search.curve import Curve
from vllm_qaic.tools.sizing.search.deployment import Tier
from vllm_qaic.tools.sizing.search.guess import Design, Guesser
from vllm_qaic.tools.sizing.search.targets import Targets
from vllm_qaic.tools.sizing.search.variants import (
    CONSUMER,
    MIXED,
    PAGED,
    PRODUCER,
    Choice,
    Family,
    Layout,
)

# So many of a family's best layouts are also tried in more exact formats, and with the switches.
_BEST_LAYOUTS = 4
# So many producers and so many consumers are tried in pairs, for each format.
_BEST_OF_A_ROLE = 4


class Screen:
    """For one search. `tick` is called for each setting that is planned."""

    def __init__(
        self,
        estimator: Estimator,
        targets: Targets,
        replicas: int | None,
        tick: Callable[[], object],
    ) -> None:
        self._estimator = estimator
        self._targets = targets
        self._replicas = replicas
        self._tick = tick
        self._guesser = Guesser(estimator.traffic, targets, replicas)
        self._refusal: ConfigError | None = None

    def groups(self) -> list[list[Design]]:
        """The designs of a group differ only in their batch, their chunk or their producer."""
        estimator = self._estimator
        run = estimator.run
        settings = run.plan.settings
        own = Family(run)
        may_look_up = estimator.acceptance_rate is not None and not settings.speculation
        lookups = [False, True][: 1 + may_look_up]
        _, *changes = itertools.product(lookups, [""], [False, True])
        designs: list[Design] = [(tier,) for tier in self._tiers(own) + self._of(own, changes)]
        traffic = estimator.traffic
        is_open = not (self._replicas or settings.transfer or settings.config.shapes.prefill_only)
        if is_open and traffic.requests_per_s and not (run.pools or traffic.images):
            producers = self._of(own, [(False, PRODUCER, whole) for whole in (False, True)])
            consumers = self._of(own, [(looks_up, CONSUMER, False) for looks_up in lookups])
            designs += self._pairs(own, producers, consumers)
        if self._refusal and not designs:
            raise self._refusal
        groups = defaultdict(list)
        for design in designs:
            last = design[-1]
            groups[last.family[1:], last.layout[:2], last.choice.switch].append(design)
        return list(groups.values())

    def _of(self, own: Family, changes: Iterable[tuple[bool, str, bool]]) -> list[Tier]:
        families = filter(None, itertools.starmap(own.changed, changes))
        return [tier for family in families for tier in self._tiers(family)]

    def _pairs(self, own: Family, first: list[Tier], second: list[Tier]) -> Iterator[Design]:
        for formats in own.formats():
            # An entry is only of use in the formats that it was made in.
            roles = ([t for t in role if t.layout.formats == formats] for role in (first, second))
            best = (self._best_of_each(role)[:_BEST_OF_A_ROLE] for role in roles)
            yield from itertools.product(*best)

    def _tiers(self, family: Family) -> list[Tier]:
        """Vary one setting at a time: the batch, the chunk, and then the formats and switches."""
        batches = family.batches(self._targets, bool(self._estimator.traffic.requests_per_s))
        tiers: list[Tier] = []
        for layout in family.layouts(self._targets):
            make = functools.partial(self._tier, family, layout)
            if own := self._while_better(make(Choice(batch)) for batch in batches):
                best = min(own, key=self._merit).choice
                tiers += own
                tiers += filter(None, (make(best._replace(chunk=n)) for n in family.chunks()))
        layouts = self._best_of_each(tiers)
        for tier in layouts[:_BEST_LAYOUTS]:
            for formats in family.formats()[:-1]:
                tiers += self._varied(tier, tier.layout._replace(formats=formats), "", batches)
            if family.is_open(PAGED):
                # Its gain is the requests that slots would have no room for.
                fits = functools.partial(family.plan, tier.layout)
                larger = [n for n in batches if not fits(tier.choice._replace(batch=n))]
                tiers += self._varied(tier, tier.layout, PAGED, larger)
        if family.is_open(MIXED):
            # A mixed run waits for the step before, which would leave stages idle.
            for tier in [own for own in layouts if own.layout.stages == 1][: _BEST_LAYOUTS // 2]:
                tiers += self._varied(tier, tier.layout, MIXED, batches)
        return tiers

    def _varied(self, tier: Tier, layout: Layout, switch: str, batches: list[int]) -> list[Tier]:
        """A tier with another layout or switch, from half of its batch upwards."""
        near = (n for n in batches if 2 * n >= tier.choice.batch)
        choices = (Choice(batch, tier.choice.chunk, switch) for batch in near)
        return self._while_better(self._tier(tier.family, layout, own) for own in choices)

    def _while_better(self, tiers: Iterable[Tier | None]) -> list[Tier]:
        """Take ever larger batches, until one does not fit or two in a row are no better."""
        taken: list[Tier] = []
        for tier in itertools.takewhile(bool, tiers):
            assert tier
            taken.append(tier)
            if min(taken, key=self._merit) in taken[:-2]:
                break
        return taken

    def _best_of_each(self, tiers: Iterable[Tier]) -> list[Tier]:
        """One for each layout and switch, best first."""
        best: dict[object, Tier] = {}
        for tier in sorted(tiers, key=self._merit):
            best.setdefault((tier.family[1:], tier.layout, tier.choice.switch), tier)
        return list(best.values())

    def _merit(self, tier: Tier) -> tuple[float, float]:
        guess = self._guesser.guess((tier,))
        return (guess.order[0], guess.need) if guess else (math.inf, 0)

    def _tier(self, family: Family, layout: Layout, choice: Choice) -> Tier | None:
        self._tick()
        if (plan := family.plan(layout, choice)) is None:
            return None
        try:
            times = self._estimator.times(plan, quick=True)
        except ConfigError as error:
            self._refusal = error
            return None
        service = self._estimator.service(family.run.vllm_config, times)
        curve = Curve.of(service, self._targets.percentile)
        return Tier(family, layout, choice, plan, service, curve)
