"""Pass a request on to another server, and its reply back as it comes."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from vllm_qaic.errors import RequestTooLargeError
from vllm_qaic.frontend.body_limits import check_size, check_value_count
from vllm_qaic.tools.proxy.errors import HTTPContentTooLarge, refusal, upstream_failure
from vllm_qaic.tools.proxy.forwarding import end_to_end, onward_headers
from vllm_qaic.tools.proxy.liveness import while_answering

# The longest pause within a request's body.
BODY_SECONDS = 60.0
_CONNECT_SECONDS = 30
# Uvicorn closes an idle connection after 5 seconds.
POOL: dict[str, Any] = {"limit": 0, "keepalive_timeout": 2}


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, drain_seconds: float = 0
) -> AsyncIterator[None]:
    """Serve for the length of the block. SIGTERM ends the block quietly.

    The requests that are under way then get `drain_seconds` to end.
    """
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    # aiohttp waits twice, and takes 0 for no limit.
    each = max(1, drain_seconds / 2)
    runner = web.AppRunner(
        app, handler_cancellation=True, auto_decompress=False, shutdown_timeout=each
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
    """Make a client for an upstream server that adds no headers, cookies or decompression."""
    return aiohttp.ClientSession(
        url,
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


async def read_body(request: web.Request) -> bytes:
    """Read a request's whole body, within the limits on its size and its pauses.

    A client then cannot leave an upstream connection in the middle of a request.
    """
    body = bytearray()
    try:
        check_size(request.content_length or 0)
        while piece := await asyncio.wait_for(request.content.readany(), BODY_SECONDS):
            body += piece
            check_size(len(body))
        if not request.content_type.startswith("multipart/"):
            check_value_count(body)
    except RequestTooLargeError as error:
        raise refusal(HTTPContentTooLarge, str(error)) from None
    except TimeoutError:
        raise refusal(web.HTTPRequestTimeout, "The rest of the body did not come.") from None
    except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
        raise refusal(web.HTTPBadRequest, "The body is malformed or cut short.") from None
    return bytes(body)


async def relay(
    request: web.Request, clients: Sequence[aiohttp.ClientSession], body: bytes
) -> web.StreamResponse:
    """Send the request upstream with this body, and stream the reply back to the client.

    If a server is down or draining, the next gets the request.
    """
    *others, last = clients
    for client in others:
        with contextlib.suppress(web.HTTPServiceUnavailable):
            return await _relay(request, client, body, is_last=False)
    return await _relay(request, last, body, is_last=True)


async def _relay(
    request: web.Request, client: aiohttp.ClientSession, body: bytes, is_last: bool
) -> web.StreamResponse:
    # A server on the network may be found by its name. One on a socket has none of its own.
    dropped = [] if isinstance(client.connector, aiohttp.UnixConnector) else ["host"]
    response = web.StreamResponse()
    try:
        async with (
            while_answering(client),
            client.request(
                request.method,
                request.rel_url,
                headers=onward_headers(request, *dropped),
                data=body or None,
                allow_redirects=False,
            ) as reply,
        ):
            if reply.status == web.HTTPServiceUnavailable.status_code and not is_last:
                raise web.HTTPServiceUnavailable
            response = web.StreamResponse(status=reply.status, headers=end_to_end(reply.headers))
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
    except (aiohttp.ClientError, asyncio.CancelledError, OSError) as error:
        if not response.prepared:
            if isinstance(error, asyncio.CancelledError) and not is_last:
                raise
            if isinstance(error, aiohttp.ConnectionTimeoutError) and not is_last:
                raise web.HTTPServiceUnavailable from None
            raise upstream_failure(error) from None
        # A stream that is cut short must not look whole.
        if request.transport:
            request.transport.abort()
    return response
