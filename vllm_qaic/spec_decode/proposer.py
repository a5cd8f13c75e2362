"""What speculative decoding asks of each method of drafting."""

from collections.abc import Sequence

from vllm_qaic.batching.request import Request
from vllm_qaic.batching.row import RequestRow


class Proposer:
    """Drafts the next tokens of requests, which the model then verifies in one run."""

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Each request's draft tokens: at most its limit of them, and perhaps none."""
        raise NotImplementedError

    def observe(self, rows: Sequence[RequestRow]) -> None:
        """Take note of a step that has been sampled, prefill included."""

    def backlog(self, request: Request) -> int:
        """How many tokens it must prefill before it can draft for a request."""
        return 0

    def forget(self, request_id: str) -> None:
        """Take note that a request has ended."""
