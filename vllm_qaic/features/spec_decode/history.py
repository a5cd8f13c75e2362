"""A growing list of tokens, in which earlier occurrences of a phrase are quick to find."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

# Only the latest occurrences of a key are looked at, so a step's cost does not grow with the text.
_CANDIDATES = 32
_BREAK = -1


class History:
    """Tokens, with an index from each n-gram to the positions at which it ends."""

    def __init__(self, *key_lengths: int) -> None:
        """A phrase is found if it is at least as long as one of `key_lengths`."""
        self.tokens: list[int] = []
        self._key_lengths = sorted(set(key_lengths), reverse=True)
        # Where each phrase ends. One is entered only once a token follows it.
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)

    def extend(self, tokens: Iterable[int]) -> None:
        """Append tokens, and index the n-grams that they follow."""
        for token in tokens:
            end = len(self.tokens)
            for length in self._key_lengths if token != _BREAK else ():
                if length <= end:
                    self._ends[tuple(self.tokens[end - length :])].append(end)
            self.tokens.append(token)

    def add_text(self, tokens: Iterable[int]) -> None:
        """Append a whole text. No match or continuation runs on into the next one."""
        self.extend([*tokens, _BREAK])

    def matches(self, tail: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The length and the end position of each earlier occurrence of a suffix of `tail`."""
        for key_length in self._key_lengths:
            ends = self._ends.get(tuple(tail[-key_length:])) if key_length <= len(tail) else None
            for end in ends[-_CANDIDATES:] if ends else ():
                length = key_length
                most = min(len(tail), end)
                while length < most and self.tokens[end - length - 1] == tail[-length - 1]:
                    length += 1
                yield length, end
            if ends:
                return

    def after(self, end: int, count: int) -> list[int]:
        """Up to `count` tokens from the position `end` on, within one text."""
        tokens = self.tokens[end : end + count]
        return tokens[: tokens.index(_BREAK)] if _BREAK in tokens else tokens
