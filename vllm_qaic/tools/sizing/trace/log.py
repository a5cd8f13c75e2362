"""A log of requests, and the sample of it that one replica replays."""

import functools
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_qaic.tools.sizing.traffic import Arrival, Traffic

# The tokens that each of Mooncake's `hash_ids` stands for.
_TOKENS_AN_ID = 512
# A share that is too long to replay is cut to so many stretches, spread evenly over its requests.
_STRETCHES = 8
_PARTS_FOR_PEAK = 20
# So many requests before a stretch may have left their prefixes in the cache.
_EARLIER = 500


class Log(NamedTuple):
    """Requests in the order of their times, which are seconds from the first."""

    times: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    # The ids of all prefixes, and where each request's start and stop.
    ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    has_outputs: bool

    @property
    def rate(self) -> float:
        """Its mean requests a second."""
        return (len(self.times) - 1) / float(self.times[-1])

    def prefix(self, row: int) -> list[int]:
        """The ids of one request's prefix."""
        return self.ids[self.starts[row] : self.stops[row]].tolist()

    def new_tokens(self, row: int, known: Container[int]) -> int:
        """The tokens that a request adds to a cache which holds these ids."""
        hits = _TOKENS_AN_ID * sum(own in known for own in self.prefix(row))
        return max(0, int(self.inputs[row]) - hits) + int(self.outputs[row])

    def traffic(self, rate: float | None) -> "LoggedTraffic":
        """As it was logged, or faster or slower, to have this mean rate."""
        return LoggedTraffic(
            log=self,
            input_len=round(self.inputs.mean()),
            output_len=round(self.outputs.mean()),
            requests_per_s=rate or self.rate,
            prefix_len=_TOKENS_AN_ID if len(self.ids) else 0,
        )


@dataclass(frozen=True, kw_only=True)
class LoggedTraffic(Traffic):
    """Traffic that a log gives. Its lengths and its rate are the log's means."""

    log: Log

    @functools.cached_property
    def longest_prompt(self) -> int:
        """The most tokens that any prompt has."""
        return int(self.log.inputs.max()) + self._image_len

    @functools.cached_property
    def longest(self) -> int:
        """The most tokens that any prompt has together with its answer."""
        return int((self.log.inputs + self.log.outputs).max()) + self._image_len

    def peak_rate(self, percentile: float) -> float:
        """The rate that this share of the requests meet, at most, around their arrival."""
        edges = np.quantile(self._times, np.linspace(0, 1, _PARTS_FOR_PEAK + 1))
        each = len(self._times) / _PARTS_FOR_PEAK
        # The rate of fewer requests is mostly chance.
        if each < 100 or not (span := np.percentile(np.diff(edges), 100 - percentile)):
            return super().peak_rate(percentile)
        return max(float(each / span), super().peak_rate(percentile))

    def sample(self, count: int, replicas: float = 1) -> list[Arrival]:
        """The stretches follow one another, so a queue carries over from each to the next."""
        log = self.log
        arrivals: list[Arrival] = []
        for replica, before, rows in self._stretches(count, replicas):
            start = arrivals[-1].time + replicas / (self.requests_per_s or 1) if arrivals else 0
            times = self._times[rows] - self._times[rows[0]] + start
            ages = self._ages(before)
            seen: set[int] = set()
            cached = 0
            for time, row in zip(times.tolist(), rows.tolist(), strict=True):
                ids = log.prefix(row)
                known = [own for own in ids if own in ages]
                is_first = known and known[-1] not in seen
                earlier = (len(known), ages[known[-1]] + cached) if is_first else (0, 0)
                cached += log.new_tokens(row, seen)
                seen.update(ids)
                # One replica has not seen another's prefixes.
                prefix = tuple(own + (replica << 31) for own in ids)
                prompt = int(log.inputs[row]) + self._image_len
                arrivals.append(Arrival(time, prompt, int(log.outputs[row]), prefix, earlier))
        return arrivals

    def backlog(self, count: int, replicas: float, prefill: float, decode: float) -> np.ndarray:
        """The work that is left at each arrival, over the whole log, if no replica ever idles."""
        log = self.log
        work = log.inputs * (prefill / log.inputs.mean())
        work += log.outputs * (decode / log.outputs.mean())
        ahead = (work.cumsum() - work) / replicas - self._times
        left = ahead - np.minimum.accumulate(ahead)
        return left[np.concatenate([rows for *_, rows in self._stretches(count, replicas)])]

    @property
    def _image_len(self) -> int:
        return self.images * self.image_tokens

    @functools.cached_property
    def _times(self) -> np.ndarray:
        return self.log.times * (self.log.rate / (self.requests_per_s or self.log.rate))

    def _ages(self, rows: np.ndarray) -> dict[int, int]:
        """For each id in these requests, the tokens that were cached after its last use."""
        ages: dict[int, int] = {}
        cached = 0
        for row in rows[::-1].tolist() if self.prefix_len else ():
            cached += self.log.new_tokens(row, ages)
            for own in self.log.prefix(row):
                ages.setdefault(own, cached)
        return ages

    def _stretches(self, count: int, replicas: float) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For each, the replica's number, the requests that it skips before, and its own."""
        routes = (np.random.default_rng(0).random(len(self._times)) * replicas).astype(int)
        if len(rows := np.flatnonzero(routes == 0)) > count:
            length = count // _STRETCHES
            starts = np.linspace(0, len(rows), 2 * _STRETCHES + 1, dtype=int)[1::2] - length // 2
            return [(0, rows[:at][-_EARLIER:], rows[at : at + length]) for at in starts]
        used = np.unique(routes)
        wanted = used[: math.ceil(count * len(used) / len(routes))].tolist()
        return [(replica, rows[:0], np.flatnonzero(routes == replica)) for replica in wanted]
