"""What RFC 9110 (7.6) asks of a proxy: which headers go on, and which requests stop here."""

import re
import secrets
from collections.abc import Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from vllm_qaic.tools.proxy.errors import HTTPLoopDetected, HTTPMethodNotAllowed, refusal

_HOP_BY_HOP = {
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
# Proxies may be chained, so each has its own name in Via.
_NAME = f"vllm-qaic-{secrets.token_hex(4)}"


def end_to_end(headers: Mapping[str, str], *also_dropped: str) -> list[tuple[str, str]]:
    """The headers that a proxy passes on: all but the hop-by-hop ones and `also_dropped`."""
    dropped = _HOP_BY_HOP.union(also_dropped)
    for name, value in headers.items():
        if name.lower() == "connection":
            dropped.update(option.strip().lower() for option in value.split(","))
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def onward_headers(request: web.Request, *also_dropped: str) -> list[tuple[str, str]]:
    """The headers for the upstream request, with this hop in Via and Max-Forwards.

    The proxy has read the whole body, so the client library sets Content-Length anew.
    """
    own = [("Via", f"{request.version.major}.{request.version.minor} {_NAME}")]
    if (forwards := _forwards_left(request)) is not None:
        own.append(("Max-Forwards", str(forwards - 1)))
        also_dropped += ("max-forwards",)
    return end_to_end(request.headers, "content-length", "expect", *also_dropped) + own


@web.middleware
async def stop_loops(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer a request that has been here before, or that may go no further."""
    if any(_NAME in via for via in request.headers.getall("Via", ())):
        raise refusal(HTTPLoopDetected, "This proxy's upstream address leads back to itself.")
    if _forwards_left(request) != 0:
        return await handler(request)
    allowed = {"Allow": "GET, HEAD, POST, DELETE, OPTIONS"}
    if request.method == "TRACE":
        raise refusal(HTTPMethodNotAllowed, "TRACE is not supported.", allowed)
    return web.Response(status=204, headers=allowed)


def _forwards_left(request: web.Request) -> int | None:
    given = request.headers.get("Max-Forwards", "")
    counts = request.method in ("OPTIONS", "TRACE") and re.fullmatch("[0-9]{1,18}", given)
    return int(given) if counts else None
