"""On SIGTERM, drain the requests, let the worker release its chips, and log no error."""

import asyncio
import contextlib
import functools
import threading
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import SERVERS

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_RELEASE_SECONDS = 10
_ABORT_SECONDS = 2
# The function that ends processes, by its name for API servers, engines and their coordinator.
_STOPS = [f"vllm.v1.{name}:shutdown" for name in ("utils", "engine.utils", "engine.coordinator")]
_GET_OUTPUT = "vllm.v1.engine.core_client:AsyncMPClient.get_output_async"


def _build(async_llm: ModuleType) -> dict[str, object]:
    from vllm.v1.engine.core_client import AsyncMPClient
    from vllm.v1.utils import shutdown as stock_stop

    stock = async_llm.AsyncLLM.shutdown
    stock_output = AsyncMPClient.get_output_async

    @functools.wraps(stock)
    def shutdown(self: "AsyncLLM", timeout: float | None = None) -> None:
        if timeout and _drain(self, timeout):
            timeout = 0
        if client := getattr(self, "engine_core", None):
            client.qaic_is_stopping = True
        stock(self, timeout)
        if handler := getattr(self, "output_handler", None):
            fail_all = self.output_processor.propagate_error
            error = async_llm.EngineDeadError()
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                handler.get_loop().call_soon_threadsafe(fail_all, error)

    @functools.wraps(stock_output)
    async def get_output(self: "AsyncMPClient") -> object:
        try:
            return await stock_output(self)
        except async_llm.EngineDeadError:
            if getattr(self, "qaic_is_stopping", False):
                # vLLM is about to cancel the reader, which would first log this as a failure.
                raise asyncio.CancelledError from None
            raise

    @functools.wraps(stock_stop)
    def stop(procs: list[object], timeout: float | None = None) -> None:
        # An engine does not wait that long for its requests: it reads its own copy of the timeout.
        stock_stop(procs, _RELEASE_SECONDS if timeout == 0 else timeout)

    return {"AsyncLLM.shutdown": shutdown, _GET_OUTPUT: get_output} | dict.fromkeys(_STOPS, stop)


def _drain(llm: "AsyncLLM", seconds: float) -> bool:
    """Wait for a server's requests, and abort any that are left. False if it has none to count.

    vLLM's own drain is the engine's, so it accepts requests only to abort them, and cuts off those
    that have yet to reach the engine.
    """
    drain = getattr(llm, "qaic_drain", None)
    handler = getattr(llm, "output_handler", None)
    # In the server's own thread nothing could end, and it has stopped by then.
    if not (drain and handler) or threading.current_thread() is threading.main_thread():
        return drain is not None
    if not drain.wait(seconds):

        async def abort() -> None:
            await llm.abort([*llm.output_processor.request_states], internal=True)

        asyncio.run_coroutine_threadsafe(abort(), handler.get_loop())
        drain.wait(_ABORT_SECONDS)
    return True


PATCH = Patch(
    name="patch_shutdown",
    module="vllm.v1.engine.async_llm",
    targets={
        "AsyncLLM.shutdown": "self timeout",
        "AsyncLLM.abort": "self request_id internal",
        _GET_OUTPUT: "self",
        **dict.fromkeys(_STOPS, "procs timeout"),
        "EngineDeadError": None,
    },
    why="SIGTERM aborts new requests, kills the worker at once, and is logged as a failure",
    remove_when="vLLM drains at the HTTP server, and gives the worker time to end",
    build=_build,
    used_by=SERVERS,
)
