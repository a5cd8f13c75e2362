"""Find where reasoning ends, in every way that the engine's reasoning parser knows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ReasoningConfig
    from vllm.reasoning import ReasoningParser
    from vllm.tokenizers import TokenizerLike

# For the ends that only the parser's code knows.
_SHORTEST_WINDOW = 16


class ReasoningEnds:
    """The markers around a model's reasoning.

    A marker that is one token counts only as that token. A longer one is found in the text, since
    it may share its first or last token with the text around it.
    """

    def __init__(
        self,
        config: "ReasoningConfig",
        tokenizer: "TokenizerLike",
        parser: "ReasoningParser | None",
    ) -> None:
        self.start: list[int] = config.reasoning_start_token_ids
        # It may have a phrase before the model's own end.
        self.forced: list[int] = config.reasoning_end_token_ids
        self._tokenizer = tokenizer
        self._calls: list[list[int]] = []
        self._ends = [self.forced, config.natural_reasoning_end_token_ids or self.forced]
        for text, opens_call in _exits(parser):
            marker = tokenizer.encode(text, add_special_tokens=False)
            self._ends.append(marker)
            self._calls += [marker] * opens_call
        self._texts = {tuple(ids): self._decode(ids) for ids in self._ends if len(ids) > 1}
        # A parser that was made with thinking off says that any reasoning has ended.
        self._parser = parser if parser and not parser.is_reasoning_end(self.start) else None
        # How many of the latest tokens can hold a marker, at one byte a token.
        lengths = (len(text.encode()) for text in self._texts.values())
        self.window = max(_SHORTEST_WINDOW, len(self.start), len(self.forced), *lengths)

    def has_ended(self, latest: list[int]) -> bool:
        """Whether reasoning ends with these tokens, the latest that it has had."""
        if self._holds(latest, self._ends):
            return True
        return bool(self._parser and self._parser.is_reasoning_end([*self.start, *latest]))

    def opens_call(self, latest: list[int]) -> bool:
        """Whether these tokens open a tool call."""
        return self._holds(latest, self._calls)

    def begun(self, latest: list[int], late: int) -> list[list[int]]:
        """The ends that are partly written, and began before the last `late` tokens."""
        if not self._texts:
            return []
        text = self._decode(latest)
        shortest = len(self._decode(latest[max(0, len(latest) - late) :])) + 1
        return [
            list(marker)
            for marker, whole in self._texts.items()
            if any(text.endswith(whole[:length]) for length in range(shortest, len(whole)))
        ]

    def _holds(self, latest: list[int], markers: list[list[int]]) -> bool:
        if latest[-1:] in markers:
            return True
        texts = [self._texts[tuple(marker)] for marker in markers if len(marker) > 1]
        written = self._decode(latest) if texts else ""
        return any(text in written for text in texts)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


def _exits(parser: "ReasoningParser | None") -> Iterator[tuple[str, bool]]:
    """Each text on which a table-driven parser leaves reasoning, and whether it opens a tool call.

    Such a parser's `is_reasoning_end` knows only some of them.
    """
    engine = getattr(parser, "_parser_engine", None)
    if engine is None:
        return
    table = engine.parser_engine_config
    for (state, terminal), move in table.transitions.items():
        if state.name == "REASONING" != move.next_state.name and terminal in table.terminals:
            texts = table.terminals[terminal]
            for text in [texts] if isinstance(texts, str) else texts:
                yield text, move.next_state.name.startswith("TOOL")
