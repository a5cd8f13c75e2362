"""What a deployment must achieve."""

import math
from typing import NamedTuple

# Nearer to its capacity than this, an engine's queue takes too long to settle for a replay to show.
MAX_LOAD = 0.9


class Targets(NamedTuple):
    """None sets no target. The rate is the traffic's."""

    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    percentile: float = 90
    # How many requests it must hold at once.
    concurrency: int | None = None
    cards_per_host: int = 8

    @property
    def latencies_ms(self) -> tuple[float, float]:
        """The most time to a first token, and for each later one."""
        return self.max_ttft_ms or math.inf, self.max_tpot_ms or math.inf

    def excess(self, ttft_ms: float, tpot_ms: float, load: float | None) -> float:
        """The largest ratio by which these figures miss a target. At most 1, they meet them."""
        most_ttft, most_tpot = self.latencies_ms
        return max(ttft_ms / most_ttft, tpot_ms / most_tpot, (load or 0) / MAX_LOAD)
