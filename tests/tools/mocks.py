"""Mock servers behind the real switch and router, and a client that sends bytes as they are."""

import asyncio
import contextlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import aiohttp
from aiohttp import web

from tests.services import free_port
from vllm_qaic.errors import ConfigError
from vllm_qaic.tools.proxy import supervisor, switch
from vllm_qaic.tools.proxy.relay import client_of, listening
from vllm_qaic.tools.proxy.router import Router


class Seen(NamedTuple):
    method: str
    target: str
    headers: object
    body: bytes


class Upstream:
    """Records each request, and answers with `answer`."""

    def __init__(self):
        self.seen, self.port = [], free_port()

    async def answer(self, request):
        return web.json_response({"data": []})

    async def _handle(self, request):
        self.seen.append(Seen(request.method, request.raw_path, request.headers, b""))
        self.seen[-1] = self.seen[-1]._replace(body=await request.read())
        return await self.answer(request)

    def listening(self):
        app = web.Application(client_max_size=2**22)
        app.router.add_route("*", "/{path:.*}", self._handle)
        return listening(app, "127.0.0.1", self.port)

    def client(self):
        return client_of(f"http://127.0.0.1:{self.port}", aiohttp.TCPConnector())


class Front:
    """A switch or a router on `port`. `upstream` is the model's server, or the consumer."""

    def __init__(self):
        self.port, self.upstream, self.producer = free_port(), Upstream(), Upstream()
        self.children, self.can_start = [], True

    @contextlib.asynccontextmanager
    async def connection(self):
        """Yields a function that sends bytes, and gives the reply's status, head and body."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        async def send(data):
            writer.write(data)
            async with asyncio.timeout(20):
                head = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower()
                length = head.partition("content-length:")[2].partition("\r")[0]
                return int(head.split()[1]), head, await reader.readexactly(int(length or 0))

        with contextlib.closing(writer):
            yield send

    async def send(self, *parts, **more):
        async with self.connection() as send:
            return await send(message(*parts, **more))

    async def status(self, *parts, **more):
        return (await self.send(*parts, **more))[0]


def message(line, *headers, body=None):
    length = [] if body is None else [f"Content-Length: {len(body)}"]
    lines = [f"{line} HTTP/1.1", "Host: front", *headers, *length, "", ""]
    return "\r\n".join(lines).encode("latin-1") + (body or b"")


@contextlib.asynccontextmanager
async def front_of(kind, keys=()):
    front = Front()

    class Child:
        def __init__(self, arguments, socket):
            self.client, self.lost = front.upstream.client(), asyncio.Event()
            self.wait_until_lost, self.stop = self.lost.wait, self.client.close
            front.children.append(self)

        def is_alive(self):
            return not self.lost.is_set()

        async def wait_until_ready(self):
            if not front.can_start:
                raise ConfigError("No chip.")

    async with contextlib.AsyncExitStack() as stack:
        for server in (front.upstream, front.producer):
            await stack.enter_async_context(server.listening())
        if kind == "switch":
            stack.enter_context(mock.patch.object(supervisor, "ModelServer", Child))
            owner = switch.ModelSwitch({"a": ["a"], "b": ["b"]}, keys, Path("unused"), "a")
            await owner.start()
            stack.push_async_callback(owner.close)
        else:
            ends = [
                [await stack.enter_async_context(s.client())]
                for s in (front.producer, front.upstream)
            ]
            owner = Router(*ends, 5, keys)
        await stack.enter_async_context(listening(owner.app(), "127.0.0.1", front.port))
        yield front
