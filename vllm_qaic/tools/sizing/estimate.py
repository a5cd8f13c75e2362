"""What a replay of traffic says of an engine, or of several that serve it together."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_qaic.cost.timing import RunTime

# `vllm bench serve` has the same names for them.
_PERCENTILES = {"median": 50, "p90": 90, "p99": 99}


@dataclass(frozen=True, eq=False)
class Estimate:
    """For one replica, or for one host's producers and consumers."""

    # Each request's seconds to its first token or its result, and for each later token.
    ttfts: np.ndarray
    tpots: np.ndarray
    requests_per_s: float
    # 0 for an engine that pools, or only prefills.
    output_tokens_per_s: float
    # The card's time for one request. The first includes any encoder's.
    prefill: RunTime
    decode: RunTime
    # The arrivals as a share of the most that it could serve. None if clients wait for answers.
    load: float | None
    # The cards that its chips amount to, and their power.
    cards: float
    watts: float

    @property
    def ttft_ms(self) -> float:
        """The mean time to the first token."""
        return 1000 * float(self.ttfts.mean())

    @property
    def tpot_ms(self) -> float | None:
        """The mean time for each later token, if there are any."""
        return 1000 * float(self.tpots.mean()) if len(self.tpots) else None

    def latencies_ms(self, percentile: float) -> tuple[float, float]:
        """The time to the first token and the time per token, which is 0 if there is none."""
        ttft, tpot = (
            1000 * float(np.percentile(times, percentile)) if len(times) else 0
            for times in (self.ttfts, self.tpots)
        )
        return ttft, tpot

    def to_json(self, usd_per_card_hour: float | None = None) -> dict[str, Any]:
        """The figures of a report."""
        data: dict[str, Any] = {"ttft_ms": self.ttft_ms, "tpot_ms": self.tpot_ms}
        for name, percentile in _PERCENTILES.items():
            ttft, tpot = self.latencies_ms(percentile)
            data |= {f"{name}_ttft_ms": ttft, f"{name}_tpot_ms": tpot or None}
        return data | {
            "output_tokens_per_s": self.output_tokens_per_s or None,
            "requests_per_s": self.requests_per_s,
            "load": self.load,
            "ttft_bound": self.prefill.bound,
            "tpot_bound": (self.decode if any(self.decode) else self.prefill).bound,
            "throughput_bound": RunTime.total((self.prefill, self.decode)).bound,
            **self.costs(self.watts, self.cards, 1, usd_per_card_hour),
        }

    def costs(
        self, watts: float, cards: float, copies: int, usd_per_card_hour: float | None
    ) -> dict[str, float | None]:
        """The energy and the price, if so many copies of it take these watts and cards."""
        usd_per_s = usd_per_card_hour and cards * usd_per_card_hour / 3600
        costs: dict[str, float | None] = {"watts": watts}
        for unit, rate in (("token", self.output_tokens_per_s), ("request", self.requests_per_s)):
            each = 1 / (copies * rate) if rate else None
            costs[f"joules_per_{unit}"] = each and watts * each
            costs[f"usd_per_million_{unit}s"] = each and usd_per_s and 1e6 * usd_per_s * each
        return costs
