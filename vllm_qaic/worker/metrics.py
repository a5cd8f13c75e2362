"""The plugin's own entries on /metrics. vLLM loads this class by its entry point."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import vllm.envs
from prometheus_client import Counter, Gauge
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.perf import PerfStats

from vllm_qaic.runtime.stats import unpack
from vllm_qaic.runtime.workload import Workload
from vllm_qaic.version import __version__
from vllm_qaic.worker.chip_metrics import ChipMonitor

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.metrics.stats import SchedulerStats

    from vllm_qaic.planner.records import Plan


class _Metrics(NamedTuple):
    """The Prometheus collectors. A process registers each name once, so its engines share them."""

    total: Counter
    padded: Counter
    overflows: Counter
    busy: Counter
    slot_usage: Gauge
    meaningless: Gauge
    build_info: Gauge


@functools.cache
def _metrics() -> _Metrics:
    # With vLLM's own prefix, the names would be dropped whenever vLLM registers its own.
    labels = ["engine", "model_name"]
    return _Metrics(
        Counter("qaic:multiply_adds", "Work that the compiled shapes ask of a card.", labels),
        Counter("qaic:padded_multiply_adds", "The part of it that is padding.", labels),
        Counter("qaic:overflowed_requests", "Requests whose output was not finite.", labels),
        Counter("qaic:device_busy_seconds", "Time for which the device has had work.", labels),
        Gauge(
            "qaic:slot_usage_perc",
            "Slots in use over slots, from 0 to 1.",
            labels,
            multiprocess_mode="mostrecent",
        ),
        Gauge(
            "qaic:text_is_meaningless",
            "1 on the timed back end, which runs no model. Its latencies are estimates.",
            labels,
            multiprocess_mode="mostrecent",
        ),
        Gauge(
            "qaic:build_info",
            "Always 1. Its label is the plugin's version.",
            ["version"],
            multiprocess_mode="mostrecent",
        ),
    )


class PaddingMetrics(StatLoggerBase):
    """Exports an engine's padding and use of slots, and corrects vLLM's MFU estimates."""

    def __init__(self, vllm_config: "VllmConfig", engine_index: int = 0) -> None:
        self._config = vllm_config
        self._plan: Plan | None = getattr(vllm_config, "qaic_plan", None)
        labels = (engine_index, vllm_config.model_config.served_model_name)
        self._busy = _metrics().busy.labels(*labels)
        has_chips = self._plan and self._plan.device.cores
        self._chips = ChipMonitor(vllm_config, engine_index) if has_chips else None
        self._total = _metrics().total.labels(*labels)
        self._padded = _metrics().padded.labels(*labels)
        self._overflows = _metrics().overflows.labels(*labels)
        _metrics().build_info.labels(__version__).set(1)
        # A pooled text holds no slot, and a gauge that stays at 0 would say that all is idle.
        has_slots = self._plan and self._plan.spec.task == "generate"
        self._slot_usage = _metrics().slot_usage.labels(*labels) if has_slots else None
        if self._plan and not self._plan.device.computes:
            _metrics().meaningless.labels(*labels).set(1)

    def record(
        self, scheduler_stats: "SchedulerStats | None", *args: object, **kwargs: object
    ) -> None:
        """Update the metrics after a step, and take the workload out of vLLM's statistics."""
        if not (self._plan and scheduler_stats):
            return
        if self._slot_usage:
            self._slot_usage.set(min(1, scheduler_stats.num_running_reqs / self._usable_slots()))
        work, overflows, busy = unpack(scheduler_stats.cudagraph_stats)
        self._busy.inc(busy)
        if self._chips:
            self._chips.busy_seconds += busy
        self._overflows.inc(overflows)
        self._total.inc(work.total)
        self._padded.inc(work.total - work.useful)
        # vLLM's own loggers get these stats after a plugin's.
        scheduler_stats.cudagraph_stats = None
        wants_mfu = self._config.observability_config.enable_mfu_metrics
        if wants_mfu and not vllm.envs.VLLM_DEBUG_MFU_METRICS:
            scheduler_stats.perf_stats = self._for_each_chip(work)

    def log_engine_initialized(self) -> None:
        """Do nothing, as the worker logs the start-up report."""

    def _usable_slots(self) -> int:
        """How many requests may run at once. A precompiled program may have more slots."""
        scheduler = self._config.scheduler_config
        return getattr(scheduler, "max_num_active_seqs", None) or scheduler.max_num_seqs

    def _for_each_chip(self, work: Workload) -> PerfStats:
        """One chip's FLOPs, bytes read and bytes written, in place of vLLM's estimate for a GPU."""
        assert self._plan is not None
        main = self._plan.main
        memory = main.memory
        chips = self._plan.device.chips(main.config.chips)
        read = work.runs * memory.matmul_weights + work.read * memory.kv_per_token
        read -= work.unread * self._plan.device.footprint(main.config.formats).matmul_weight
        written = work.written * memory.kv_per_token
        return PerfStats(*(round(count / chips) for count in (2 * work.useful, read, written)))
