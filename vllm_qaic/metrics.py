"""The plugin's own entries on /metrics. vLLM loads this class by its entry point."""

import functools
from typing import Any

from prometheus_client import Counter
from vllm.v1.metrics.loggers import StatLoggerBase


@functools.cache
def _counters() -> tuple[Counter, Counter]:
    # With vLLM's own prefix, the names would be dropped whenever vLLM registers its own.
    return (
        Counter("qaic:multiply_adds", "Work that the compiled shapes ask of a card.", ["engine"]),
        Counter("qaic:padded_multiply_adds", "The part of it that is padding.", ["engine"]),
    )


class PaddingMetrics(StatLoggerBase):
    """The runner reports in the field where a GPU reports the padding of its CUDA graphs."""

    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self._counters = [counter.labels(engine_index) for counter in _counters()]
        self._is_ours = hasattr(vllm_config, "qaic_plan")

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_ours and scheduler_stats and (step := scheduler_stats.cudagraph_stats):
            total, padded = self._counters
            total.inc(step.num_padded_tokens)
            padded.inc(step.num_paddings)

    def log_engine_initialized(self) -> None:
        """The worker has logged all there is to say."""
