"""Each chip's state, memory, temperature and power, for /metrics."""

import functools
import logging
import math
import threading
import time
import weakref
from typing import TYPE_CHECKING

from prometheus_client import Gauge

from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import Chip, list_chips
from vllm_qaic.cost.power import chip_watts
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.errors import DeviceError
from vllm_qaic.planner.settings import MAIN

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_qaic.planner.records import Plan

logger = logging.getLogger(f"vllm.{__name__}")

_EVERY_SECONDS = 10
_GAUGES = {
    "ready": "1 if the SDK reports the chip as working.",
    "memory_total_bytes": "The chip's memory.",
    "memory_used_bytes": "The part of it that is in use, by any program.",
    "temperature_celsius": "The chip's temperature.",
    "power_watts": "The chip's own power.",
    "board_power_watts": "The power of its whole card.",
}
# By the chip's id and its card's serial number. A figure that is not reported is None.
_Readings = dict[tuple[int, str], dict[str, float | None]]


@functools.cache
def _gauges() -> dict[str, Gauge]:
    return {
        name: Gauge(f"qaic:chip_{name}", text, ["chip", "board"], multiprocess_mode="mostrecent")
        for name, text in _GAUGES.items()
    }


class ChipMonitor:
    """Sets the gauges from a thread, for as long as it lives. On `timed` they are estimates."""

    def __init__(self, config: "VllmConfig", replica: int) -> None:
        self._plan: Plan = config.qaic_plan
        self._backend = config.qaic_backends[MAIN]
        self._replica = replica
        self._seen: dict[int, tuple[str, set[str]]] = {}
        self._since = time.monotonic()
        # The device's time since the last reading.
        self.busy_seconds = 0.0
        # The SDK reports on all of a host's chips at once.
        is_first = replica == (config.parallel_config.data_parallel_rank or 0)
        if is_first or not isinstance(self._backend, CardBackend):
            self.update()
            threading.Thread(target=_repeat, args=[weakref.ref(self)], daemon=True).start()

    def update(self) -> None:
        """Take one reading. A chip that is missing from it is no longer ready."""
        backend = self._backend
        readings = self._read(backend) if isinstance(backend, CardBackend) else self._estimate()
        for chip, (board, names) in self._seen.items():
            if (chip, board) not in readings:
                readings[chip, board] = {**dict.fromkeys(names, math.nan), "ready": 0}
        for (chip, board), figures in readings.items():
            known = {name: value for name, value in figures.items() if value is not None}
            self._seen[chip] = (board, {*known})
            for name, value in known.items():
                _gauges()[name].labels(chip, board).set(value)

    def _read(self, backend: CardBackend) -> _Readings:
        groups = [own.config.chips.device_group for own in self._plan.programs.values()]
        own = {chip for group in groups for chip in group or ()} if groups[0] else None
        try:
            chips = list_chips(backend.sdk)
        except DeviceError as error:
            logger.warning("%s", error)
            return {}
        return {(c.id, c.board): _figures(c) for c in chips if c.ready and c.id in (own or [c.id])}

    def _estimate(self) -> _Readings:
        """By the plan's memory and the busy share. Nothing says what the temperature would be."""
        plan = self._plan
        config = plan.main.config
        product = PRODUCTS[config.device.card]
        now = time.monotonic()
        watts = chip_watts(product, decode=self.busy_seconds / (now - self._since))
        self.busy_seconds = 0
        self._since = now
        memory = plan.main.memory
        state = memory.device_kv(plan.max_model_len, plan.settings.slots)
        count = config.chips.count
        used = (memory.weights + state * (plan.settings.task == "generate")) / count
        figures: dict[str, float | None] = dict(
            ready=1, memory_total_bytes=product.memory, memory_used_bytes=used, power_watts=watts
        )
        first = self._replica * count
        ids = (config.chips.device_group or range(first + count))[first : first + count]
        return dict.fromkeys(((chip, "timed") for chip in ids), figures)


def _figures(chip: Chip) -> dict[str, float | None]:
    return {
        "ready": 1,
        "memory_total_bytes": chip.memory,
        "memory_used_bytes": chip.memory - chip.free_memory,
        "temperature_celsius": chip.celsius,
        "power_watts": chip.watts,
        "board_power_watts": chip.board_watts,
    }


def _repeat(monitor: "weakref.ref[ChipMonitor]") -> None:
    while True:
        time.sleep(_EVERY_SECONDS)
        if (alive := monitor()) is None:
            return
        alive.update()
        del alive
