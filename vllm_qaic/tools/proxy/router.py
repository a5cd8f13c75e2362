"""Send each prompt to the producer first, and then to the consumer, whatever came of that.

vLLM's own router fails a request when the producer does, though the consumer could answer it.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from vllm_qaic.frontend.api_keys import needs_key
from vllm_qaic.tools.proxy.auth import credentials, require_key, unauthorized
from vllm_qaic.tools.proxy.errors import refusal, upstream_failure
from vllm_qaic.tools.proxy.forwarding import onward_headers, stop_loops
from vllm_qaic.tools.proxy.liveness import while_answering
from vllm_qaic.tools.proxy.relay import read_body, relay

logger = logging.getLogger(f"vllm.{__name__}")

# Only the prompt matters to the producer.
_OUTPUT_FIELDS = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")
_BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)


class _Produced(msgspec.Struct):
    """The one field that the router reads from the producer's reply."""

    kv_transfer_params: dict[str, Any] | None = None


class Router:
    """One address for replicas, which take turns. They may be KV consumers, with producers."""

    def __init__(
        self,
        prefill: Sequence[aiohttp.ClientSession],
        decode: Sequence[aiohttp.ClientSession],
        timeout: float,
        keys: Sequence[str] = (),
    ) -> None:
        self._prefill = deque(prefill)
        self._decode = deque(decode)
        self._timeout = timeout
        self._keys = keys

    def app(self) -> web.Application:
        """Make the aiohttp application.

        All routes but the two for completions go to a consumer.
        """
        app = web.Application(middlewares=[stop_loops, require_key(self._keys)])
        if self._prefill:
            app.router.add_post("/v1/completions", self._generate)
            app.router.add_post("/v1/chat/completions", self._generate)
        app.router.add_route("*", "/{path:.*}", self._forward)
        return app

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        # The client library resolves dot segments, which can lead out of the guarded prefix.
        consumer_guards = request.path.startswith("/v1/") and ".." not in request.path
        if not self._keys and needs_key(request.method, request.path) and not consumer_guards:
            await self._require_consumers_key(request)
        is_probe = not needs_key(request.method, request.path)
        return await relay(
            request,
            [*self._decode] if is_probe else _in_turn(self._decode),
            await read_body(request),
        )

    async def _require_consumers_key(self, request: web.Request) -> None:
        """Ask the consumer whether it accepts the client's key, as the router was given none."""
        failure: web.HTTPException = refusal(web.HTTPServiceUnavailable, "The server is stopping.")
        for client in [*self._decode]:
            try:
                async with (
                    while_answering(client),
                    client.get(
                        "/v1/models", headers=credentials(request), allow_redirects=False
                    ) as reply,
                ):
                    if reply.status == web.HTTPUnauthorized.status_code:
                        raise unauthorized()
                    if reply.status != web.HTTPServiceUnavailable.status_code:
                        return
            except (aiohttp.ClientError, TimeoutError) as error:
                failure = upstream_failure(error)
        raise failure

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        # The consumer has the right words for a body that is not a JSON object.
        with contextlib.suppress(*_BAD_JSON):
            fields = msgspec.json.decode(body, type=dict[str, Any])
            if transfer := await self._produce(request, fields):
                # Later releases would report the producer's hits as the reply's cached tokens.
                transfer.pop("remote_prefill_cached_tokens", None)
                body = msgspec.json.encode(fields | {"kv_transfer_params": transfer})
        return await relay(request, _in_turn(self._decode), body)

    async def _produce(self, request: web.Request, fields: dict[str, Any]) -> dict[str, Any] | None:
        """Have the producer prefill the prompt. Returns its `kv_transfer_params`, or None."""
        if _consumer_computes(fields):
            return None
        first = {name: value for name, value in fields.items() if name not in _OUTPUT_FIELDS}
        first |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        body = msgspec.json.encode(first)
        *others, last = _in_turn(self._prefill)
        try:
            async with asyncio.timeout(self._timeout):
                for producer in others:
                    with contextlib.suppress(aiohttp.ClientError):
                        return await self._prefill_on(producer, request, body)
                return await self._prefill_on(last, request, body)
        except msgspec.ValidationError as error:
            # No vLLM server replies so, even one that fails: the address is wrong.
            message = f"The reply of the --prefill server is not a completion: {error}."
            raise refusal(web.HTTPBadGateway, message) from None
        except (aiohttp.ClientError, TimeoutError, *_BAD_JSON) as error:
            reason = str(error) or "it took too long"
            logger.warning("The consumer computes a prompt, as the producer did not: %s", reason)
            return None

    async def _prefill_on(
        self, producer: aiohttp.ClientSession, request: web.Request, body: bytes
    ) -> dict[str, Any] | None:
        headers = onward_headers(request, "host", "accept-encoding")
        async with producer.post(
            request.rel_url, data=body, headers=headers, allow_redirects=False
        ) as reply:
            if reply.status == web.HTTPUnauthorized.status_code:
                await self._require_consumers_key(request)
                # Passing over it would switch the producer off for good, and unnoticed.
                message = "The --prefill server refuses this key. Give both servers the same."
                raise refusal(web.HTTPBadGateway, message)
            reply.raise_for_status()
            return msgspec.json.decode(await reply.read(), type=_Produced).kv_transfer_params


def _in_turn(clients: deque[aiohttp.ClientSession]) -> list[aiohttp.ClientSession]:
    """All of them, in an order that starts with another one each time."""
    order = [*clients]
    clients.rotate(-1)
    return order


def _consumer_computes(fields: dict[str, Any]) -> bool:
    """Whether transferred KV would be of no use: for beam search, or for the prompt's logprobs."""
    echoes_scores = fields.get("echo") and fields.get("logprobs") is not None
    scores = echoes_scores or fields.get("prompt_logprobs") is not None
    return bool(scores or fields.get("use_beam_search"))
