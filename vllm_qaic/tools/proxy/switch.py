"""One address for several models. Some may be resident, and the others take turns."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web

from vllm_qaic.tools.proxy.auth import require_key
from vllm_qaic.tools.proxy.errors import refusal
from vllm_qaic.tools.proxy.forwarding import stop_loops
from vllm_qaic.tools.proxy.metrics import joined_metrics
from vllm_qaic.tools.proxy.model_field import model_named_in
from vllm_qaic.tools.proxy.model_server import Launch
from vllm_qaic.tools.proxy.relay import read_body
from vllm_qaic.tools.proxy.supervisor import HEALTH, Supervisor, ms_since

_FIGURES = (
    "reconfigure_ms",
    "memory_before_mb",
    "memory_after_unload_mb",
    "freed_memory_mb",
    "stash_memory_after_mb",
)
# One frozen server must not hold up the others' entries or metrics.
_GATHER_SECONDS = 5


class _Switch(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a request to switch."""

    model: str
    drain_timeout: Annotated[int, msgspec.Meta(ge=0, le=86_400)] = 60


class _Models(msgspec.Struct):
    """A server's reply to GET /v1/models."""

    data: list[dict[str, Any]]


class ModelSwitch:
    """Sends each request to its model's server. The servers' sockets are in `folder`."""

    def __init__(
        self,
        models: Mapping[str, Launch],
        keys: Sequence[str],
        folder: Path,
        default: str,
        resident: Sequence[str] = (),
    ) -> None:
        self._aliases = [*models]
        self._keys = keys
        self._default = default
        self._resident = {
            alias: Supervisor(models, folder / str(number), is_resident=True)
            for number, alias in enumerate(resident)
        }
        self._switched = Supervisor(models, folder / "model", is_resident=False)

    def app(self) -> web.Application:
        """Make the aiohttp application."""
        app = web.Application(middlewares=[stop_loops, require_key(self._keys)])
        app.router.add_post("/v1/models/switch", self._switch)
        app.router.add_get("/v1/models", self._list)
        app.router.add_route("*", "/{path:.*}", self._forward)
        return app

    async def start(self) -> list[str]:
        """Start the resident models and the default one, and give their aliases."""
        aliases = [*dict.fromkeys([*self._resident, self._default])]
        # In turn, since each compile may take most of the host's memory.
        for alias in aliases:
            await self._supervisor(alias).start(alias)
        return aliases

    async def close(self) -> None:
        """Stop every server."""
        await asyncio.gather(*(own.close() for own in self._supervisors))

    @property
    def _supervisors(self) -> list[Supervisor]:
        is_used = self._switched.is_used or self._default not in self._resident
        return [*self._resident.values(), *[self._switched] * is_used]

    def _supervisor(self, alias: str) -> Supervisor:
        return self._resident.get(alias, self._switched)

    async def _gather(self, request: web.Request, path: str) -> dict[Supervisor, bytes]:
        """The replies of the servers that answer."""
        replies = {}

        async def ask(supervisor: Supervisor) -> None:
            with contextlib.suppress(TimeoutError):
                if reply := await asyncio.wait_for(supervisor.get(request, path), _GATHER_SECONDS):
                    replies[supervisor] = reply

        await asyncio.gather(*map(ask, self._supervisors))
        return {own: replies[own] for own in self._supervisors if own in replies}

    async def _entries(self, request: web.Request) -> list[tuple[Supervisor, dict[str, Any]]]:
        """What each running server lists: its model, and any adapters."""
        entries: list[tuple[Supervisor, dict[str, Any]]] = []
        for supervisor, reply in (await self._gather(request, "/v1/models")).items():
            with contextlib.suppress(msgspec.DecodeError):
                listed = msgspec.json.decode(reply, type=_Models).data
                entries += ((supervisor, entry) for entry in listed)
        return entries

    async def _list(self, request: web.Request) -> web.Response:
        entries = {
            alias: {"id": alias, "object": "model", "created": 0, "owned_by": "vllm"}
            for alias in self._aliases
        }
        entries |= {entry["id"]: entry for _, entry in await self._entries(request)}
        return web.json_response({"object": "list", "data": list(entries.values())})

    async def _switch(self, request: web.Request) -> web.Response:
        started = time.monotonic()
        try:
            asked = msgspec.json.decode(await read_body(request), type=_Switch)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise refusal(web.HTTPBadRequest, str(error)) from None
        if asked.model not in self._aliases:
            raise refusal(web.HTTPNotFound, f"The models are {', '.join(self._aliases)}.")
        switch = self._supervisor(asked.model).switch(asked.model, asked.drain_timeout)
        # A client that leaves must not stop a switch half-way.
        previous, figures = await asyncio.shield(switch)
        reply = dict(previous_model=previous, current_model=asked.model, switched=bool(figures))
        times = {"duration_ms": ms_since(started)} | dict.fromkeys(_FIGURES) | figures
        return web.json_response(reply | times)

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        if not self._resident:
            return await self._switched.forward(request, body)
        name = await model_named_in(request, body)
        if not name and request.path in HEALTH:
            return await self._health(request)
        if not name and request.path == "/metrics":
            return await self._metrics(request)
        owner = await self._owner(request, name)
        return await owner.forward(request, body)

    async def _owner(self, request: web.Request, given: str | None) -> Supervisor:
        """Who serves a model or an adapter, or else the default. Raises a 404 if nobody does."""
        name = given or self._default
        if name in self._resident:
            return self._resident[name]
        if name in self._aliases:
            # With no alias it is switching or has failed, and says so itself.
            is_other = self._switched.alias not in (name, None)
            if self._switched in self._supervisors and not (is_other and given):
                return self._switched
            message = f"{name} is not loaded. Ask for it at POST /v1/models/switch."
            raise refusal(web.HTTPNotFound, message)
        owners = [own for own, entry in await self._entries(request) if entry["id"] == name]
        if len(owners) > 1:
            message = f"Several models have an adapter {name}. Add ?model=ALIAS to the URL."
            raise refusal(web.HTTPBadRequest, message)
        if not owners:
            raise refusal(web.HTTPNotFound, f"The models are {', '.join(self._aliases)}.")
        return owners[0]

    async def _health(self, request: web.Request) -> web.Response:
        problems = await asyncio.gather(*(own.problem(request) for own in self._supervisors))
        if message := " ".join(dict.fromkeys(filter(None, problems))):
            raise refusal(web.HTTPServiceUnavailable, message, {"Retry-After": "5"})
        return web.Response()

    async def _metrics(self, request: web.Request) -> web.Response:
        replies = await self._gather(request, "/metrics")
        pages: dict[str, bytes | None] = dict.fromkeys(self._resident)
        pages |= {own.alias: page for own, page in replies.items() if own.alias}
        text = await asyncio.to_thread(joined_metrics, pages)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})
