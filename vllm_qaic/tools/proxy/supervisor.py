"""Keep one model's server running, and pass requests on to it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy.auth import credentials
from vllm_qaic.tools.proxy.errors import refusal
from vllm_qaic.tools.proxy.liveness import while_answering
from vllm_qaic.tools.proxy.model_server import Launch, ModelServer, memory_mb
from vllm_qaic.tools.proxy.relay import relay

logger = logging.getLogger(f"vllm.{__name__}")

HEALTH = ("/health", "/ping")
RETRY_SECONDS = 10.0
_NOT_READY = "No model is ready."


class Supervisor:
    """Runs one of `models` at a time. A resident one is started again until it does start."""

    def __init__(self, models: Mapping[str, Launch], socket: Path, is_resident: bool) -> None:
        self._models = models
        self._socket = socket
        self._is_resident = is_resident
        self.alias: str | None = None
        self._server: ModelServer | None = None
        self._switching = asyncio.Lock()
        # Why /health fails. A switch that was asked for is no reason.
        self._problem: str | None = _NOT_READY
        self._running: set[asyncio.Task[Any]] = set()
        self._watcher: asyncio.Task[None] | None = None
        # False until a model has been asked for.
        self.is_used = False

    @property
    def client(self) -> aiohttp.ClientSession | None:
        """That of its server, if that can take a request now."""
        server = None if self._switching.locked() or self._problem else self._server
        return server.client if server and server.is_alive() else None

    async def start(self, alias: str) -> None:
        """Start the first model, unless a switch has started one. Waits until it can serve."""
        async with self._switching:
            try:
                if not self._server:
                    await self._load(alias)
            except ConfigError as error:
                raise ConfigError(f"{alias}: {error}") from None

    async def close(self) -> None:
        """Stop the running model's server."""
        if watcher := self._watcher:
            watcher.cancel()
            await asyncio.wait([watcher])
        await self._unload()

    async def get(self, request: web.Request, path: str) -> bytes | None:
        """The body of a route's reply, asked with a client's key. None unless it succeeds."""
        if client := self.client:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    while_answering(client),
                    client.get(path, headers=credentials(request)) as reply,
                ):
                    return await reply.read() if reply.ok else None
        return None

    async def problem(self, request: web.Request) -> str | None:
        """Why its model is not healthy, if it is not."""
        if self._problem or self._switching.locked():
            return self._problem
        is_well = await self.get(request, "/health") is not None
        return None if is_well else f"The server of {self.alias} is not healthy."

    async def forward(self, request: web.Request, body: bytes) -> web.StreamResponse:
        """Pass a request on. A switch or the loss of the server may cut it off."""
        if self._switching.locked() and not self._problem and request.path in HEALTH:
            return web.Response()
        if not (client := self.client):
            raise self._unavailable()
        task = asyncio.create_task(relay(request, [client], body))
        self._running.add(task)
        task.add_done_callback(self._forget)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise self._unavailable()
        return task.result()

    async def switch(self, alias: str, drain_timeout: float) -> tuple[str | None, dict[str, float]]:
        """Gives the previous alias, and the figures of the switch if one was needed."""
        if self._is_resident:
            # Only `start` and the watcher load it.
            if not self.client:
                raise self._unavailable()
            return alias, {}
        async with self._switching:
            previous = self.alias
            is_needed = alias != previous or not (self._server and self._server.is_alive())
            return previous, await self._exchange(alias, drain_timeout) if is_needed else {}

    async def _exchange(self, alias: str, drain_timeout: float) -> dict[str, float]:
        """Drain and stop the old server, and start the new one. If that fails, restore the old."""
        previous = self.alias
        if not self.is_used:
            self._problem = None
        if self._running:
            _, unfinished = await asyncio.wait(self._running, timeout=drain_timeout)
            for task in unfinished:
                task.cancel()
        started = time.monotonic()
        # That reads every process's pages, and the other models' requests must not wait.
        before = await asyncio.to_thread(memory_mb)
        was_used = self.is_used
        await self._unload()
        after = await asyncio.to_thread(memory_mb)
        try:
            await self._load(alias)
        except (ConfigError, OSError) as error:
            with contextlib.suppress(ConfigError, OSError):
                if previous:
                    await self._load(previous)
            message = f"{alias} did not start: {error} Now serving: {self.alias or 'nothing'}."
            self._problem = None if self.alias else message
            self.is_used = was_used
            raise refusal(web.HTTPInternalServerError, message) from None
        return {
            "reconfigure_ms": ms_since(started),
            "memory_before_mb": before,
            "memory_after_unload_mb": after,
            "freed_memory_mb": round(before - after, 1),
        }

    async def _load(self, alias: str) -> None:
        self.is_used = True
        try:
            self._server = ModelServer(self._models[alias], self._socket)
            await self._server.wait_until_ready()
        except BaseException:
            await self._unload()
            raise
        self.alias = alias
        self._problem = None
        self._watcher = asyncio.create_task(self._watch(self._server, alias))

    async def _unload(self) -> None:
        if self._watcher and self._watcher is not asyncio.current_task():
            self._watcher.cancel()
        server = self._server
        self._server = None
        self.alias = None
        if server:
            await server.stop()

    async def _watch(self, server: ModelServer, alias: str) -> None:
        """Replace the server once it is lost."""
        await server.wait_until_lost()
        self._problem = f"The server of {alias} has stopped, and is being started again."
        logger.error("%s", self._problem)
        # Its engine may live on with the socket open, and then these would wait for ever.
        for task in self._running:
            task.cancel()
        while not await self._restart(alias) and self._is_resident:
            await asyncio.sleep(RETRY_SECONDS)

    async def _restart(self, alias: str) -> bool:
        async with self._switching:
            await self._unload()
            try:
                await self._load(alias)
            except (ConfigError, OSError) as error:
                self._problem = f"The server of {alias} stopped, and did not start again: {error}"
                logger.error("%s", self._problem)
        return not self._problem

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        # If its client has left, nobody else reads its error, and asyncio would log that.
        if not task.cancelled():
            task.exception()

    def _unavailable(self) -> web.HTTPException:
        message = self._problem or _NOT_READY
        return refusal(web.HTTPServiceUnavailable, message, {"Retry-After": "5"})


def ms_since(moment: float) -> float:
    """The milliseconds since a time of `time.monotonic`."""
    return round(1000 * (time.monotonic() - moment), 1)
