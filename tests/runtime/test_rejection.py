import numpy as np
import pytest

from vllm_qaic.runtime.sampling.rejection import recover_tokens, verify_greedy, verify_random

TARGET = np.array([[0.25, 0.25, 0.5]], np.float32)
DRAFT = np.array([[0.5, 0.5, 0.0]], np.float32)


@pytest.mark.parametrize(
    ("drafts", "expected"), [([1, 2, 3], [1, 2, 3, 9]), ([1, 5, 3], [1, 2]), ([-1, 2, 3], [1])]
)
def test_greedy_stops_at_the_first_miss(drafts, expected):
    assert verify_greedy(np.array(drafts), np.array([1, 2, 3]), 9) == expected


@pytest.mark.parametrize(
    ("draft_probs", "uniform", "expected"),
    [(DRAFT, 0.49, [0, 9]), (DRAFT, 0.51, [2]), (None, 0.24, [0, 9]), (None, 0.26, [2])],
)
def test_acceptance_is_the_ratio_of_probabilities(draft_probs, uniform, expected):
    drafts, recovered = np.array([0]), np.array([2])
    assert verify_random(drafts, TARGET, draft_probs, recovered, 9, np.array([uniform])) == expected


def test_impossible_token_is_never_given():
    drafts, target = np.array([0]), np.array([[0.0, 1.0]])
    recovered = recover_tokens(drafts, target, None, np.array([np.inf, 1.0]))
    assert verify_random(drafts, target, None, recovered, 9, np.zeros(1)) == [1]


def test_synthetic_rates_never_accept_padding():
    tokens = verify_greedy(np.array([4, -1]), np.array([1, 2]), 9, np.zeros(2), np.ones(3))
    assert tokens == [4, 2]


@pytest.mark.parametrize(
    ("draft", "draft_probs", "expected"),
    [(1, DRAFT, 2), (1, None, 0), (-1, DRAFT, 1), (1, TARGET, 1)],
    ids=["residual", "certain drafter", "padding", "nothing left over"],
)
def test_recovery(draft, draft_probs, expected):
    noise = np.array([3.0, 4.0, 1.0])
    assert recover_tokens(np.array([draft]), TARGET, draft_probs, noise).tolist() == [expected]


def test_float64_noise_is_not_rounded():
    noise = np.array([1.0, 1.0 + 1e-12, 1.0])
    assert recover_tokens(np.array([2]), TARGET, None, noise).tolist() == [1]
