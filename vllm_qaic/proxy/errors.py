"""The fronts' own error replies, in the form that OpenAI's clients read."""

import json

from aiohttp import ClientResponseError, web


class HTTPLoopDetected(web.HTTPServerError):
    """aiohttp has no class for this status."""

    status_code = 508


class HTTPContentTooLarge(web.HTTPClientError):
    """aiohttp's class for this status takes other arguments than the rest."""

    status_code = 413


class HTTPMethodNotAllowed(web.HTTPClientError):
    """aiohttp's class for this status takes other arguments than the rest."""

    status_code = 405


def refusal(
    kind: type[web.HTTPException], message: str, headers: dict[str, str] | None = None
) -> web.HTTPException:
    text = json.dumps({"error": {"message": message, "code": kind.status_code}})
    return kind(text=text, content_type="application/json", headers=headers)


def upstream_failure(error: BaseException) -> web.HTTPException:
    """The reply for an error in asking the server behind the front."""
    if isinstance(error, TimeoutError):
        return refusal(web.HTTPGatewayTimeout, "The model's server does not answer.")
    if isinstance(error, ClientResponseError):
        return refusal(web.HTTPBadGateway, "The model's server sent a reply that is not HTTP.")
    return refusal(web.HTTPServiceUnavailable, "The model's server has stopped.")
