"""vLLM's own Sampler is the oracle for processed logits, kept sets, logprobs and ranks."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from vllm import SamplingParams

from tests.runtime.stock_sampler import PROMPT, stock_logprobs, stock_scores
from vllm_qaic.runtime.sampling import Sampler, SamplingState

VOCAB = 1500  # several blocks, the last one partial
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
PENALTIES = dict(repetition_penalty=1.4, frequency_penalty=0.6, presence_penalty=-0.3)
RULES = dict(
    min_tokens=3,
    stop_token_ids=[5, 8],
    logit_bias={3: 9.0, 4: 12.0, 1400: -2.5},
    _bad_words_token_ids=[[9], [4, 3], [4, 4, 4], [3, 4, 7]],
)
SETTINGS = {
    "plain": {},
    "greedy": dict(temperature=0),
    "cold": dict(temperature=0.3),
    "top_k_1": dict(top_k=1),
    "top_k_5": dict(top_k=5),
    "top_k_400": dict(top_k=400),
    "top_p": dict(top_p=0.8),
    "tiny_top_p": dict(top_p=1e-6),
    "min_p": dict(min_p=0.05, temperature=1.5),
    "all_cuts": dict(min_p=0.01, top_k=40, top_p=0.7, temperature=1.8),
    "allowed": dict(allowed_token_ids=[3, 3, 10, 700, 1499], top_k=9),
    "penalties": PENALTIES,
    "frequency_only": dict(frequency_penalty=2.0, logit_bias={3: 15.0}),
    "rules": RULES,
    "greedy_rules": dict(temperature=0, **RULES, **PENALTIES),
    "everything": dict(temperature=0.7, top_k=50, top_p=0.9, min_p=0.001, **RULES, **PENALTIES),
}


def random_row(rng, spread=3.0):
    row = (rng.standard_normal(VOCAB) * spread).astype(np.float32)
    row[rng.integers(20, 600, 50)] = -np.inf
    return row


def by_token(scores):
    values = np.full(VOCAB, np.nan, np.float32)
    values[scores.token_ids] = scores.logprobs
    return values


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", SETTINGS)
def test_every_score_matches_at_every_step(name, mode):
    rng = np.random.default_rng(0)
    params = SamplingParams(logprobs=-1, **SETTINGS[name])
    sampler, state = Sampler(VOCAB, 0, mode), SamplingState(params, PROMPT)
    for _ in range(10):
        row = random_row(rng)
        expected, stock_token = stock_scores(row, params, list(state.output_token_ids), mode)
        (token,), (scores,) = sampler.sample(row[None].copy(), [state])
        np.testing.assert_allclose(by_token(scores), expected, rtol=1e-5, atol=1e-5)
        assert scores.token_ids[0] == token == state.output_token_ids[-1]
        assert np.all(scores.logprobs[1:-1] >= scores.logprobs[2:])
        assert scores.rank == np.count_nonzero(expected >= expected[token])
        assert expected[token] > -np.inf
        assert token == stock_token or params.temperature > 0


@pytest.mark.parametrize("cut", [dict(top_p=0.3701), dict(top_p=1e-5), dict(top_k=3)])
@pytest.mark.parametrize("spread", [0, 1])
def test_as_many_ties_are_kept_as_in_vllm(spread, cut):
    row = random_row(np.random.default_rng(1), spread).round()
    params = SamplingParams(logprobs=-1, **cut)
    expected, _ = stock_scores(row, params, [], "processed_logits")
    result = Sampler(VOCAB, 0, "processed_logits").sample(row[None], [SamplingState(params, [])])
    # Which of the tied tokens vLLM keeps is up to an unstable sort.
    np.testing.assert_array_equal(np.sort(by_token(result.logprobs[0])), np.sort(expected))


@pytest.mark.parametrize(
    ("spread", "settings"),
    [
        *((2, SETTINGS[name]) for name in ("plain", "top_k_5", "top_p", "min_p", "all_cuts")),
        (0.1, dict(top_p=0.01)),
    ],
)
@pytest.mark.parametrize("seed", [None, 11])
def test_draws_follow_vllms_distribution(spread, settings, seed):
    draws = 20_000
    row = random_row(np.random.default_rng(2), spread)
    params = SamplingParams(seed=seed, **settings)
    logprobs, _ = stock_scores(row, params, [], "processed_logprobs")
    sampler, state = Sampler(VOCAB, 0), SamplingState(params, PROMPT)
    for _ in range(draws):
        sampler.sample(row[None].copy(), [state])

    counts = np.bincount(state.output_token_ids, minlength=VOCAB)
    expected = np.exp(logprobs.astype(np.float64))
    expected *= draws / expected.sum()
    assert not counts[expected == 0].any()
    # The test needs several draws a bin, so the rare tokens share one with the likeliest.
    bins = np.where(expected >= 5, np.arange(VOCAB), expected.argmax())
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("count", [0, 1, 5, 200])
def test_token_logprobs_has_vllms_layout(count):
    row = random_row(np.random.default_rng(3))
    expected = stock_logprobs(torch.tensor(row[None]), count, torch.tensor([777]))
    scores = Sampler(VOCAB, 0).score(row, 777, count)
    assert (scores.token_ids.dtype, scores.logprobs.dtype) == (np.int32, np.float32)
    assert scores.token_ids.tolist() == expected.logprob_token_ids[0].tolist()
    np.testing.assert_allclose(scores.logprobs, expected.logprobs[0], atol=1e-5)
    assert scores.rank == expected.selected_token_ranks.item()


def test_named_tokens_are_scored_in_the_order_given():
    row = random_row(np.random.default_rng(4))
    params = SamplingParams(logprob_token_ids=[1400, 2, 7])
    expected, _ = stock_scores(row, params, [], "raw_logprobs")
    (token,), (scores,) = Sampler(VOCAB, 0).sample(row[None], [SamplingState(params, PROMPT)])
    assert scores.token_ids.tolist() == [token, 1400, 2, 7]
    np.testing.assert_allclose(scores.logprobs, expected[scores.token_ids], atol=1e-5)
