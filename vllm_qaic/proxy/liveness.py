"""Tell a slow server from a frozen one. An answer may rightly take any time, so none is timed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp

PROBE_EVERY_SECONDS = 30.0
PROBE_SECONDS = 60.0


@contextlib.asynccontextmanager
async def while_answering(client: aiohttp.ClientSession) -> AsyncIterator[None]:
    """Probe the server while the block runs, and end it with a TimeoutError if a probe hangs."""
    async with asyncio.timeout(None) as deadline:
        prober = asyncio.create_task(_probe(client, deadline))
        try:
            yield
        finally:
            prober.cancel()


async def _probe(client: aiohttp.ClientSession, deadline: asyncio.Timeout) -> None:
    with contextlib.suppress(TimeoutError):
        while True:
            await asyncio.sleep(PROBE_EVERY_SECONDS)
            # A server that is shutting down refuses connections, and still ends its requests.
            with contextlib.suppress(
                aiohttp.ClientOSError, aiohttp.ServerDisconnectedError, aiohttp.ClientResponseError
            ):
                # /health would wait for the engine, which may be busy loading a program.
                async with asyncio.timeout(PROBE_SECONDS):
                    async with client.get("/version", allow_redirects=False):
                        pass
    deadline.reschedule(0)
