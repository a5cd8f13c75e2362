"""A program that is active on its chips, from loading to release."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_qaic.backends.card.layout import open_program
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.visible_devices import all_chips_visible
from vllm_qaic.errors import ChipsTakenError, DeviceError

logger = logging.getLogger(f"vllm.{__name__}")

_MEANINGS = {
    "QS_PERM": "permission was denied; add the user to the group `qaic`",
    "QS_NOMEM": "the chip has too little free memory; lower max_model_len or max_num_seqs, or "
    "stop the other programs on it",
    "QS_BUSY": "the chip is busy; stop the other programs on it, lower num_cores, or name "
    "another in device_group",
    "QS_NOSPC": "the chip has too few free cores; lower num_cores, or name another in device_group",
    "QS_NODEV": "the chip is gone; see `vllm-qaic doctor`",
    "QS_TIMEDOUT": "the run timed out; VLLM_QAIC_ASYNC_SCHEDULING_EXEC_TIMEOUT sets the limit",
    "QS_DEV_ERROR": "the chip has failed, or no specialisation matches the run; see the runtime's "
    "log and `vllm-qaic doctor`",
}
_TAKEN = ("QS_BUSY", "QS_NOSPC", "QS_NOMEM")
# The runtime should report a timeout itself. We stop waiting for it this much later.
_GRACE_SECONDS = 2
_RETRY_SECONDS = 1

_Function = Callable[..., object]
# Each with a queue for its status. A queue wakes its reader sooner than a Future does.
_Calls = queue.SimpleQueue[tuple[Callable[[], object], queue.SimpleQueue[object]] | None]


class Session:
    """The runtime's context, queue and program for some chips. Its failures become DeviceErrors."""

    def __init__(self, sdk: Sdk, folder: Path, ids: Sequence[int], config: QaicConfig) -> None:
        self.sdk = sdk
        self.config = config
        self.runtime = sdk.runtime()
        self._ids = list(ids)
        self._calls: _Calls = queue.SimpleQueue()
        self._active = False
        self.program: Any = None
        self._qpc, self.layout = open_program(sdk, folder)
        # A daemon, so that a wait which never returns cannot keep the process alive.
        self._waiter = threading.Thread(target=_call_in_turn, args=(self._calls,), daemon=True)
        self._waiter.start()
        self._open = contextlib.ExitStack()
        self._open.enter_context(all_chips_visible())
        try:
            self._activate()
        except BaseException:
            self.close()
            raise

    def _activate(self) -> None:
        runtime = self.runtime
        ids = self._ids
        modern = self.sdk.is_modern
        self._context = self.call("open the chips", runtime.Context, runtime.QIDList(ids))
        if self.config.device.runtime_debug:
            self.do(
                "log for debugging", lambda: self._context.setLogLevel(runtime.QLogLevel.QL_DEBUG)
            )
        self._queue = self.call("create a queue", runtime.Queue, self._context, ids[0])
        self.keeps_order = hasattr(runtime, "QAicQueueProperties")
        if self.keeps_order:
            in_order = runtime.QAicQueueProperties()
            in_order.numThreadsPerQueue = 1
            self.do("order the queue", self._queue.initProperties, in_order)

        properties = runtime.QAicProgramProperties()
        limit = "dataPathTimeoutMs" if modern else "SubmitRetryTimeoutMs"
        setattr(properties, limit, max(1, int(self.config.device.run_timeout_s * 1000)))
        if len(ids) > 1:
            properties.devMapping = ":".join(map(str, ids))
        chip = ids[0] if modern and len(ids) == 1 else None
        arguments = (self._context, chip, self._qpc, properties)
        self.program = self.call("create the program", runtime.Program, *arguments)
        for action, function in (("load", self.program.load), ("activate", self.program.activate)):
            status = self.call(f"{action} the program", function)
            # On a card, a load that found the device busy has worked the second time.
            if status is not None and status == getattr(runtime.QStatus, "QS_BUSY", None):
                time.sleep(_RETRY_SECONDS)
                status = self.call(f"{action} the program", function)
            if status is not None:
                self.check(f"{action} the program", status)
        self._active = True

    def new_execution(self) -> Any:  # noqa: ANN401
        """Create an ExecObj for the program."""
        return self.call("prepare a run", self.runtime.ExecObj, self._context, self.program)

    def enqueue(self, execution: object) -> None:
        """Queue the run that is bound to an ExecObj."""
        self.do("queue a run", self._queue.enqueue, execution)

    def wait(self, execution: Any) -> None:  # noqa: ANN401
        """Wait for an ExecObj's run, on another thread so that a hang can time out."""
        seconds = self.config.device.run_timeout_s
        status = queue.SimpleQueue[object]()
        self._calls.put((execution.waitForCompletion, status))
        try:
            self.check("finish a run", status.get(timeout=seconds + _GRACE_SECONDS))
        except queue.Empty:
            raise self._error("finish a run", f"the run timed out after {seconds:g} s") from None

    def check_chips(self) -> None:
        """Raise a DeviceError unless every chip answers."""
        util = self.call("look at the chips", self.runtime.Util)
        for qid in self._ids:
            self.get("look at the chips", util.getResourceInfo, qid)

    def close(self) -> None:
        """Release the chips. Drop every ExecObj first; a wait that hangs still holds one."""
        self._calls.put((self._deactivate, queue.SimpleQueue()))
        self._calls.put(None)
        self._waiter.join(_GRACE_SECONDS)
        self._open.close()
        if self._waiter.is_alive():
            logger.warning(
                "The runtime is not answering. The chips go back when it does, or at exit."
            )

    def _deactivate(self) -> None:
        if self._active:
            self._active = False
            try:
                self.do("release the program", self.program.deactivate)
            except DeviceError as error:
                logger.warning("%s", error)
        self.program = None
        self._queue = None
        self._context = None
        self._qpc = None

    def call(self, action: str, function: _Function, *arguments: object) -> Any:  # noqa: ANN401
        """Call a function of the runtime. `action` ends the message "could not ..."."""
        try:
            return function(*arguments)
        except Exception as error:  # The runtime's exception types are not documented.
            raise self._error(action, f"{type(error).__name__}: {error}") from None

    def do(self, action: str, function: _Function, *arguments: object) -> None:
        """Call a function that gives a status. A few are not known to give anything."""
        status = self.call(action, function, *arguments)
        if status is not None:
            self.check(action, status)

    def get(self, action: str, function: _Function, *arguments: object) -> Any:  # noqa: ANN401
        """Call a function that gives a status and a value."""
        status, value = self.call(action, function, *arguments)
        self.check(action, status)
        return value

    def check(self, action: str, status: object) -> None:
        """Raise a DeviceError that explains a QStatus, unless it is success."""
        statuses = self.runtime.QStatus
        if status == statuses.QS_SUCCESS:
            return
        name = next((n for n in _MEANINGS if getattr(statuses, n, None) == status), None)
        error = self._error(action, f"{_MEANINGS[name]} ({name})" if name else str(status))
        raise ChipsTakenError(*error.args) if name in _TAKEN and not self._active else error

    def _error(self, action: str, reason: str) -> DeviceError:
        chips = ", ".join(map(str, self._ids))
        return DeviceError(f"QID {chips} (SDK {self.sdk.release}) could not {action}: {reason}.")


def _call_in_turn(calls: _Calls) -> None:
    while entry := calls.get():
        reply = entry[1]
        try:
            status = entry[0]()
        except Exception as error:
            status = f"{type(error).__name__}: {error}"
        # The ExecObj must be gone before the program is released.
        del entry
        reply.put(status)
