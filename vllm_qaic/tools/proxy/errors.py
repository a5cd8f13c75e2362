"""The proxies' own error replies, in the form that OpenAI's clients read."""

import json

from aiohttp import ClientResponseError, web


class HTTPLoopDetected(web.HTTPServerError):
    """Status 508, for which aiohttp has no class."""

    status_code = 508


class HTTPContentTooLarge(web.HTTPClientError):
    """Status 413. aiohttp's own class takes other arguments than `refusal` gives."""

    status_code = 413


class HTTPMethodNotAllowed(web.HTTPClientError):
    """Status 405. aiohttp's own class takes other arguments than `refusal` gives."""

    status_code = 405


def refusal(
    kind: type[web.HTTPException], message: str, headers: dict[str, str] | None = None
) -> web.HTTPException:
    """Make an HTTP error to raise, with the message in a JSON body."""
    text = json.dumps({"error": {"message": message, "code": kind.status_code}})
    return kind(text=text, content_type="application/json", headers=headers)


def upstream_failure(error: BaseException) -> web.HTTPException:
    """The 502, 503 or 504 reply for a failed request to the upstream server."""
    if isinstance(error, TimeoutError):
        return refusal(web.HTTPGatewayTimeout, "The model's server does not answer.")
    if isinstance(error, ClientResponseError):
        return refusal(web.HTTPBadGateway, "The model's server sent a reply that is not HTTP.")
    return refusal(web.HTTPServiceUnavailable, "The model's server has stopped.")
