"""The sampler: for each row, apply the request's rules, choose a token and score it."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.sampling.draw import greedy_token, random_token
from vllm_qaic.sampling.grammar import apply_bitmask
from vllm_qaic.sampling.kernel import MASKED, Floats
from vllm_qaic.sampling.logprobs import TokenLogprobs, check_mode, score
from vllm_qaic.sampling.softmax import Workspace
from vllm_qaic.sampling.state import SamplingState


class SampleResult(NamedTuple):
    """One entry a row. A row's logprobs are None if its request asked for none."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs | None]


class Sampler:
    """Draws the next token of each request. It reuses its buffers: call it from one thread."""

    def __init__(self, vocab_size: int, seed: int, logprobs_mode: str = "raw_logprobs") -> None:
        check_mode(logprobs_mode)
        self._vocab_size = vocab_size
        self._mode = logprobs_mode
        self._scores_raw = logprobs_mode.startswith("raw")
        self._unseeded_keys = random.Random(seed)
        self.unseeded = np.random.default_rng(seed % 2**64)
        self._work = Workspace.for_vocabulary(vocab_size)
        self._raw_row = np.empty(vocab_size, np.float32)

    def warm_up(self) -> None:
        """Compile or load every kernel, so that no request waits for it."""
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, min_tokens=1, logit_bias={0: 1.0}, logprobs=1)
        seeded = SamplingParams(seed=0, presence_penalty=1.0)
        states = [SamplingState(greedy, [0]), SamplingState(seeded, [0])]
        Sampler(vocab_size=2, seed=0).sample(np.zeros((2, 2), np.float32), states)
        apply_bitmask(np.zeros(2, np.float32), np.zeros(1, np.int32))

    def score(self, row: Floats, token_id: int, count: int) -> TokenLogprobs:
        """The logprobs of a token that was given and not drawn. No rule applies to it."""
        self._raw_row[:] = row
        return score(self._raw_row, self._work, token_id, count, None, self._mode)

    def sample(
        self, logits: Floats | Sequence[Floats], states: Sequence[SamplingState]
    ) -> SampleResult:
        """Draw a token from each row and append it to that row's state. Overwrites `logits`."""
        result = SampleResult([], [])
        for row, state in zip(logits, states, strict=True):
            token_id, logprobs = self.draw(row, state)
            result.token_ids.append(token_id)
            result.logprobs.append(logprobs)
        return result

    def draw(self, row: Floats, state: SamplingState) -> tuple[int, TokenLogprobs | None]:
        """The same, for one row."""
        # The kernels check no bounds.
        if row.shape != (self._vocab_size,) or row.dtype != np.float32:
            raise ValueError(f"Expected {self._vocab_size} float32, got {row.shape} {row.dtype}.")
        if not row.flags.carray:
            row = row.copy()
        token_id, logprobs = self._sample_row(row, state)
        state.output_token_ids.append(token_id)
        return token_id, logprobs

    def _sample_row(self, row: Floats, state: SamplingState) -> tuple[int, TokenLogprobs | None]:
        count = state.logprob_count
        if count is None:
            return self._choose(row, state, process_row=False), None
        scored = row
        if self._scores_raw and state.rules:
            scored = self._raw_row
            scored[:] = row
        token_id = self._choose(row, state, process_row=not self._scores_raw)
        named = state.logprob_token_ids
        return token_id, score(scored, self._work, token_id, count, named, self._mode)

    def _choose(self, row: Floats, state: SamplingState, process_row: bool) -> int:
        by_grammar = row.copy() if state.has_grammar and state.rules else None
        for rule in state.rules:
            rule.apply(row, state.output_token_ids)
        # vLLM fails a request whose token breaks its grammar, so the other rules give way.
        if by_grammar is not None and row.max() == MASKED:
            row[:] = by_grammar
        if state.greedy:
            return greedy_token(row)
        key = self._unseeded_keys.getrandbits(63) if state.key is None else state.key
        return random_token(
            row,
            *self._work,
            state.temperature,
            state.min_p,
            state.top_k,
            state.top_p,
            key,
            len(state.output_token_ids),
            process_row,
        )
