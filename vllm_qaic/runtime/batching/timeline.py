"""Host and device time for each step, as a trace that Perfetto opens."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(f"vllm.{__name__}")

_TRACKS = {"host": 1, "device": 2}
# About an hour of decoding. A profile that nobody stops must not fill the memory.
MAX_EVENTS = 1_000_000


class Timeline:
    """Records spans of time on a "host" and a "device" track, between `start` and `stop`."""

    def __init__(self) -> None:
        self._events: list[dict[str, object]] | None = None
        self._prefix = ""
        self._device_seconds = 0.0

    def take_device_seconds(self) -> float:
        """The length of the device's spans since the last call, whether or not it records."""
        seconds = self._device_seconds
        self._device_seconds = 0
        return seconds

    def start(self, prefix: str | None) -> None:
        """Begin to record, unless that is under way. `prefix` begins the trace file's name."""
        if self._events is None:
            self._events = [
                _event(track, "thread_name", ph="M", args={"name": track}) for track in _TRACKS
            ]
            self._prefix = re.sub(r"[^\w.-]", "_", prefix or "qaic")

    def stop(self, folder: Path) -> None:
        """Stop recording, and write the trace to a new file in `folder`."""
        events = self._events
        self._events = None
        if events is not None:
            folder.mkdir(parents=True, exist_ok=True)
            file = folder / f"{self._prefix}.{os.getpid()}.{time.time_ns()}.trace.json"
            file.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
            logger.info("Wrote the trace %s.", file)

    def add(self, track: str, name: str, start: float, end: float, **details: int) -> None:
        """Record a span. `start` and `end` are from `time.monotonic`."""
        self._device_seconds += (end - start) * (track == "device")
        if self._events is not None and len(self._events) < MAX_EVENTS:
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            self._events.append(_event(track, name, ph="X", args=details, **times))

    @contextmanager
    def span(self, track: str, name: str, **details: int) -> Iterator[None]:
        """Record the `with` block as a span."""
        start = time.monotonic()
        yield
        self.add(track, name, start, time.monotonic(), **details)


def _event(track: str, name: str, **fields: object) -> dict[str, object]:
    return {"name": name, "pid": os.getpid(), "tid": _TRACKS[track], **fields}
