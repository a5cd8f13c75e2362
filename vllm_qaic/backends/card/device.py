"""Run work on a card, with the next run queued while one is under way."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.card.active import ActiveProgram
from vllm_qaic.backends.card.session import Session
from vllm_qaic.backends.feeds import graph_inputs, idle_run, live_rows, result_of
from vllm_qaic.backends.protocol import Device, Result, Run, Transfer, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.graph.signature import Signature
from vllm_qaic.graph.spec import ProgramSpec


class _Launch(NamedTuple):
    """One run on the card, with the transfer that goes with it. No `run` means one of padding.

    Slices move only with a run: an upload before it, a download after it.
    """

    run: Run | None
    transfer: Transfer | None


class CardDevice(ActiveProgram, Device):
    """A decoder's program on its chips."""

    # Whether a slice may start after position 0. No card has shown that, so only a probe sets it.
    takes_offsets = False

    def __init__(self, session: Session, spec: ProgramSpec) -> None:
        super().__init__(session, spec)
        self.spec = spec
        self.signature = Signature.read(spec.inputs, session.layout.retained)
        self._results: deque[Result] = deque()
        self.vocab_size = session.layout.vocab_size
        self._idle = idle_run(spec)
        if not session.sdk.is_modern:
            self.transfer_fault = "they need SDK 1.22 or newer"
        elif not self.signature.states:
            self.transfer_fault = (
                "the program hides its state; compile it with split_retained_state_io"
            )

    def submit(self, work: Sequence[Work]) -> None:
        """Queue work on the card. This waits only while every execution object is in use."""
        self._require_open()
        check_work(work, self, self.vocab_size)
        self._guarded(lambda: self._launch(_pair_up(work)))

    def collect(self, runs: int) -> list[Result]:
        """Wait for the oldest `runs` runs, and for the transfers before the next."""
        self._require_open()
        self._guarded(lambda: self._wait_for(runs))
        return [self._results.popleft() for _ in range(runs)]

    def _launch(self, launches: list[_Launch]) -> None:
        under_way = self._under_way
        for run, transfer in launches:
            if transfer and transfer.upload:
                if transfer.start and not self.takes_offsets:
                    transfer = self._from_position_zero(transfer)
                # An upload may send what a download has yet to bring.
                while any(execution.downloading for execution, _ in under_way):
                    self._finish_oldest(is_reused=True)
            if len(under_way) == len(self._executions):
                self._finish_oldest(is_reused=True)
            execution = next(self._turns)
            carrier = run or self._idle
            execution.start(carrier.shape, graph_inputs(carrier), transfer, self.takes_offsets)
            under_way.append((execution, run))

    def _from_position_zero(self, upload: Transfer) -> Transfer:
        """The same upload, with what the slot already holds in front of it."""
        start = upload.start
        whole = {
            name: np.empty((len(array), start + upload.length(name), array.shape[2]), array.dtype)
            for name, array in upload.arrays.items()
        }
        heads = {name: array[:, :start] for name, array in whole.items()}
        self._launch([_Launch(None, Transfer(upload.slot, 0, heads, upload=False))])
        while self._under_way:
            self._finish_oldest(is_reused=True)
        for name, array in upload.arrays.items():
            whole[name][:, start:] = array[upload.index()]
        return Transfer(upload.slot, 0, whole, upload=True)

    def _wait_for(self, runs: int) -> None:
        while self._under_way and (len(self._results) < runs or self._under_way[0][1] is None):
            self._finish_oldest(is_reused=False)

    def _finish_oldest(self, is_reused: bool) -> None:
        execution, run = self._under_way.popleft()
        # Before the wait, since whatever comes after it keeps the chip idle.
        rows = None if run is None else live_rows(run)
        outputs = execution.finish()
        if run is not None and rows is not None:
            result = result_of(outputs, run, rows)
            if is_reused:
                result = result._replace(logits=result.logits.copy(), tokens=result.tokens.copy())
            self._results.append(result)


def _pair_up(work: Sequence[Work]) -> list[_Launch]:
    """Attach each transfer to the run beside it where it can, and else to a run of padding."""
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
