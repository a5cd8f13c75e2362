"""Whether other threads run while the SDK waits for a chip. Our timeouts depend on it."""

import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace
from typing import Any

from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import idle_chips, list_chips, named_chips
from vllm_qaic.backends.card.device import CardDevice
from vllm_qaic.backends.card.session import Session
from vllm_qaic.tools.conformance.self_test.bench import CHUNK, PLAIN, Bench, Mismatch, Skipped, feed

_RUNS = 20
_TICK_SECONDS = 5e-5
# A shorter wait might end before another thread wakes.
_TELLING_WAIT_SECONDS = 5e-4


class _WatchedSession(Session):
    """A session that notes whether another thread ran while it waited for the runtime."""

    ticks = 0
    released = False
    longest_wait = 0.0

    def wait(self, execution: Any) -> None:  # noqa: ANN401
        def watched() -> object:
            ticks = self.ticks
            start = time.perf_counter()
            status = execution.waitForCompletion()
            self.released |= self.ticks > ticks
            self.longest_wait = max(self.longest_wait, time.perf_counter() - start)
            return status

        super().wait(SimpleNamespace(waitForCompletion=watched))


def waiting_releases_the_gil(bench: Bench) -> str:
    """Check that a second thread runs during the SDK's waitForCompletion."""
    backend = bench.backend
    group = bench.config.chips.device_group
    if not isinstance(backend, CardBackend):
        raise Skipped("only the card back end waits for the SDK")
    bench.close()
    chips = list_chips(backend.sdk)
    chosen = named_chips(chips, group) if group else idle_chips(chips, backend.chips)
    session = _WatchedSession(backend.sdk, bench.build(), [c.id for c in chosen], bench.config)
    done = threading.Event()
    interval = sys.getswitchinterval()

    def tick() -> None:
        while not done.wait(_TICK_SECONDS):
            session.ticks += 1

    with closing(CardDevice(session, PLAIN.spec)) as device:
        # Python now takes the GIL from no thread, so a tick means that it was given up.
        sys.setswitchinterval(60)
        try:
            threading.Thread(target=tick, daemon=True).start()
            for _ in range(_RUNS):
                feed(device, [(0, 0, bench.text(CHUNK))])
        finally:
            done.set()
            sys.setswitchinterval(interval)
    if session.released:
        return "another thread ran during waitForCompletion"
    if session.longest_wait < _TELLING_WAIT_SECONDS:
        raise Skipped("every wait was too short to tell")
    raise Mismatch(f"no other thread ran during {_RUNS} calls of waitForCompletion")
