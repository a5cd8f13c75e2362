"""Prompt lookup: draft what followed a request's latest tokens when they came before."""

from collections import defaultdict
from collections.abc import Sequence

from vllm_qaic.features.spec_decode.history import History
from vllm_qaic.features.spec_decode.proposer import Parts, Proposer
from vllm_qaic.runtime.batching.request import Request


class NgramProposer(Proposer):
    """Drafts what followed the longest earlier match of a request's last tokens."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._longest = longest
        self._histories: dict[str, History] = defaultdict(lambda: History(shortest))

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Each request's drafts, which are empty if its last tokens are new."""
        return list(map(self._draft, requests, limits))

    def forget(self, request_id: str) -> None:
        """Drop the request's index."""
        self._histories.pop(request_id, None)

    def _draft(self, request: Request, limit: int) -> list[int]:
        history = self._histories[request.id]
        history.extend(request.tokens(len(history.tokens), len(request)))
        # Of the longest matches the earliest, which has the most tokens after it.
        best = max(history.matches(history.tokens[-self._longest :]), key=_length, default=None)
        return history.after(best[1], limit) if best else []


def _length(match: tuple[int, int]) -> int:
    return match[0]


def start(parts: Parts) -> Proposer:
    """Make an engine's proposer."""
    settings = parts.vllm_config.speculative_config
    return NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
