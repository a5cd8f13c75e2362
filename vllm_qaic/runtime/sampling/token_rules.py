"""Rules that name tokens: `allowed_token_ids`, `bad_words`, `logit_bias` and `min_tokens`.

vLLM lets through stop ids that the model lacks, and a tokenizer can be larger than its model.
Such a token can never be drawn, so a rule that names it has nothing to do.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from vllm_qaic.runtime.sampling.kernel import MASKED, Floats, Ints, kernel

_LARGEST_ID = np.iinfo(np.int32).max


def _id_array(token_ids: Iterable[int]) -> Ints:
    return np.array(
        [id_ if 0 <= id_ <= _LARGEST_ID else _LARGEST_ID for id_ in token_ids], np.int32
    )


@kernel
def _mask(row: Floats, tokens: Ints) -> None:
    for token in tokens:
        if token < len(row):
            row[token] = MASKED


@kernel
def _add(row: Floats, tokens: Ints, amounts: NDArray[np.float64]) -> None:
    for index, token in enumerate(tokens):
        if token < len(row):
            row[token] += amounts[index]


class AllowedTokens:
    """The rule for `allowed_token_ids`."""

    def __init__(self, token_ids: Iterable[int]) -> None:
        self._tokens = _id_array(token_ids)

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Mask every token that is not listed."""
        tokens = self._tokens[self._tokens < len(row)]
        logits = row[tokens]
        row.fill(MASKED)
        row[tokens] = logits


class BadWords:
    """The rule for `bad_words`."""

    def __init__(self, words: Iterable[list[int]]) -> None:
        endings: dict[tuple[int, ...], list[int]] = {}
        for word in filter(None, words):
            endings.setdefault(tuple(word[:-1]), []).append(word[-1])
        self._endings = {prefix: _id_array(tokens) for prefix, tokens in endings.items()}
        self._prefix_lengths = {len(prefix) for prefix in endings}

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Mask a word's last token if the output ends with the rest of the word."""
        for length in self._prefix_lengths:
            start = len(output_token_ids) - length
            if start >= 0 and (prefix := tuple(output_token_ids[start:])) in self._endings:
                _mask(row, self._endings[prefix])


class LogitBias:
    """The rule for `logit_bias`."""

    def __init__(self, biases: dict[int, float]) -> None:
        self._tokens = _id_array(biases)
        self._amounts = np.array(list(biases.values()), np.float64)

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Add each listed token's bias to its logit."""
        _add(row, self._tokens, self._amounts)


class MinTokens:
    """The rule for `min_tokens`."""

    def __init__(self, count: int, stop_token_ids: Iterable[int]) -> None:
        self._count = count
        self._stop_tokens = _id_array(stop_token_ids)

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Mask the stop tokens while the output is too short."""
        if len(output_token_ids) < self._count:
            _mask(row, self._stop_tokens)
