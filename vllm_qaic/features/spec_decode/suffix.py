"""Suffix decoding (Oliaro et al., 2024, arXiv:2411.04975), on an index in place of a tree.

It looks in the request itself and in earlier answers, follows the most frequent continuation, and
drafts further the longer the match is.
"""

from collections import Counter, deque
from collections.abc import Sequence

from vllm_qaic.features.spec_decode.history import History
from vllm_qaic.features.spec_decode.proposer import Parts, Proposer
from vllm_qaic.runtime.batching.request import Request

# Earlier answers are kept in two halves, and the older half is dropped whole.
_TOKENS_IN_A_HALF = 2**18


class SuffixProposer(Proposer):
    """Drafts the commonest continuation of the longest match, in a request or earlier answers."""

    def __init__(self, depth: int, answers: int, factor: float, least_chance: float) -> None:
        self._depth = depth
        self._factor = factor
        self._least_chance = least_chance
        self._answers_in_a_half = -(-answers // 2)
        self._answers = 0
        self._earlier = deque([self._new_history()], maxlen=min(answers, 2) or 1)
        # Each running request's tokens, and how many of them are its prompt.
        self._running: dict[str, tuple[History, int]] = {}

    def propose(self, requests: Sequence[Request], limits: Sequence[int]) -> list[list[int]]:
        """Each request's drafts, which are empty if nothing matches."""
        return list(map(self._draft, requests, limits))

    def forget(self, request_id: str) -> None:
        """Move the request's output to the earlier answers."""
        ended = self._running.pop(request_id, None)
        if ended is None or not self._answers_in_a_half:
            return
        crowded = len(self._earlier[-1].tokens) > _TOKENS_IN_A_HALF
        if crowded or self._answers == self._answers_in_a_half:
            self._earlier.append(self._new_history())
            self._answers = 0
        history, prompt_length = ended
        self._earlier[-1].add_text(history.tokens[prompt_length:])
        self._answers += 1

    def _new_history(self) -> History:
        return History(min(3, self._depth), 1)

    def _draft(self, request: Request, limit: int) -> list[int]:
        if request.id not in self._running:
            self._running[request.id] = self._new_history(), len(request.prompt)
        own, _ = self._running[request.id]
        own.extend(request.tokens(len(own.tokens), len(request)))
        tail = own.tokens[-self._depth :]
        found = [(*match, text) for text in (own, *self._earlier) for match in text.matches(tail)]
        longest = max((length for length, _, _ in found), default=0)
        count = min(limit, int(longest * self._factor))
        return self._vote([text.after(end, count) for n, end, text in found if n == longest])

    def _vote(self, continuations: list[list[int]]) -> list[int]:
        drafts: list[int] = []
        chance = 1.0
        while continuations := [tokens for tokens in continuations if tokens]:
            [(token, votes)] = Counter(tokens[0] for tokens in continuations).most_common(1)
            chance *= votes / len(continuations)
            if chance < self._least_chance:
                break
            drafts.append(token)
            continuations = [tokens[1:] for tokens in continuations if tokens[0] == token]
        return drafts


def start(parts: Parts) -> Proposer:
    """Make an engine's proposer."""
    settings = parts.vllm_config.speculative_config
    return SuffixProposer(
        settings.suffix_decoding_max_tree_depth,
        settings.suffix_decoding_max_cached_requests,
        settings.suffix_decoding_max_spec_factor,
        settings.suffix_decoding_min_token_prob,
    )
