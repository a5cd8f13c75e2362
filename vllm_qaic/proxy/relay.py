"""Pass a request on to another server, and its reply back as it comes."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "expect", "upgrade"}
# Uvicorn closes an idle connection after 5 seconds.
POOL: dict[str, Any] = {"limit": 0, "keepalive_timeout": 2}


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[None]:
    """Serve for the length of the block. SIGTERM ends the block quietly."""
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    runner = web.AppRunner(
        app, handler_cancellation=True, auto_decompress=False, shutdown_timeout=1
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    except asyncio.CancelledError:
        task.uncancel()
    finally:
        await runner.cleanup()


def client_of(url: str, connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    """It adds nothing to a request, and changes nothing in a reply."""
    return aiohttp.ClientSession(
        url,
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


async def relay(
    request: web.Request, client: aiohttp.ClientSession, body: bytes | None = None
) -> web.StreamResponse:
    """`body` takes the place of the request's own."""
    response, dropped = web.StreamResponse(), [] if body is None else ["content-length"]
    # A server on the network may be found by its name. One on a socket has none of its own.
    dropped += [] if isinstance(client.connector, aiohttp.UnixConnector) else ["host"]
    own = request.content if request.body_exists else None
    try:
        async with client.request(
            request.method,
            request.rel_url,
            headers=onward(request.headers, *dropped),
            data=own if body is None else body,
            allow_redirects=False,
        ) as reply:
            response = web.StreamResponse(status=reply.status, headers=onward(reply.headers))
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
    except (aiohttp.ClientError, asyncio.CancelledError, ConnectionError):
        if not response.prepared:
            return web.json_response(_body("The model's server has stopped.", 503), status=503)
        # A stream that is cut short must not look whole.
        if request.transport:
            request.transport.abort()
    return response


def onward(headers: Mapping[str, str], *also_dropped: str) -> list[tuple[str, str]]:
    dropped = _HOP_HEADERS.union(also_dropped)
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def refusal(kind: Any, message: str, headers: dict[str, str] | None = None) -> Exception:
    text = msgspec.json.encode(_body(message, kind.status_code)).decode()
    return kind(text=text, content_type="application/json", headers=headers)


def _body(message: str, code: int) -> dict[str, Any]:
    return {"error": {"message": message, "code": code}}
