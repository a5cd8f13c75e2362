"""What speculative decoding asks of each method of drafting."""

from collections.abc import Sequence
from typing import Protocol

from vllm_qaic.batching.request import Request


class Proposer(Protocol):
    """Drafts the next tokens of requests, which the model then verifies in one run."""

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Each request's draft tokens: at most its limit of them, and perhaps none."""

    def forget(self, request_id: str) -> None:
        """Take note that a request has ended."""
