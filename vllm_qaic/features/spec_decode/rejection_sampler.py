"""Sampled drafts and synthetic acceptance, which are verified by rejection sampling.

By default a draft is accepted if it equals the model's own draw, and none of this runs.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from vllm_qaic.compat import find_rejection_sample
from vllm_qaic.runtime.batching.request import Request
from vllm_qaic.runtime.sampling import Sampler, SamplingState, TokenLogprobs
from vllm_qaic.runtime.sampling.draw import greedy_token
from vllm_qaic.runtime.sampling.kernel import MASKED, Floats
from vllm_qaic.runtime.sampling.rejection import recover_tokens, verify_greedy, verify_random
from vllm_qaic.runtime.sampling.softmax import repair


class _Trial(NamedTuple):
    """One draft token, as a batch of one request with one draft."""

    # [1]
    draft: np.ndarray
    # [1, vocabulary]. None: the proposer was certain of the token.
    draft_probs: np.ndarray | None
    # [1, vocabulary], after the request's rules, temperature, top-k and top-p.
    target_logits: np.ndarray
    # [1]: the synthetic chance of acceptance. None: the probabilities decide.
    rate: np.ndarray | None
    greedy: bool
    seed: int


class RejectionSampler:
    """Samples drafts, and verifies them with vLLM's `rejection_sample` if the release has it.

    It verifies one position at a time, since penalties depend on the tokens accepted so far.
    """

    def __init__(self, sampler: Sampler, synthetic_rates: Sequence[float] | None) -> None:
        """`synthetic_rates[i]` is the chance that all of the first i + 1 drafts are accepted."""
        self._sampler = sampler
        self._rates = synthetic_rates
        self._rejection_sample = find_rejection_sample()
        # By request, and then by position in its output: what a draft was sampled from.
        self._draft_probs: dict[str, dict[int, Floats]] = {}

    def sample_draft(self, request: Request, index: int, logits: Floats) -> int:
        """Draw the request's draft number `index` from a draft model's logits [vocabulary]."""
        state = request.sampling
        if index == 0:
            self.forget(request.id)
        # vLLM drops a draft that breaks the grammar, which would skew the choice among the rest.
        # A custom processor must see only the model's own logits.
        if state.greedy or state.has_grammar or state.custom:
            return greedy_token(logits)
        row = logits.copy()
        position = len(state.output_token_ids) + index
        # A seeded draft uses the random numbers of the model's own draw, and is compared with
        # that. So the output does not depend on which positions happened to be drafted.
        is_seeded = state.key is not None
        token_id = self._sampler.choose(row, state, position, process_row=not is_seeded)
        if not is_seeded:
            self._draft_probs.setdefault(request.id, {})[position] = _softmax(row)
        return token_id

    def forget(self, request_id: str) -> None:
        """Drop the probabilities of a request's drafts."""
        self._draft_probs.pop(request_id, None)

    def verifies(self, request: Request) -> bool:
        """Whether the request's drafts need `verify`, and not a comparison with a plain draw."""
        return self._rates is not None or request.id in self._draft_probs

    def verify(
        self, request: Request, index: int, draft: int, logits: Floats
    ) -> tuple[int, bool, TokenLogprobs | None]:
        """Accept or replace the request's draft number `index`, and append the token to its output.

        Returns that token, whether the draft was accepted, and the logprobs.
        """
        state = request.sampling
        position = len(state.output_token_ids)
        row = logits.copy()
        self._sampler.apply_rules(row, state)
        rate = self._synthetic_rate(index, is_allowed=row[draft] > MASKED)
        self._sampler.choose(row, state, position, process_row=True)
        repair(row)
        probs = self._draft_probs.get(request.id, {}).get(position)
        trial = _Trial(
            draft=np.array([draft], np.int32),
            draft_probs=None if probs is None else probs[None],
            target_logits=row[None],
            rate=rate,
            greedy=state.greedy,
            seed=self._seed(state),
        )
        # An accepted draft is followed by a bonus token, whose value is not used.
        token_id, *bonus = self._run(trial)
        state.output_token_ids.append(token_id)
        return token_id, bool(bonus), self._sampler.logprobs(token_id, logits.copy(), row, state)

    def _synthetic_rate(self, index: int, is_allowed: bool) -> np.ndarray | None:
        """The chance of accepting a draft once those before it are accepted."""
        if self._rates is None:
            return None
        before = self._rates[index - 1] if index else 1.0
        return np.array([self._rates[index] / before if is_allowed and before else 0], np.float32)

    def _seed(self, state: SamplingState) -> int:
        generator = self._sampler.unseeded
        if state.key is not None:
            generator = np.random.default_rng([state.key % 2**64, len(state.output_token_ids)])
        return int(generator.integers(2**63))

    def _run(self, trial: _Trial) -> list[int]:
        if self._rejection_sample is None:
            return _run_in_numpy(trial)
        # Of vLLM's SamplingMetadata, it reads only these.
        metadata = SimpleNamespace(
            all_greedy=trial.greedy,
            all_random=not trial.greedy,
            temperature=torch.ones(1),
            generators={0: torch.Generator().manual_seed(trial.seed)},
        )
        tokens = self._rejection_sample(
            draft_token_ids=_tensor(trial.draft),
            num_draft_tokens=[1],
            max_spec_len=1,
            cu_num_draft_tokens=torch.ones(1, dtype=torch.int32),
            draft_probs=_tensor(trial.draft_probs),
            target_logits=_tensor(trial.target_logits),
            bonus_token_ids=torch.zeros((1, 1), dtype=torch.int32),
            sampling_metadata=metadata,
            synthetic_mode=trial.rate is not None,
            synthetic_conditional_rates=_tensor(trial.rate),
        )
        return [token for token in tokens[0].tolist() if token >= 0]


def _run_in_numpy(trial: _Trial) -> list[int]:
    generator = np.random.default_rng(trial.seed)
    uniform = generator.random(1)
    if trial.greedy:
        argmax = trial.target_logits.argmax(axis=1)
        return verify_greedy(trial.draft, argmax, 0, uniform, trial.rate)
    target = _softmax(trial.target_logits[0])[None]
    inverse_noise = 1 / generator.standard_exponential(target.shape[1])
    recovered = recover_tokens(trial.draft, target, trial.draft_probs, inverse_noise)
    return verify_random(trial.draft, target, trial.draft_probs, recovered, 0, uniform, trial.rate)


def _softmax(row: Floats) -> Floats:
    repair(row)
    return torch.from_numpy(row).softmax(dim=0).numpy()


def _tensor(array: np.ndarray | None) -> torch.Tensor | None:
    return None if array is None else torch.from_numpy(array)
