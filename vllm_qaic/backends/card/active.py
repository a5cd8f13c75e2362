"""What every program on a card needs: execution objects used in turn, failure and release."""

import contextlib
import gc
import itertools
import weakref
from collections import deque
from collections.abc import Callable

from vllm_qaic.backends.card.execution import ExecutionObject
from vllm_qaic.backends.card.session import Session
from vllm_qaic.backends.protocol import Run
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph.spec import Spec

# One under way and one waiting. On a card, four stages did best with 8 to 10 runs.
_RUNS_A_STAGE = 2


class ActiveProgram:
    """A program that is active on its chips, with an execution object for each queued run."""

    def __init__(self, session: Session, spec: Spec) -> None:
        self._session = session
        self._executions: list[ExecutionObject] = []
        # Each with its run, if a decoder's caller waits for the result.
        self._under_way: deque[tuple[ExecutionObject, Run | None]] = deque()
        self._failure: str | None = None
        # Also at exit, and when an engine is dropped with no shutdown.
        self._release = weakref.finalize(self, _release, session, self._executions, self._under_way)
        try:
            if session.layout.contradicts(spec):
                layout = session.layout
                found = tuple(layout.passed) if layout.hides_state else layout.spec()
                raise DeviceError(f"The program is {found}, but the engine expects {spec}.")
            depth = (
                session.config.device.prefill_queue_len
                or _RUNS_A_STAGE * session.config.compiler.stages
            )
            self._executions += (
                ExecutionObject(session) for _ in range(depth if session.keeps_order else 1)
            )
            self._turns = itertools.cycle(self._executions)
        except BaseException:
            self.close()
            raise

    def check_health(self) -> None:
        """Raise a DeviceError if the program is closed, or a chip does not answer."""
        self._require_open()
        self._session.check_chips()

    def close(self) -> None:
        """Wait for the queued runs, and release the chips."""
        self._release()

    @property
    def is_closed(self) -> bool:
        """Whether the chips have been released, by `close` or after a failure."""
        return not self._release.alive

    def _require_open(self) -> None:
        if self.is_closed:
            raise DeviceError(self._failure or "The card has been closed.")

    def _guarded(self, action: Callable[[], None]) -> None:
        """Call `action`. If it raises a DeviceError, release the chips first."""
        try:
            return action()
        except DeviceError as error:
            self._failure = str(error)
        # The retained state can no longer be trusted, so the chips go back at once. That must be
        # out here: the error's traceback holds ExecObjs.
        gc.collect()
        self._under_way.clear()
        self.close()
        raise DeviceError(self._failure)


def _release(
    session: Session,
    executions: list[ExecutionObject],
    under_way: deque[tuple[ExecutionObject, Run | None]],
) -> None:
    with contextlib.suppress(DeviceError):
        while under_way:
            under_way.popleft()[0].finish()
    for execution in executions:
        execution.close()
    session.close()
