"""Let a server's requests end before its engine stops, and send new ones elsewhere."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

# Kubernetes kills a pod after 30 s, unless it is told otherwise.
DRAIN_SECONDS = 25


class Drain:
    """Counts a server's requests. Another thread than the server's waits for them."""

    def __init__(self) -> None:
        self.has_begun = False
        self._requests = 0
        self._changed = threading.Condition()

    def count(self, change: int) -> None:
        """Note that a request has begun or ended."""
        with self._changed:
            self._requests += change
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Take no more requests. Returns whether those under way have ended in time."""
        self.has_begun = True
        with self._changed:
            return self._changed.wait_for(lambda: not self._requests, seconds)


class DrainMiddleware:
    """Answers with a 503 once the drain has begun, on /health too. /metrics stays open."""

    def __init__(self, app: "ASGIApp", drain: Drain) -> None:
        self._app = app
        self._drain = drain

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        """Handle one ASGI request."""
        if scope["type"] != "http" or scope["path"].endswith("/metrics"):
            await self._app(scope, receive, send)
            return
        self._drain.count(1)
        try:
            await (_refusal() if self._drain.has_begun else self._app)(scope, receive, send)
        finally:
            self._drain.count(-1)


def _refusal() -> "ASGIApp":
    from starlette.responses import JSONResponse

    error = {"message": "The server is stopping.", "type": "ServiceUnavailableError", "code": 503}
    return JSONResponse({"error": error}, 503, {"Retry-After": "1", "Connection": "close"})
