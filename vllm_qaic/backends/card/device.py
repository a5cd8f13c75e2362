"""Run work on a card, with the next run queued while one is under way."""

import gc
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.card.lanes import Lane
from vllm_qaic.backends.card.session import Session
from vllm_qaic.backends.feeds import idle_run, live_logits
from vllm_qaic.backends.protocol import ProgramSpec, Run, Transfer, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.errors import DeviceError

_DEFAULT_LANES = 2


class _Launch(NamedTuple):
    """Slices move only with a run: an upload before it, a download after it."""

    run: Run | None
    transfer: Transfer | None


class CardDevice:
    def __init__(self, session: Session, spec: ProgramSpec) -> None:
        self.spec, self.retained = spec, session.layout.retained
        self._session = session
        self._lanes: list[Lane] = []
        self._failure: str | None = None
        # Also at exit, and when an engine is dropped with no shutdown.
        self._release = weakref.finalize(self, _release, session, self._lanes)
        self._idle = idle_run(min(spec.shapes, key=lambda shape: shape.cost))
        try:
            if session.layout.contradicts(spec):
                found = session.layout.spec()
                raise DeviceError(f"The program is {found}, but the engine expects {spec}.")
            depth = session.config.prefill_queue_len or _DEFAULT_LANES
            self._lanes += (Lane(session) for _ in range(depth if session.keeps_order else 1))
        except BaseException:
            self.close()
            raise

    def run(self, work: Sequence[Work]) -> list[np.ndarray]:
        self._require_open()
        check_work(work, self, self._session.layout.vocab_size)
        try:
            return self._pipeline(_pair_up(work))
        except DeviceError as error:
            self._failure = str(error)
        # The retained state can no longer be trusted, so the chips go back at once. That must be
        # out here: the error's traceback holds ExecObjs.
        gc.collect()
        self.close()
        raise DeviceError(self._failure)

    def check_health(self) -> None:
        self._require_open()
        self._session.check_chips()

    def close(self) -> None:
        self._release()

    def _require_open(self) -> None:
        if not self._release.alive:
            raise DeviceError(self._failure or "The card has been closed.")

    def _pipeline(self, launches: list[_Launch]) -> list[np.ndarray]:
        logits: list[np.ndarray] = []
        under_way: deque[tuple[Lane, Run | None]] = deque()

        def finish_oldest(lane_is_reused: bool) -> None:
            lane, run = under_way.popleft()
            buffer = lane.finish()
            if run is not None:
                rows = live_logits(run, buffer)
                logits.append(rows.copy() if lane_is_reused else rows)

        for number, (run, transfer) in enumerate(launches):
            # An upload may send what a download has yet to bring.
            while len(under_way) == len(self._lanes) or (
                transfer and transfer.upload and any(lane.downloading for lane, _ in under_way)
            ):
                finish_oldest(lane_is_reused=True)
            lane = self._lanes[number % len(self._lanes)]
            lane.start(run or self._idle, transfer)
            under_way.append((lane, run))
        while under_way:
            finish_oldest(lane_is_reused=False)
        return logits


def _pair_up(work: Sequence[Work]) -> list[_Launch]:
    """A transfer rides with the run beside it where it can, and else with a run of padding."""
    launches: list[_Launch] = []
    for item in work:
        last = launches[-1] if launches else _Launch(None, None)
        if isinstance(item, Run):
            if last.run is None and last.transfer and last.transfer.upload:
                launches[-1] = _Launch(item, last.transfer)
            else:
                launches.append(_Launch(item, None))
        elif not item.upload and last.run and last.transfer is None:
            launches[-1] = _Launch(last.run, item)
        else:
            launches.append(_Launch(None, item))
    return launches


def _release(session: Session, lanes: list[Lane]) -> None:
    for lane in lanes:
        lane.close()
    session.close()
