"""Repetition, frequency and presence penalties, at a cost that grows with the tokens seen."""

from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.runtime.sampling.kernel import Floats, Ints, kernel

if TYPE_CHECKING:
    from vllm import SamplingParams


@kernel
def _penalise(
    row: Floats, tokens: Ints, counts: Ints, repetition: float, frequency: float, presence: float
) -> None:
    for index, token in enumerate(tokens):
        if 0 <= token < len(row):
            logit = row[token] / repetition if row[token] > 0 else row[token] * repetition
            if counts[index]:
                logit -= frequency * counts[index] + presence
            row[token] = logit


class Penalties:
    """The distinct tokens that a request has seen, and how often it has generated each."""

    def __init__(self, params: "SamplingParams", prompt_token_ids: list[int]) -> None:
        self._repetition = float(params.repetition_penalty)
        self._frequency = float(params.frequency_penalty)
        self._presence = float(params.presence_penalty)
        # Only the repetition penalty looks at the prompt.
        seen = dict.fromkeys(prompt_token_ids if self._repetition != 1 else ())
        self._indices = {token: index for index, token in enumerate(seen)}
        self._tokens = np.array(list(seen), np.int32)
        self._counts = np.zeros_like(self._tokens)
        self._counted = 0

    @staticmethod
    def wanted(params: "SamplingParams") -> bool:
        """Whether the request sets any of the three penalties."""
        return bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Lower the logits of the tokens that the request has seen."""
        for token in output_token_ids[self._counted :]:
            self._count(token)
        self._counted = len(output_token_ids)
        tokens = self._tokens[: len(self._indices)]
        _penalise(row, tokens, self._counts, self._repetition, self._frequency, self._presence)

    def _count(self, token: int) -> None:
        index = self._indices.setdefault(token, len(self._indices))
        if index == len(self._tokens):
            room = np.zeros(index + 64, np.int32)
            self._tokens = np.concatenate((self._tokens, room))
            self._counts = np.concatenate((self._counts, room))
        self._tokens[index] = token
        self._counts[index] += 1
