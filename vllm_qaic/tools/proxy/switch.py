"""The model switch: a proxy that lists and switches models, and forwards every other route."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web

from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy.auth import credentials, require_key
from vllm_qaic.tools.proxy.errors import refusal
from vllm_qaic.tools.proxy.forwarding import stop_loops
from vllm_qaic.tools.proxy.liveness import while_answering
from vllm_qaic.tools.proxy.model_server import ModelServer, memory_mb
from vllm_qaic.tools.proxy.relay import read_body, relay

logger = logging.getLogger(f"vllm.{__name__}")

_HEALTH = ("/health", "/ping")
_NOT_READY = "No model is ready."


class _Switch(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a request to switch."""

    model: str
    drain_timeout: Annotated[int, msgspec.Meta(ge=0, le=86_400)] = 60


class _Models(msgspec.Struct):
    """A server's reply to GET /v1/models."""

    data: list[dict[str, Any]]


class ModelSwitch:
    """Keeps one model's server running behind one address, and replaces it on request.

    `models` gives the arguments of `vllm serve` for each alias.
    """

    def __init__(
        self, models: Mapping[str, Sequence[str]], keys: Sequence[str], socket: Path
    ) -> None:
        self._models = models
        self._keys = keys
        self._socket = socket
        self._alias: str | None = None
        self._server: ModelServer | None = None
        self._switching = asyncio.Lock()
        # Why /health fails. A switch that was asked for is no reason.
        self._problem: str | None = _NOT_READY
        self._running: set[asyncio.Task[Any]] = set()
        self._watcher: asyncio.Task[None] | None = None

    def app(self) -> web.Application:
        """Make the aiohttp application."""
        app = web.Application(middlewares=[stop_loops, require_key(self._keys)])
        app.router.add_post("/v1/models/switch", self._switch)
        app.router.add_get("/v1/models", self._list)
        app.router.add_route("*", "/{path:.*}", self._forward)
        return app

    async def start(self, alias: str) -> None:
        """Start the first model, and wait until it can serve."""
        async with self._switching:
            await self._load(alias)

    async def close(self) -> None:
        """Stop the running model's server."""
        if watcher := self._watcher:
            watcher.cancel()
            await asyncio.wait([watcher])
        await self._unload()

    async def _load(self, alias: str) -> None:
        try:
            self._server = ModelServer(self._models[alias], self._socket)
            await self._server.wait_until_ready()
        except BaseException:
            await self._unload()
            raise
        self._alias = alias
        self._problem = None
        self._watcher = asyncio.create_task(self._watch(self._server, alias))

    async def _unload(self) -> None:
        if self._watcher and self._watcher is not asyncio.current_task():
            self._watcher.cancel()
        server = self._server
        self._server = None
        self._alias = None
        if server:
            await server.stop()

    async def _watch(self, server: ModelServer, alias: str) -> None:
        """Replace the server once it is lost. If the new one does not start, say so and stop."""
        await server.wait_until_lost()
        self._problem = f"The server of {alias} has stopped, and is being started again."
        logger.error("%s", self._problem)
        # Its engine may live on with the socket open, and then these would wait for ever.
        for task in self._running:
            task.cancel()
        async with self._switching:
            await self._unload()
            try:
                await self._load(alias)
            except (ConfigError, OSError) as error:
                self._problem = f"The server of {alias} stopped, and did not start again: {error}"
                logger.error("%s", self._problem)

    async def _list(self, request: web.Request) -> web.Response:
        entries = {
            alias: {"id": alias, "object": "model", "created": 0, "owned_by": "vllm"}
            for alias in self._models
        }
        if self._server and self._server.is_alive() and not self._switching.locked():
            # The active model has more to say, and may have adapters.
            client = self._server.client
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
                async with (
                    while_answering(client),
                    client.get("/v1/models", headers=credentials(request)) as reply,
                ):
                    active = msgspec.json.decode(await reply.read(), type=_Models)
                entries |= {entry["id"]: entry for entry in active.data}
        return web.json_response({"object": "list", "data": list(entries.values())})

    async def _switch(self, request: web.Request) -> web.Response:
        try:
            asked = msgspec.json.decode(await read_body(request), type=_Switch)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise refusal(web.HTTPBadRequest, str(error)) from None
        if asked.model not in self._models:
            raise refusal(web.HTTPNotFound, f"The models are {', '.join(self._models)}.")
        # A client that leaves must not stop a switch half-way.
        return web.json_response(await asyncio.shield(self._replace(asked)))

    async def _replace(self, asked: _Switch) -> dict[str, Any]:
        started = time.monotonic()
        async with self._switching:
            previous = self._alias
            switched = asked.model != previous or not (self._server and self._server.is_alive())
            figures = await self._exchange(asked, previous) if switched else {}
        optional = (
            "reconfigure_ms",
            "memory_before_mb",
            "memory_after_unload_mb",
            "freed_memory_mb",
            "stash_memory_after_mb",
        )
        reply = dict(previous_model=previous, current_model=asked.model, switched=switched)
        return reply | {"duration_ms": _ms_since(started)} | dict.fromkeys(optional) | figures

    async def _exchange(self, asked: _Switch, previous: str | None) -> dict[str, float]:
        """Drain and stop the old server, and start the new one. If that fails, restore the old."""
        if self._running:
            _, unfinished = await asyncio.wait(self._running, timeout=asked.drain_timeout)
            for task in unfinished:
                task.cancel()
        started = time.monotonic()
        before = memory_mb()
        await self._unload()
        after = memory_mb()
        try:
            await self._load(asked.model)
        except (ConfigError, OSError) as error:
            with contextlib.suppress(ConfigError, OSError):
                if previous:
                    await self._load(previous)
            message = (
                f"{asked.model} did not start: {error} Now serving: {self._alias or 'nothing'}."
            )
            self._problem = None if self._alias else message
            raise refusal(web.HTTPInternalServerError, message) from None
        return {
            "reconfigure_ms": _ms_since(started),
            "memory_before_mb": before,
            "memory_after_unload_mb": after,
            "freed_memory_mb": round(before - after, 1),
        }

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        is_switching = self._switching.locked()
        if is_switching and not self._problem and request.path in _HEALTH:
            return web.Response()
        if is_switching or self._problem or not (self._server and self._server.is_alive()):
            raise self._unavailable()
        task = asyncio.create_task(relay(request, self._server.client, body))
        self._running.add(task)
        task.add_done_callback(self._forget)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise self._unavailable()
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        # If its client has left, nobody else reads its error, and asyncio would log that.
        if not task.cancelled():
            task.exception()

    def _unavailable(self) -> web.HTTPException:
        message = self._problem or _NOT_READY
        return refusal(web.HTTPServiceUnavailable, message, {"Retry-After": "5"})


def _ms_since(moment: float) -> float:
    return round(1000 * (time.monotonic() - moment), 1)
