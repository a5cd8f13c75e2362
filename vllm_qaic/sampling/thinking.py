"""The rule for `thinking_token_budget`: end a model's reasoning once it has had so many tokens."""

from typing import NamedTuple

from vllm_qaic.sampling.kernel import Floats

# vLLM's logit for a token that must come next.
_FORCED = 1e9


class ThinkingMarkers(NamedTuple):
    """The token ids around a model's reasoning."""

    start: list[int]
    # What is forced. It may have a phrase before the model's own end.
    end: list[int]
    natural_end: list[int]


class ThinkingBudget:
    """Counts the tokens of each stretch of reasoning, also of one that the prompt has begun."""

    def __init__(self, budget: int, markers: ThinkingMarkers, prompt_token_ids: list[int]) -> None:
        self._budget = budget
        self._markers = markers
        # The tokens of the reasoning that is under way. None outside it.
        self._count: int | None = None
        # How many tokens of the end have been forced.
        self._forced = 0
        self._read = 0
        for stop in range(len(prompt_token_ids), 0, -1):
            if self._is_end(prompt_token_ids, stop):
                break
            if _ends_with(prompt_token_ids, stop, markers.start):
                self._count = len(prompt_token_ids) - stop
                break

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Force the next token of the end, if the budget is spent."""
        for stop in range(self._read + 1, len(output_token_ids) + 1):
            self._follow(output_token_ids, stop)
        self._read = len(output_token_ids)
        token = self._markers.end[self._forced]
        if self._count is not None and self._count >= self._budget and token < len(row):
            row[token] = _FORCED

    def _follow(self, output: list[int], stop: int) -> None:
        """Take note of the token before `stop`."""
        end = self._markers.end
        if self._count is None:
            if _ends_with(output, stop, self._markers.start):
                self._count = 0
        elif self._count >= self._budget and output[stop - 1] == end[self._forced]:
            self._forced = (self._forced + 1) % len(end)
            if not self._forced:
                self._count = None
        else:
            self._forced = 0
            self._count = None if self._is_end(output, stop) else self._count + 1

    def _is_end(self, tokens: list[int], stop: int) -> bool:
        markers = self._markers
        return _ends_with(tokens, stop, markers.end) or _ends_with(
            tokens, stop, markers.natural_end
        )


def _ends_with(tokens: list[int], stop: int, marker: list[int]) -> bool:
    return tokens[stop - 1] == marker[-1] and tokens[max(0, stop - len(marker)) : stop] == marker
