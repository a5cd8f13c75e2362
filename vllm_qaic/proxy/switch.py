"""The server that stays up. It has the two routes about models, and passes on all others."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web

from vllm_qaic.errors import ConfigError
from vllm_qaic.proxy.model_server import ModelServer, memory_mb
from vllm_qaic.proxy.relay import onward, refusal, relay

_HEALTH = ("/health", "/ping")


class _Switch(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    drain_timeout: Annotated[int, msgspec.Meta(ge=0, le=86_400)] = 60


class Switchboard:
    def __init__(
        self, models: Mapping[str, Sequence[str]], keys: Sequence[str], socket: Path
    ) -> None:
        self._models, self._keys, self._socket = models, keys, socket
        self._alias: str | None = None
        self._server: ModelServer | None = None
        self._switching = asyncio.Lock()
        self._started = False
        self._running: set[asyncio.Task[Any]] = set()

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_post("/v1/models/switch", self._switch)
        app.router.add_get("/v1/models", self._list)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        return app

    async def start(self, alias: str) -> None:
        async with self._switching:
            await self._load(alias)
        self._started = True

    async def _load(self, alias: str) -> None:
        self._server = ModelServer(self._models[alias], self._socket)
        try:
            await self._server.wait_until_ready()
        except BaseException:
            await self.unload()
            raise
        self._alias = alias

    async def unload(self) -> None:
        server, self._server, self._alias = self._server, None, None
        if server:
            await server.stop()

    async def _list(self, request: web.Request) -> web.Response:
        self._authorise(request)
        entries = {
            alias: {"id": alias, "object": "model", "created": 0, "owned_by": "vllm"}
            for alias in self._models
        }
        if self._server and not self._switching.locked():
            # The active model has more to say, and may have adapters.
            with contextlib.suppress(aiohttp.ClientError):
                async with self._server.client.get(
                    "/v1/models", headers=onward(request.headers), raise_for_status=True
                ) as reply:
                    entries |= {entry["id"]: entry for entry in (await reply.json())["data"]}
        return web.json_response({"object": "list", "data": list(entries.values())})

    async def _switch(self, request: web.Request) -> web.Response:
        self._authorise(request)
        try:
            asked = msgspec.json.decode(await request.read(), type=_Switch)
        except (msgspec.DecodeError, UnicodeError) as error:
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
        if self._running:
            for late in (await asyncio.wait(self._running, timeout=asked.drain_timeout))[1]:
                late.cancel()
        started, before = time.monotonic(), memory_mb()
        await self.unload()
        after = memory_mb()
        try:
            await self._load(asked.model)
        except ConfigError as error:
            with contextlib.suppress(ConfigError):
                if previous:
                    await self._load(previous)
            message = (
                f"{asked.model} did not start: {error} Now serving: {self._alias or 'nothing'}."
            )
            raise refusal(web.HTTPInternalServerError, message) from None
        return {
            "reconfigure_ms": _ms_since(started),
            "memory_before_mb": before,
            "memory_after_unload_mb": after,
            "freed_memory_mb": round(before - after, 1),
        }

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        if self._started and self._switching.locked() and request.path in _HEALTH:
            return web.Response()
        if self._switching.locked() or self._server is None:
            raise refusal(web.HTTPServiceUnavailable, "No model is ready.", {"Retry-After": "5"})
        task = asyncio.create_task(relay(request, self._server.client))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return task.result()

    def _authorise(self, request: web.Request) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        token = given.encode(errors="replace")
        known = any(secrets.compare_digest(token, key.encode()) for key in self._keys)
        if self._keys and not (known and scheme.lower() == "bearer"):
            raise refusal(web.HTTPUnauthorized, "Unauthorized")


def _ms_since(moment: float) -> float:
    return round(1000 * (time.monotonic() - moment), 1)
