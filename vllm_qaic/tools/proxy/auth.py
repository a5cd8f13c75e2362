"""Require an API key at a proxy, on the routes on which the server does."""

from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from vllm_qaic.frontend.api_keys import has_key, needs_key
from vllm_qaic.tools.proxy.errors import refusal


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
        is_guarded = keys and needs_key(request.method, request.path)
        if is_guarded and not has_key(request.headers.get("Authorization", ""), keys):
            raise unauthorized()
        return await handler(request)

    return check
