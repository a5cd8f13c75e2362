"""API keys. vLLM guards a few path prefixes; a proxy guards all but the routes that do no work."""

import os
import secrets
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from vllm_qaic.proxy.errors import refusal

_OPEN_TO_READ = ("/health", "/ping", "/metrics", "/load", "/version", "/docs", "/openapi.json")


def api_keys(given: Sequence[str] | None) -> list[str]:
    """The keys that a client may use: those of --api-key, or else VLLM_API_KEY."""
    return [key for key in given or [os.environ.get("VLLM_API_KEY", "")] if key]


def needs_key(request: web.Request) -> bool:
    """Whether the request's route is guarded. Health checks, metrics and the docs are not."""
    # A browser sends its CORS preflight with no key, and SageMaker may POST to /ping.
    if request.method == "OPTIONS" or request.path == "/ping":
        return False
    return not (request.method in ("GET", "HEAD") and request.path in _OPEN_TO_READ)


def credentials(request: web.Request) -> dict[str, str]:
    """The client's Authorization header, for a request that the proxy makes on its behalf."""
    given = request.headers.get("Authorization")
    return {"Authorization": given} if given else {}


def unauthorized() -> web.HTTPException:
    """The 401 reply for a missing or wrong key."""
    return refusal(web.HTTPUnauthorized, "Unauthorized", {"WWW-Authenticate": "Bearer"})


def require_key(keys: Sequence[str]) -> Middleware:
    """Make a middleware that wants one of `keys` as a bearer token. With no keys, all may pass."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        is_known = any(secrets.compare_digest(_bytes(token), _bytes(k)) for k in keys)
        if keys and needs_key(request) and not (is_known and scheme.lower() == "bearer"):
            raise unauthorized()
        return await handler(request)

    return check


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
