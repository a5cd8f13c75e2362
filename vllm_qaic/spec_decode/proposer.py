"""Drafters: each guesses a request's next tokens, which the model then verifies in one run."""

from collections.abc import Sequence
from typing import Protocol


class ProposerRequest(Protocol):
    """What a drafter needs to know of a request."""

    id: str
    prompt: list[int]
    slot: int | None

    def __len__(self) -> int: ...

    def tokens(self, start: int, stop: int) -> list[int]: ...


class Proposer(Protocol):
    def propose(
        self, requests: Sequence[ProposerRequest], limits: Sequence[int]
    ) -> list[list[int]]:
        """For each request, at most its limit of tokens. A guess may be empty."""

    def forget(self, request_id: str) -> None:
        """The request has ended."""
