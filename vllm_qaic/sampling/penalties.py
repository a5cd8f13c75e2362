"""Repetition, frequency and presence penalties, at a cost that grows with the tokens seen."""

from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.sampling.kernel import Floats, Ints, kernel

if TYPE_CHECKING:
    from vllm import SamplingParams


@kernel
def _penalise(
    row: Floats, tokens: Ints, counts: Ints, repetition: float, frequency: float, presence: float
) -> None:
    for slot, token in enumerate(tokens):
        if 0 <= token < len(row):
            logit = row[token] / repetition if row[token] > 0 else row[token] * repetition
            if counts[slot]:
                logit -= frequency * counts[slot] + presence
            row[token] = logit


class Penalties:
    """The distinct tokens that a request has seen, and how often it has generated each."""

    def __init__(self, params: "SamplingParams", prompt_token_ids: list[int]) -> None:
        self._repetition = float(params.repetition_penalty)
        self._frequency = float(params.frequency_penalty)
        self._presence = float(params.presence_penalty)
        # Only the repetition penalty looks at the prompt.
        seen = dict.fromkeys(prompt_token_ids if self._repetition != 1 else ())
        self._slots = {token: slot for slot, token in enumerate(seen)}
        self._tokens = np.array(list(seen), np.int32)
        self._counts = np.zeros_like(self._tokens)
        self._counted = 0

    @staticmethod
    def wanted(params: "SamplingParams") -> bool:
        return bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        for token in output_token_ids[self._counted :]:
            self._count(token)
        self._counted = len(output_token_ids)
        tokens = self._tokens[: len(self._slots)]
        _penalise(row, tokens, self._counts, self._repetition, self._frequency, self._presence)

    def _count(self, token: int) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._tokens):
            room = np.zeros(slot + 64, np.int32)
            self._tokens = np.concatenate((self._tokens, room))
            self._counts = np.concatenate((self._counts, room))
        self._tokens[slot] = token
        self._counts[slot] += 1
