"""Check the body of each HTTP request before any of vLLM's routes reads it."""

import json

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError

from vllm_qaic.frontend.json_values import TOO_DEEP, check_value
from vllm_qaic.frontend.prompt_logprobs import one_request


class RequestChecks:
    """An endpoint plugin, as vLLM defines one, that adds `BodyMiddleware` and no route."""

    name = "qaic"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        """Install the middleware on vLLM's app."""
        # Last in the list is innermost, so no body is read before the API key is checked.
        app.user_middleware.append(Middleware(BodyMiddleware))
        # A string may hold JSON of its own, such as a schema or a tool call's arguments.
        app.add_exception_handler(RecursionError, _too_deep)

    async def init_state(self, engine_client: object, state: object, args: object) -> None:
        """Do nothing, as the plugin has no state."""


class BodyMiddleware:
    """Answers a body that vLLM would fail on with a 400, and hands any other on unchanged."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI request, whose prompts share one limit on prompt logprobs."""
        if scope["type"] == "http" and not _is_upload(scope):
            try:
                body = await Request(scope, receive).body()
                _check_body(body)
            except ClientDisconnect:
                return
            except VLLMValidationError as error:
                await _refusal(error)(scope, receive, send)
                return
            receive = _replaying(body, receive)
        with one_request():
            try:
                await self._app(scope, receive, _blaming_the_client(send))
            except RuntimeError as error:
                # Starlette raises this for a refusal that comes after a stream's headers.
                if not isinstance(error.__cause__, VLLMValidationError):
                    raise
                await send({"type": "http.response.body", "body": _error_event(error.__cause__)})


def _is_upload(scope: Scope) -> bool:
    return Headers(scope=scope).get("content-type", "").lower().startswith("multipart/")


def _check_body(body: bytes) -> None:
    try:
        value = json.loads(body)
    except RecursionError:
        raise VLLMValidationError(f"The body {TOO_DEEP}.", parameter="body") from None
    except ValueError:
        return  # The route says what it expected.
    for field, item in value.items() if isinstance(value, dict) else [("body", value)]:
        check_value("body", field)
        check_value(field, item)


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


def _refusal(error: VLLMValidationError) -> JSONResponse:
    return JSONResponse(create_error_response(error).model_dump(), status_code=400)
