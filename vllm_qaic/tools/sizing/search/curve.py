"""A formula from queueing theory for a replica's latency at each rate.

It only chooses which settings are worth a replay. Every figure of an answer comes from a replay.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vllm_qaic.tools.sizing.search.targets import MAX_LOAD
from vllm_qaic.tools.sizing.service import Service

_POINTS = 96
# A request waits for the steps that are under way, about so many, before its own first.
_STEPS_AHEAD = 1.2
# A target that even an idle engine misses gives way to so many times that engine's latency.
_NEAREST = 1.15


class Curve(NamedTuple):
    """Each field rises with the rate. The latencies are at one percentile."""

    rates: np.ndarray
    ttft_ms: np.ndarray
    tpot_ms: np.ndarray
    loads: np.ndarray

    @classmethod
    def of(cls, service: Service, percentile: float) -> "Curve":
        """Little's law gives the rate at which so many requests are in the engine."""
        tail = -math.log(1 - percentile / 100)
        spread = max(0, NormalDist().inv_cdf(percentile / 100))
        slots = service.slots
        held = np.geomspace(1e-3, slots if service.steps else 64, _POINTS)
        step, slow = _steps(service, held + 1, held + 1 + 0.7 * spread * np.sqrt(held))
        rates = held / (service.waits.mean() + service.steps * step + held * service.prefill)
        # Decoding stalls for all of a prompt's time in the stages.
        busy = np.minimum(0.99, rates * min(service.waits.mean(), 2 * service.prefill))
        # Each of a prompt's steps also has a decode run.
        between = -np.expm1(-held) * step
        chunks = np.percentile(service.chunks, percentile)
        alone = np.percentile(service.waits, percentile) + (chunks + _STEPS_AHEAD) * between
        # Prompts in chunks share the engine with the one before and the one after. Whole ones wait
        # only for the one before, but fill the stages less well.
        each = service.prefill if chunks > 1 else (service.prefill + service.waits.mean()) / 2
        shared = np.minimum(0.99, rates * each)
        one_other = np.maximum(0, 1 - (1 - percentile / 100) / (min(2, max(1, chunks)) * shared))
        ttft = alone + each * (one_other + tail * shared**2 / (1 - shared))
        tpot = slow / (1 - busy)
        if service.steps:
            stay = service.steps * step / (1 - busy)
            tpot += spread * service.prefill * np.sqrt(rates * stay) / service.steps
            # With every slot taken, steps are at their slowest. The chance of that is Sakasegawa's
            # approximation of Erlang's.
            stay = service.steps * service.step(slots) / (1 - busy) + ttft
            used = np.minimum(0.999, rates * stay / slots)
            full = used ** (math.sqrt(2 * slots + 2) - 1)
            ttft += np.maximum(0, np.log(full) + tail) * stay / (2 * slots * (1 - used))
        loads = rates * (service.prefill + service.decode)
        return cls(*np.maximum.accumulate([rates, 1000 * ttft, 1000 * tpot, loads], axis=1))

    def at(self, rate: float) -> tuple[float, float, float]:
        """The two latencies and the load."""
        ttft, tpot = (float(np.interp(rate, self.rates, own)) for own in self[1:3])
        return ttft, tpot, float(rate * self.loads[0] / self.rates[0])

    def max_rate(self, ttft_ms: float, tpot_ms: float) -> float:
        """The highest rate within these latencies, or else one at which they come nearest."""
        limits = []
        for most, values in zip((ttft_ms, tpot_ms, 0.98 * MAX_LOAD), self[1:], strict=True):
            most = most if most > values[0] else _NEAREST * values[0]
            limits.append(float(np.interp(most, values, self.rates)))
        return min(limits)


def with_clients(service: Service, clients: int, percentile: float) -> tuple[float, float]:
    """The two latencies in milliseconds, for clients that start together."""
    ttft = np.percentile(service.waits, percentile) + (clients - 1) * service.prefill
    if not service.steps:
        return 1000 * float(ttft), 0
    others = (clients - 1) * service.prefill / service.chunks.mean().clip(1) / service.steps
    return 1000 * float(ttft), 1000 * (service.step(min(clients, service.slots)) + float(others))


def _steps(service: Service, *rows: np.ndarray) -> list[np.ndarray]:
    """The time of a decode step at these mean numbers of rows, which vary around their means."""
    if not service.steps:
        return [np.zeros_like(own) for own in rows]
    counts = sorted({min(service.slots, math.ceil(1.5**n)) for n in range(21)})
    seconds = [service.step(count) for count in counts]
    return [np.interp(own, counts, seconds) for own in rows]
