"""The sampler: for each row, apply the request's rules, choose a token and score it."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from vllm_qaic.errors import RequestError
from vllm_qaic.runtime.sampling.draw import greedy_token, random_token
from vllm_qaic.runtime.sampling.grammar import apply_bitmask
from vllm_qaic.runtime.sampling.kernel import MASKED, Floats
from vllm_qaic.runtime.sampling.logprobs import TokenLogprobs, check_mode, score
from vllm_qaic.runtime.sampling.softmax import Workspace
from vllm_qaic.runtime.sampling.state import SamplingState

# Fewer would be done before another thread had woken.
_LOGITS_FOR_A_THREAD = 2**18


class SampleResult(NamedTuple):
    """Each row's token and logprobs. The logprobs are None if its request asked for none."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs | None]


class Sampler:
    """Draws the next token of each request. It reuses its buffers: call it from one thread."""

    def __init__(
        self, vocab_size: int, seed: int, logprobs_mode: str = "raw_logprobs", threads: int = 1
    ) -> None:
        check_mode(logprobs_mode)
        self._vocab_size = vocab_size
        self._mode = logprobs_mode
        self._scores_raw = logprobs_mode.startswith("raw")
        self._unseeded_keys = random.Random(seed)
        self.unseeded = np.random.default_rng(seed % 2**64)
        self._work = Workspace.for_vocabulary(vocab_size)
        self._raw_row = np.empty(vocab_size, np.float32)
        self._more_work = [Workspace.for_vocabulary(vocab_size) for _ in range(threads - 1)]
        # It starts its threads on first use, and they end with it.
        self._pool = ThreadPoolExecutor(threads, "qaic-sampler")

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
        self._raw_row[:] = self._checked(row)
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
        """Draw a token from one row [vocabulary], and append it to `state`. Overwrites `row`."""
        row = self._checked(row)
        is_scored = state.logprob_count is not None
        raw = row
        if state.rules:
            if is_scored and self._scores_raw:
                raw = self._raw_row
                raw[:] = row
            self.apply_rules(row, state)
        process_row = is_scored and not self._scores_raw
        token_id = self.choose(row, state, len(state.output_token_ids), process_row)
        state.output_token_ids.append(token_id)
        return token_id, self.logprobs(token_id, raw, row, state)

    def draw_together(self, rows: Sequence[Floats], states: Sequence[SamplingState]) -> list[int]:
        """As `draw` for each row, on several threads. Each state must be `only_random`."""
        keys = list(map(self._key, states))
        tokens = [0] * len(rows)
        # The threads share it, so one that starts late takes fewer rows.
        pending = iter(range(len(rows)))

        def work_through(work: Workspace) -> None:
            for at in pending:
                state = states[at]
                limits = (state.temperature, state.min_p, state.top_k, state.top_p)
                place = (keys[at], len(state.output_token_ids))
                tokens[at] = random_token(self._checked(rows[at]), *work, *limits, *place, False)
                state.output_token_ids.append(tokens[at])

        helpers = self._more_work[: len(rows) * self._vocab_size // _LOGITS_FOR_A_THREAD]
        started = [self._pool.submit(work_through, work) for work in helpers]
        work_through(self._work)
        for helper in started:
            if not helper.cancel():
                helper.result()
        return tokens

    def _checked(self, row: Floats) -> Floats:
        # The kernels check no bounds.
        if row.shape != (self._vocab_size,) or row.dtype != np.float32:
            raise ValueError(f"Expected {self._vocab_size} float32, got {row.shape} {row.dtype}.")
        return row if row.flags.carray else row.copy()

    def _key(self, state: SamplingState) -> int:
        return self._unseeded_keys.getrandbits(63) if state.key is None else state.key

    def apply_rules(self, row: Floats, state: SamplingState) -> None:
        """Apply the request's penalties and rules about tokens to a row, in place.

        Raises a RequestError if they leave no token.
        """
        by_grammar = row.copy() if state.has_grammar and state.rules else None
        for rule in state.rules:
            rule.apply(row, state.output_token_ids)
        # vLLM fails a request whose token breaks its grammar, so the other rules give way.
        if by_grammar is not None:
            row[by_grammar == MASKED] = MASKED
            if row.max() == MASKED:
                row[:] = by_grammar
        elif state.rules and row.max() == MASKED:
            raise RequestError(
                "The request's rules leave no token to choose. Check allowed_token_ids against "
                "bad_words, min_tokens and any logits processor."
            )

    def choose(self, row: Floats, state: SamplingState, position: int, process_row: bool) -> int:
        """Choose the output's token at `position`, by temperature, min-p, top-k and top-p.

        With `process_row`, leave in `row` the logits that it was drawn from.
        """
        if state.greedy:
            return greedy_token(row)
        key = self._key(state)
        temperature = state.temperature
        min_p = state.min_p
        if state.custom and state.custom.has_late:
            # This draw is dropped. It leaves the row as those processors expect it.
            random_token(row, *self._work, temperature, min_p, 0, 1.0, key, position, True)
            masked = row == MASKED
            state.custom.apply_late(row)
            if state.has_grammar:
                row[masked] = MASKED
            temperature = 1.0
            min_p = 0.0
        limits = (min_p, state.top_k, state.top_p)
        return random_token(row, *self._work, temperature, *limits, key, position, process_row)

    def logprobs(
        self, token_id: int, raw: Floats, processed: Floats, state: SamplingState
    ) -> TokenLogprobs | None:
        """The logprobs that the request asks for, from the row that `logprobs_mode` names."""
        if state.logprob_count is None:
            return None
        row = raw if self._scores_raw else processed
        named = state.logprob_token_ids
        return score(row, self._work, token_id, state.logprob_count, named, self._mode)
