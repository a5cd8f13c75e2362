"""Send each prompt to the producer first, and then to the consumer, whatever came of that.

vLLM's own router fails a request when the producer does, though the consumer could answer it.
"""

import asyncio
import logging
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from vllm_qaic.proxy.relay import onward, relay

logger = logging.getLogger(f"vllm.{__name__}")

MAX_BODY_BYTES = 2**28
# Only the prompt matters to the producer.
_OUTPUT_FIELDS = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


class Router:
    def __init__(
        self, prefill: aiohttp.ClientSession, decode: aiohttp.ClientSession, timeout: float
    ) -> None:
        self._prefill, self._decode, self._timeout = prefill, decode, timeout

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        return app

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        return await relay(request, self._decode)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        try:
            fields = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # The consumer has the right words for what is wrong.
            return await relay(request, self._decode, body)
        if promise := await self._produce(request, fields):
            body = msgspec.json.encode(fields | {"kv_transfer_params": promise})
        return await relay(request, self._decode, body)

    async def _produce(self, request: web.Request, fields: dict[str, Any]) -> object:
        """What tells the consumer that an entry is on its way, or None."""
        if _consumer_computes(fields):
            return None
        first = {name: value for name, value in fields.items() if name not in _OUTPUT_FIELDS}
        first |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        headers = onward(request.headers, "host", "content-length")
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._prefill.post(
                    request.rel_url, data=msgspec.json.encode(first), headers=headers
                ) as reply,
            ):
                reply.raise_for_status()
                return (await reply.json()).get("kv_transfer_params")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            reason = str(error) or "it took too long"
            logger.warning("The consumer computes a prompt, as the producer did not: %s", reason)
            return None


def _consumer_computes(fields: dict[str, Any]) -> bool:
    """A beam search takes no entry, and an entry has no logits to score its prompt with."""
    echoes_scores = fields.get("echo") and fields.get("logprobs") is not None
    scores = echoes_scores or fields.get("prompt_logprobs") is not None
    return bool(scores or fields.get("use_beam_search"))
