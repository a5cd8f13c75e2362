"""Prompt lookup: guess that a request's latest tokens go on as they did before."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_qaic.spec_decode.history import History
from vllm_qaic.spec_decode.proposer import ProposerRequest


class NgramProposer:
    def __init__(self, shortest: int, longest: int) -> None:
        self._longest = longest
        self._histories: dict[str, History] = defaultdict(lambda: History(shortest))

    def propose(
        self, requests: Sequence[ProposerRequest], limits: Sequence[int]
    ) -> list[list[int]]:
        return list(map(self._guess, requests, limits))

    def forget(self, request_id: str) -> None:
        self._histories.pop(request_id, None)

    def _guess(self, request: ProposerRequest, limit: int) -> list[int]:
        history = self._histories[request.id]
        history.extend(request.tokens(len(history.tokens), len(request)))
        # Of the longest matches the earliest, which has the most tokens after it.
        best = max(history.matches(history.tokens[-self._longest :]), key=_length, default=None)
        return history.after(best[1], limit) if best else []


def _length(match: tuple[int, int]) -> int:
    return match[0]
