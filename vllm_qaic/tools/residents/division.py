"""Give each model its chips and its cores. This is arithmetic only, and imports no engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Prefill and decoding need more arithmetic than an encoder's one pass.
_GENERATOR_WEIGHT = 3
# A generator gets spare chips, up to an Ultra's, while it has more bytes than this on each.
_WORTH_DIVIDING = 2 * 2**30
_MOST_SPARE = 4


class Host(NamedTuple):
    """The bytes that programs can have on each chip, by its id. With no cores, it is the CPU."""

    memory: Mapping[int, int]
    cores: int


@dataclass(frozen=True)
class Tenant:
    """What one model needs."""

    alias: str
    # Tenants of one group take turns, so they can have the same cores and memory.
    group: str
    generates: bool
    # The numbers of chips that it may have, fewest first.
    counts: tuple[int, ...]
    # The bytes on each chip, for a number of chips. None if it cannot be divided so.
    size: Callable[[int], int | None]
    # How many of its programs share a chip. Each needs a core.
    programs: int = 1
    # As the user has placed it.
    chips: tuple[int, ...] = ()
    cores: int = 0

    @property
    def total(self) -> int:
        """Its bytes on all its chips, with the fewest."""
        return self.counts[0] * _size(self, self.counts[0])


class Share(NamedTuple):
    """One model's chips, with its cores and bytes on each. On the CPU it has only bytes."""

    chips: tuple[int, ...]
    cores: int
    size: int

    @property
    def environ(self) -> dict[str, str]:
        """The variables that keep an engine to it."""
        chips = ",".join(map(str, self.chips))
        variables = {"QAIC_VISIBLE_DEVICES": chips, "VLLM_QAIC_MAX_CORES": str(self.cores)}
        return variables if self.chips else {}


_Layout = dict[Tenant, tuple[int, ...]]


def divide(tenants: Sequence[Tenant], host: Host) -> dict[str, Share] | None:
    """None if they do not fit. Models share a chip only if there are too few to go round."""
    counts = {tenant: tenant.counts[0] for tenant in tenants}
    while (layout := _pack(counts, host)) is None:
        if not (growing := _largest(counts, tenants, len(host.memory))):
            return None
        counts |= growing
    while True:
        spare = len(host.memory) - len({chip for own in layout.values() for chip in own})
        large = [t for t in tenants if t.generates and _size(t, counts[t]) > _WORTH_DIVIDING]
        large = [t for t in large if counts[t] <= spare or not t.group]
        growing = _largest(counts, large, min(_MOST_SPARE, len(host.memory)))
        wider = growing and _pack(counts | growing, host)
        if not wider or _shared(wider) > _shared(layout):
            break
        counts |= growing
        layout = wider
    cores = _cores(layout, host)
    return {
        t.alias: Share(layout[t] * bool(host.cores), cores[t], _size(t, counts[t])) for t in tenants
    }


def _size(tenant: Tenant, count: int) -> int:
    return tenant.size(count) or 0


def _largest(counts: Mapping[Tenant, int], among: Iterable[Tenant], most: int) -> dict[Tenant, int]:
    """The next count of the tenant with most bytes on a chip, of those that have a next."""
    for tenant in sorted(among, key=lambda own: -_size(own, counts[own])):
        larger = (n for n in tenant.counts if counts[tenant] < n <= most and tenant.size(n))
        if count := next(larger, 0):
            return {tenant: count}
    return {}


def _on(chip: int, layout: _Layout, amount: Callable[[Tenant], int]) -> int:
    """The sum over a chip's tenants, in which each group counts as its largest."""
    groups: dict[str, int] = {}
    for tenant, chips in layout.items():
        if chip in chips:
            groups[tenant.group] = max(groups.get(tenant.group, 0), amount(tenant))
    return sum(groups.values())


def _shared(layout: _Layout) -> int:
    """How many chips hold more than one model at once."""
    chips = {chip for own in layout.values() for chip in own}
    return sum(_on(chip, layout, lambda _: 1) > 1 for chip in chips)


def _pack(counts: Mapping[Tenant, int], host: Host) -> _Layout | None:
    """Place the widest first, each on the least crowded run of chips that holds it."""
    ids = sorted(host.memory)
    layout: _Layout = {}

    def size(tenant: Tenant) -> int:
        return _size(tenant, counts[tenant])

    def crowding(tried: _Layout) -> tuple[int, int, int]:
        """For the tenant that was added last."""
        last = [*tried][-1]
        chips = tried[last]
        is_new = sum(all(chip not in own for own in layout.values()) for chip in chips)
        weights = max(_on(chip, tried, _weight) for chip in chips)
        return weights, is_new, max(_on(chip, tried, size) for chip in chips)

    def fits(tried: _Layout, chip: int) -> bool:
        cores = _on(chip, tried, lambda own: own.cores or own.programs) if host.cores else 0
        return _on(chip, tried, size) <= host.memory.get(chip, 0) and cores <= host.cores

    for tenant in sorted(counts, key=lambda t: (not t.chips, -counts[t], -t.cores, -size(t))):
        count = counts[tenant]
        runs = [tuple(ids[at : at + count]) for at in range(0, len(ids) - count + 1, count)]
        tries = (layout | {tenant: run} for run in ([tenant.chips] if tenant.chips else runs))
        fitting = [own for own in tries if all(fits(own, chip) for chip in own[tenant])]
        if not fitting:
            return None
        layout = min(fitting, key=crowding)
    return layout


def _weight(tenant: Tenant) -> int:
    return _GENERATOR_WEIGHT if tenant.generates else 1


def _cores(layout: _Layout, host: Host) -> dict[Tenant, int]:
    """Each has the same number on all its chips. The generators get what the others leave."""
    cores = {tenant: tenant.cores for tenant in layout if tenant.cores or not host.cores}
    for tenant in sorted(layout.keys() - cores.keys(), key=lambda t: (_weight(t), t.alias)):
        others = {own: chips for own, chips in layout.items() if own.group != tenant.group}
        shares = []
        for chip in layout[tenant]:
            free = host.cores - _on(chip, others, lambda own: cores.get(own, 0))
            waiting = _on(chip, others, lambda own: _weight(own) * (own not in cores))
            least = _on(chip, others, lambda own: own.programs * (own not in cores))
            fair = free * _weight(tenant) // (_weight(tenant) + waiting)
            shares.append(max(tenant.programs, min(fair, free - least)))
        cores[tenant] = min(shares)
    return cores
