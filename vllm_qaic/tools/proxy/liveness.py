"""Tell a slow server from a frozen one. An answer may rightly take any time, so none is timed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp

PROBE_EVERY_SECONDS = 30.0
PROBE_SECONDS = 60.0
_RETRY_SECONDS = 1


@contextlib.asynccontextmanager
async def while_answering(client: aiohttp.ClientSession) -> AsyncIterator[None]:
    """Probe the server while the block runs, and end it with a TimeoutError if it is silent."""
    async with asyncio.timeout(None) as deadline:
        prober = asyncio.create_task(_probe(client, deadline))
        try:
            yield
        finally:
            prober.cancel()


async def wait_until_unhealthy(client: aiohttp.ClientSession) -> None:
    """Wait until /health fails. It has no time limit here: the server times its own engine."""
    while True:
        await asyncio.sleep(PROBE_EVERY_SECONDS)
        with contextlib.suppress(aiohttp.ClientError):
            async with client.get("/health", allow_redirects=False) as reply:
                if not reply.ok:
                    return


async def _probe(client: aiohttp.ClientSession, deadline: asyncio.Timeout) -> None:
    with contextlib.suppress(TimeoutError):
        while True:
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            # A server that is shutting down refuses connections. It gets as long to end its
            # requests as a silent one gets to answer.
            async with asyncio.timeout(PROBE_SECONDS):
                while not await _answers(client):
                    await asyncio.sleep(_RETRY_SECONDS)
    deadline.reschedule(0)


async def _answers(client: aiohttp.ClientSession) -> bool:
    try:
        # /health would wait for the engine, which may be in a long step.
        async with client.get("/version", allow_redirects=False):
            return True
    except aiohttp.ClientError:
        return False
