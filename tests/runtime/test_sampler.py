"""Seeds, and input that must not break the sampler."""

import numpy as np
import pytest
from numba.core.event import install_recorder
from scipy.special import log_softmax
from scipy.stats import chisquare
from vllm import SamplingParams

from vllm_qaic.errors import ConfigError, RequestError
from vllm_qaic.runtime.sampling import Sampler, SamplingState

VOCAB = 700
ROWS = np.random.default_rng(0).standard_normal((12, VOCAB)).astype(np.float32)
EXTREMES = [
    dict(temperature=0),
    dict(temperature=1e-30),
    dict(top_p=5e-324),
    dict(top_p=1 - 1e-16, min_p=1e-320),
    dict(min_p=1),
    dict(top_k=2, top_p=0.5),
    dict(top_k=10**30),
    dict(repetition_penalty=1e308),
    dict(repetition_penalty=5e-324, top_p=0.5),
    dict(logit_bias={1: 1e300, 2: -1e300, 3: np.nan, 4: np.inf}, top_k=300),
    dict(min_tokens=5, stop_token_ids=[-1, VOCAB, 2**70]),
    dict(allowed_token_ids=[7, VOCAB + 5], _bad_words_token_ids=[[VOCAB], []]),
]


def state_of(**settings):
    return SamplingState(SamplingParams(**settings), [0, 1, 2])


def generate(sampler, state, rows=ROWS, beside=()):
    for row in rows:
        sampler.sample(np.tile(row, (len(beside) + 1, 1)), [*beside, state])
    return state.output_token_ids


@pytest.mark.parametrize("seed", [0, -2, 2**63, 2**64 - 1, -(2**63), 10**40])
def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_resumed(seed):
    settings = dict(seed=seed, top_p=0.5, frequency_penalty=-2.0)
    alone = generate(Sampler(VOCAB, 0), state_of(**settings))
    others = [state_of(), state_of(seed=seed), state_of(temperature=0)]
    assert generate(Sampler(VOCAB, 1), state_of(**settings), beside=others) == alone

    resumed = state_of(logprobs=2, **settings)
    resumed.output_token_ids.extend(alone[:5])
    assert generate(Sampler(VOCAB, 2, "processed_logprobs"), resumed, ROWS[5:]) == alone


def test_consecutive_seeds_are_independent():
    """vLLM gives the children of an `n > 1` request consecutive seeds."""
    states = [state_of(seed=seed) for seed in range(4000)]
    sampler = Sampler(4, 0)
    first, second = (
        np.array(sampler.sample(np.zeros((4000, 4), np.float32), states).token_ids) for _ in "12"
    )
    assert chisquare(np.bincount(4 * first[1:] + second[:-1], minlength=16)).pvalue > 1e-3


def test_unseeded_requests_follow_the_samplers_seed():
    first, again, other = (generate(Sampler(VOCAB, seed), state_of()) for seed in (5, 5, 6))
    assert first == again != other


@pytest.mark.parametrize(("top_p", "kept"), [(1e-9, 1), (0.5, 350), (0.501, 351)])
def test_top_p_keeps_the_lowest_ids_of_a_flat_row(top_p, kept):
    rows = np.zeros((10_000, VOCAB), np.float32)
    counts = np.bincount(generate(Sampler(VOCAB, 0), state_of(top_p=top_p), rows))
    assert len(counts) == kept
    assert kept == 1 or chisquare(counts).pvalue > 1e-3

    state = state_of(top_p=top_p, logprobs=-1)
    (scores,) = Sampler(VOCAB, 0, "processed_logits").sample(rows[:1], [state]).logprobs
    assert set(scores.token_ids[scores.logprobs == 0]) == set(range(kept))


def test_only_rows_that_ask_get_logprobs():
    states = [state_of(), state_of(logprobs=0), state_of(logprobs=VOCAB + 9)]
    none, own, every = Sampler(VOCAB, 0).sample(ROWS[:3].copy(), states).logprobs
    assert none is None
    assert (len(own.token_ids), len(every.token_ids)) == (1, 1 + VOCAB)


def test_penalties_count_a_long_output():
    state = state_of(temperature=0, presence_penalty=1.0)
    rows = np.zeros((VOCAB, VOCAB), np.float32)
    assert generate(Sampler(VOCAB, 0), state, rows) == list(range(VOCAB))


def test_logprobs_stay_accurate_over_a_large_vocabulary():
    row = (np.random.default_rng(1).standard_normal(128_256) * 2).astype(np.float32)
    scores = Sampler(len(row), 0).score(row, 5, 20)
    assert scores.token_ids[1:].tolist() == np.argsort(-row)[:20].tolist()
    expected = log_softmax(row.astype(np.float64))[scores.token_ids]
    np.testing.assert_allclose(scores.logprobs, expected, atol=3e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("settings", EXTREMES)
def test_extreme_rows_and_settings_give_a_token_if_any_is_left(settings, mode):
    rng = np.random.default_rng(2)
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, 0, -0.0, 1e-44], np.float32)
    sampler = Sampler(VOCAB, 0, mode)
    for _ in range(60):
        row = rng.choice(rng.choice(values, rng.integers(1, 4)), (1, VOCAB))
        try:
            (token,), (scores,) = sampler.sample(row, [state_of(logprobs=3, **settings)])
        except RequestError:
            assert row.max() == -np.inf
            continue
        assert 0 <= token < VOCAB
        assert len(scores.token_ids) == 4
        assert np.all(scores.logprobs <= 0)


@pytest.mark.parametrize("settings", [{}, dict(temperature=0), dict(top_k=2, top_p=0.9)])
@pytest.mark.parametrize(
    ("rest", "winner"), [(np.nan, -5), (-np.nan, -5), (-np.inf, -3e38), (1e30, np.inf)]
)
def test_the_only_possible_token_is_chosen(rest, winner, settings):
    row = np.full((1, VOCAB), rest, np.float32)
    row[0, 600] = winner
    assert Sampler(VOCAB, 0).sample(row, [state_of(**settings)]).token_ids == [600]


def test_nothing_compiles_after_warm_up():
    sampler = Sampler(VOCAB, 0, "processed_logprobs")
    sampler.warm_up()
    states = [state_of(logprobs=2, seed=2**63, **settings) for settings in EXTREMES]
    with install_recorder("numba:compiler_lock") as compiles:
        sampler.sample(ROWS.copy(), states)
        Sampler(VOCAB, 0).score(ROWS[0], 1, -1)
    assert not compiles.buffer


def test_misuse_is_refused():
    with pytest.raises(ConfigError, match="logprobs_mode"):
        Sampler(VOCAB, 0, "logprobs")
    with pytest.raises(ValueError, match=r"Expected .* float32"):
        Sampler(VOCAB + 1, 0).sample(ROWS[:1], [state_of()])


def test_threads_draw_the_tokens_that_one_thread_draws():
    rows = np.random.default_rng(0).standard_normal((24, 40_000), np.float32)
    settings = [dict(top_p=0.9, top_k=at % 3 * 50, seed=at if at % 2 else None) for at in range(24)]
    alone, together = ([state_of(**own) for own in settings] for _ in range(2))
    one, four = Sampler(40_000, 0), Sampler(40_000, 0, threads=4)
    for _ in range(5):
        assert four.draw_together(rows.copy(), together) == one.sample(rows.copy(), alone).token_ids
