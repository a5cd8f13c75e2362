"""What a typical request takes of an engine, with no queue. That bounds the rate of arrivals."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.tools.sizing.engine_times import DecoderTimes, EngineTimes, PoolingTimes
from vllm_qaic.tools.sizing.replay.scheduler import pool_tokens
from vllm_qaic.tools.sizing.traffic import Arrival, Traffic

# So many prompts stand for all.
_PROMPTS = 16
_SAMPLE = 1000
# On one thread of a Zen 4, by `python -m benchmarks.sizing entries`.
ENTRY_WRITE_BYTES_PER_S = 0.35e9
ENTRY_READ_BYTES_PER_S = 0.37e9


class Prompts(NamedTuple):
    """A few prompts that stand for a traffic's, with and without a prefix cache."""

    # Each is the tokens that are cached, and all its tokens.
    whole: Counter[tuple[int, int]]
    cached: Counter[tuple[int, int]]

    @classmethod
    def of(cls, traffic: Traffic) -> "Prompts":
        """As if the cache forgot nothing."""
        arrivals = traffic.sample(_SAMPLE)
        hits = _hits(arrivals, traffic.prefix_len)
        lengths = [arrival.input_len for arrival in arrivals]
        return cls(_spread([0] * len(lengths), lengths), _spread(hits, lengths))


def _hits(arrivals: Sequence[Arrival], prefix_len: int) -> list[int]:
    seen: set[int] = set()
    hits = []
    for arrival in arrivals:
        known = max(arrival.earlier[0], sum(own in seen for own in arrival.prefix))
        hits.append(min(known * prefix_len, arrival.input_len - 1))
        seen.update(arrival.prefix)
    return hits


def _spread(hits: Sequence[int], lengths: Sequence[int]) -> Counter[tuple[int, int]]:
    """The mean prompt of each of some equal groups, by the tokens that are left to compute."""
    pairs = np.array(sorted(zip(hits, lengths, strict=True), key=lambda pair: pair[1] - pair[0]))
    means = (part.mean(0) for part in np.array_split(pairs, min(_PROMPTS, len(pairs))))
    return Counter((int(cached), math.ceil(length)) for cached, length in means)


class Service:
    """Seconds are the card's, unless a name says otherwise."""

    def __init__(
        self, times: EngineTimes, traffic: Traffic, prompts: Prompts, has_chunks: bool
    ) -> None:
        self._has_chunks = has_chunks
        self._times = times
        self._traffic = traffic
        plan = times.plan
        typical = traffic.prompt_len + traffic.output_len
        # How many requests can run at once.
        self.slots = min(plan.settings.slots, max(1, (pool_tokens(plan) or 2**62) // typical))
        decodes = isinstance(times, DecoderTimes) and not times.only_prefills
        self.steps = traffic.output_len - 1 if decodes else 0
        counted = prompts.cached if plan.settings.cache.prefix_caching else prompts.whole
        each = [self._prefill(*prompt) for prompt in counted]
        # For each of the prompts: its wait on an idle engine, and the steps that it takes.
        self.waits, busy, self.chunks = np.repeat(each, [*counted.values()], axis=0).T
        self.prefill = float(busy.mean())

    @property
    def decode(self) -> float:
        """A request's share of the decode runs, with every slot in use."""
        return self.steps * self.step(self.slots) / self.slots if self.steps else 0

    def step(self, rows: int) -> float:
        """The time for one more token in each of so many rows."""
        times = self._times
        assert isinstance(times, DecoderTimes)
        traffic = self._traffic
        held = traffic.prompt_len + traffic.output_len / 2
        # The longest row chooses the context, and more rows have a longer one.
        longest = held + (traffic.longest - held) * (1 - rows**-0.25)
        runs, _ = times.token(rows, times.context_for(math.ceil(longest)), rows * held)
        return sum(map(sum, runs))

    def _prefill(self, cached: int, length: int) -> tuple[float, float, int]:
        """A prompt's wait alone, its share of a busy engine's time, and its steps."""
        times = self._times
        plan = times.plan
        if isinstance(times, PoolingTimes):
            texts = self._traffic.texts
            most = max(1, min(self.slots, plan.settings.token_budget // length))
            alone, full = (sum(times.texts([length] * count)) for count in (texts, most))
            return alone, texts * full / most, 1
        copy = sum(times.copy(length)) if plan.settings.transfer else 0
        if times.gets_prompts:
            return copy + self.step(1), copy, 0
        chunk = plan.main.decoder.chunk
        pieces = ((at, min(chunk, length - at)) for at in range(cached, length, chunk))
        first, *others = (sum(map(sum, times.prefill(*piece))) for piece in pieces)
        stages = times.main.placement.stages
        fixed = sum(times.encoding) + copy
        # A lone prompt has two steps under way at most.
        depth = min(stages, 2 - bool(plan.settings.speculation)) if self._has_chunks else stages
        busy = fixed + (first + sum(others)) / stages
        wait = fixed + first + sum(others) / depth
        busy = max(busy, wait / self.slots)
        if times.only_prefills:
            busy = max(busy, plan.main.memory.kv(length, 1) / ENTRY_WRITE_BYTES_PER_S)
        return wait, busy, 1 + len(others) * self._has_chunks
