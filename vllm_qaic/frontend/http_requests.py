"""Check each HTTP request before any of vLLM's routes reads it."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError

from vllm_qaic.errors import RequestTooLargeError
from vllm_qaic.frontend import body_limits
from vllm_qaic.frontend.api_keys import api_keys
from vllm_qaic.frontend.draining import Drain, DrainMiddleware
from vllm_qaic.frontend.http_secrets import KeyMiddleware, ServerInfoMiddleware
from vllm_qaic.frontend.json_values import TOO_DEEP, check_value
from vllm_qaic.frontend.prompt_logprobs import LogprobBudget

# Makes the prompts that are checked within a block share a budget.
Sharing = Callable[[LogprobBudget], AbstractContextManager[None]]


class RequestChecks:
    """An endpoint plugin, as vLLM defines one, that adds middlewares and no route."""

    name = "qaic"
    required_tasks = None

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._drain = Drain()

    def attach_router(self, app: FastAPI) -> None:
        """Install the middlewares on vLLM's app."""
        app.user_middleware.append(Middleware(DrainMiddleware, self._drain))
        # Last in the list is innermost, so no body is read before the API key is checked.
        if keys := api_keys(app.state.args.api_key):
            app.user_middleware.append(Middleware(KeyMiddleware, keys))
        app.user_middleware.append(Middleware(ServerInfoMiddleware))
        app.user_middleware.append(Middleware(BodyMiddleware, self._sharing))
        # A string may hold JSON of its own, such as a schema or a tool call's arguments.
        app.add_exception_handler(RecursionError, _too_deep)

    async def init_state(self, engine_client: Any, state: object, args: object) -> None:  # noqa: ANN401
        """Give the engine's client the requests to wait for when it stops."""
        if engine_client is not None:
            engine_client.qaic_drain = self._drain


class BodyMiddleware:
    """Answers a body that is too large with a 413, and one that vLLM would fail on with a 400."""

    def __init__(self, app: ASGIApp, sharing: Sharing) -> None:
        self._app = app
        self._sharing = sharing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI request, whose prompts share one limit on prompt logprobs."""
        if scope["type"] == "http":
            try:
                body = await _read_body(Request(scope, receive))
                if not _is_upload(scope):
                    body = _checked(body, scope["path"])
            except ClientDisconnect:
                return
            except (RequestTooLargeError, VLLMValidationError) as error:
                await _refusal(error)(scope, receive, send)
                return
            receive = _replaying(body, receive)
        with self._sharing(LogprobBudget()):
            try:
                await self._app(scope, receive, _blaming_the_client(send))
            except RuntimeError as error:
                # Starlette raises this for a refusal that comes after a stream's headers.
                if not isinstance(error.__cause__, VLLMValidationError):
                    raise
                await send({"type": "http.response.body", "body": _error_event(error.__cause__)})


def _is_upload(scope: Scope) -> bool:
    return Headers(scope=scope).get("content-type", "").lower().startswith("multipart/")


async def _read_body(request: Request) -> bytes:
    body_limits.check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        body_limits.check_size(len(body))
    return bytes(body)


def _checked(body: bytes, path: str) -> bytes:
    """Check a body that should be JSON, and give the one that the route is to read."""
    body_limits.check_value_count(body)
    try:
        value = json.loads(body)
    except RecursionError:
        raise VLLMValidationError(f"The body {TOO_DEEP}.", parameter="body") from None
    except ValueError:
        value = body  # The route says what it expected.
    if len(body) > body_limits.MAX_TEXT_BYTES:
        body_limits.check_text_size(value)
    for field, item in value.items() if isinstance(value, dict) else [("body", value)]:
        check_value("body", field)
        check_value(field, item)
    if path.endswith("/rerank") and isinstance(value, dict) and None in value.values():
        # Cohere's client sends null for an option that is unset, and vLLM wants a number.
        return json.dumps({key: item for key, item in value.items() if item is not None}).encode()
    return body


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Gives the body once more. What comes after it, such as a disconnect, is the client's."""
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _blaming_the_client(send: Send) -> Send:
    """vLLM answers a request for what it lacks with a 501, on which clients would retry."""
    is_unsupported = False

    async def relabel(message: Message) -> None:
        nonlocal is_unsupported
        if message.get("status") == 501:
            is_unsupported = True
            message["status"] = 400
        elif is_unsupported and "body" in message:
            message["body"] = message["body"].replace(b'"code":501', b'"code":400')
        await send(message)

    return relabel


async def _too_deep(request: Request, error: Exception) -> JSONResponse:
    return _refusal(VLLMValidationError(f"A value in the body {TOO_DEEP}.", parameter="body"))


def _error_event(error: VLLMValidationError) -> bytes:
    """The last event of a stream whose route does not report its own errors, as /v1/responses."""
    refusal = create_error_response(error).model_dump()
    event = {**refusal["error"], "type": "error", **refusal}
    return f"event: error\ndata: {json.dumps(event)}\n\n".encode()


def _refusal(error: RequestTooLargeError | VLLMValidationError) -> JSONResponse:
    if isinstance(error, RequestTooLargeError):
        reply = create_error_response(str(error), status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    else:
        reply = create_error_response(error)
    return JSONResponse(reply.model_dump(), status_code=reply.error.code)
