"""The rule for `thinking_token_budget`: end a model's reasoning once it has had so many tokens."""

from vllm_qaic.runtime.sampling.kernel import Floats
from vllm_qaic.runtime.sampling.reasoning_ends import ReasoningEnds

# vLLM's logit for a token that must come next.
_FORCED = 1e9


class ThinkingBudget:
    """Counts the tokens of each stretch of reasoning, also of one that the prompt has begun."""

    def __init__(self, budget: int, ends: ReasoningEnds, prompt_token_ids: list[int]) -> None:
        self._budget = budget
        self._ends = ends
        # The tokens of the reasoning that is under way. None outside it.
        self._count: int | None = None
        # The latest tokens since reasoning last started or ended.
        self._latest: list[int] = []
        self._has_called = False
        self._read = 0
        for token in prompt_token_ids[_last_start(prompt_token_ids, ends.start) :]:
            was_reasoning = self._count is not None
            self._follow(token)
            if was_reasoning and self._count is None:
                break
        # A call in the prompt belongs to an earlier turn.
        self._has_called = False

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Force the next token of the end, if the budget is spent."""
        for token in output_token_ids[self._read :]:
            self._follow(token)
        self._read = len(output_token_ids)
        if self._count is None or self._count < self._budget:
            return
        forced = self._ends.forced
        done = self._forced_so_far()
        late = self._count - self._budget
        # The model may finish an end that it began within its budget, such as a call's marker.
        if any(end != forced or not done for end in self._ends.begun(self._latest, late)):
            return
        if forced[done] < len(row):
            row[forced[done]] = _FORCED

    def _follow(self, token: int) -> None:
        # A start marker in a tool call's arguments starts no reasoning.
        if self._has_called:
            return
        ends = self._ends
        latest = self._latest = [*self._latest, token][-ends.window :]
        self._has_called = ends.opens_call(latest)
        if self._count is None:
            if latest[-len(ends.start) :] == ends.start:
                self._count = 0
                self._latest = []
        elif (self._count >= self._budget and self._forced_so_far()) or not ends.has_ended(latest):
            self._count += 1
        else:
            self._count = None
            self._latest = []

    def _forced_so_far(self) -> int:
        """How many tokens of the forced end are written. 0 once it is whole."""
        forced = self._ends.forced
        matches = (n for n in range(len(forced), 0, -1) if self._latest[-n:] == forced[:n])
        return next(matches, 0) % len(forced)


def _last_start(tokens: list[int], start: list[int]) -> int:
    """The index of the last start marker, or the number of tokens if there is none."""
    for at in range(len(tokens) - len(start), -1, -1):
        if tokens[at] == start[0] and tokens[at : at + len(start)] == start:
            return at
    return len(tokens)
