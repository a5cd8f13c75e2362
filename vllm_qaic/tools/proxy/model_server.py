"""One model's `vllm serve`, in processes of its own. When they end, all that they held is free."""

import asyncio
import contextlib
import importlib
import multiprocessing
import os
import signal
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import psutil

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy.liveness import wait_until_unhealthy, while_answering
from vllm_qaic.tools.proxy.relay import POOL, client_of
from vllm_qaic.tools.residents.division import Share

_CHILD = "vllm_qaic.tools.proxy.child"
_POLL_SECONDS = 0.05
_STOP_SECONDS = 30
# Importing vLLM takes longer than loading a model, so it is done once.
_PROCESSES = multiprocessing.get_context("forkserver")


def _call(name: str, *arguments: object) -> None:
    getattr(importlib.import_module(_CHILD), name)(*arguments)


def _start(name: str, *arguments: object) -> tuple[BaseProcess, Connection]:
    """Run a function of `child` in a new process. Returns that, and the pipe for its error."""
    _PROCESSES.set_forkserver_preload([_CHILD])
    problems, report = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=_call, args=(name, *arguments, report))
    process.start()
    report.close()
    return process, problems


def _problem(problems: Connection) -> str | None:
    with contextlib.suppress(EOFError):
        return problems.recv_bytes().decode(errors="replace") if problems.poll() else None
    return None


def check_models(
    models: Mapping[str, Sequence[str]], keys: Sequence[str], resident: Sequence[str]
) -> dict[str, Share]:
    """Check every command line in a child process. With resident models, gives each one's share."""
    process, pipe = _start("check", models, keys, resident)
    pipe.poll(None)
    report = _problem(pipe)
    process.join()
    if process.exitcode or not report:
        raise ConfigError(report or "The models' arguments could not be checked; see above.")
    return msgspec.json.decode(report, type=dict[str, Share])


class Launch(NamedTuple):
    """The arguments of one model's `vllm serve`, and the variables that place it."""

    arguments: Sequence[str]
    environ: Mapping[str, str]


class ModelServer:
    """A `vllm serve` process on a Unix socket, and an HTTP client for it."""

    def __init__(self, launch: Launch, socket: Path) -> None:
        socket.unlink(missing_ok=True)
        arguments = [*launch.arguments, "--uds", str(socket)]
        self._process, self._problems = _start("serve", arguments, launch.environ)
        self.client = client_of("http://model", aiohttp.UnixConnector(str(socket), **POOL))

    def is_alive(self) -> bool:
        """Whether the server's process is running."""
        return self._process.is_alive()

    async def wait_until_ready(self) -> None:
        """Wait until /health succeeds. Raises a ConfigError if the process ends first."""
        while self._process.is_alive():
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(1), self.client.get("/health") as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(_POLL_SECONDS)
        raise ConfigError(_problem(self._problems) or "Its server ended; see the log.")

    async def wait_until_lost(self) -> None:
        """Wait until the process has ended, has stopped answering, or fails /health."""
        unhealthy = asyncio.create_task(wait_until_unhealthy(self.client))
        try:
            with contextlib.suppress(TimeoutError):
                async with while_answering(self.client):
                    while self._process.is_alive() and not unhealthy.done():
                        await asyncio.sleep(_POLL_SECONDS)
        finally:
            unhealthy.cancel()

    async def stop(self) -> None:
        """Ask the server to end, and then kill whatever is left of its process group."""
        try:
            await self.client.close()
            self._process.terminate()
            await asyncio.to_thread(self._process.join, _STOP_SECONDS)
        finally:
            # The engine of a server that was killed is still there, and holds the chips.
            assert self._process.pid is not None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await asyncio.to_thread(self._process.join)
        self._process.close()
        self._problems.close()


def memory_mb() -> float:
    """The memory of this process and its descendants, in MiB. Shared pages count once."""
    total = 0
    own = psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return round(total / 2**20, 1)
