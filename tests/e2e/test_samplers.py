"""Logprobs are reported before any setting applies, so they show what each one had to allow."""

import math
from collections import Counter

import pytest

from tests.e2e.shared import PROMPTS, complete, params, tokens

OPEN = "Once upon a time, there was a"
LOOP = "red blue red blue red blue red blue red blue"
SLACK = 1e-3


def steps(output):
    """For each step: the chosen token, and the logprobs of it and of the likeliest ones."""
    for token, entries in zip(output.token_ids, output.logprobs, strict=True):
        yield token, {other: entry.logprob for other, entry in entries.items()}


def within_top_k(token, row):
    return sum(logprob > row[token] for logprob in row.values()) < 3


def within_top_p(token, row):
    return sum(math.exp(logprob) for logprob in row.values() if logprob > row[token]) < 0.5 + SLACK


def within_min_p(token, row):
    return math.exp(row[token] - max(row.values())) > 0.2 - SLACK


@pytest.fixture(scope="module")
def mixed(llm):
    """One batch, whose requests each have different settings."""
    settings = dict(top_k={"top_k": 3}, top_p={"top_p": 0.5}, min_p={"min_p": 0.2}, free={})
    common = dict(temperature=1, max_tokens=40, logprobs=100, seed=0)
    batch = {name: params(**common | setting) for name, setting in settings.items()}
    batch["greedy"] = params(logprobs=5)
    results = llm.generate([OPEN] * len(batch), list(batch.values()), use_tqdm=False)
    return {name: list(steps(r.outputs[0])) for name, r in zip(batch, results, strict=True)}


def is_likeliest(token, row):
    return row[token] == max(row.values())


@pytest.mark.parametrize(
    ("name", "allowed"), [("top_k", within_top_k), ("top_p", within_top_p), ("min_p", within_min_p)]
)
def test_a_filter_binds_its_own_request_alone(mixed, name, allowed):
    assert all(allowed(*step) for step in mixed[name])
    assert not all(is_likeliest(*step) for step in mixed[name])
    assert not all(allowed(*step) for step in mixed["free"])


def test_greedy_takes_the_likeliest_beside_random_requests(mixed):
    assert all(is_likeliest(*step) for step in mixed["greedy"])


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 2)])
def test_penalties_follow_their_formula(llm, presence, frequency):
    penalties = dict(presence_penalty=presence, frequency_penalty=frequency)
    [output] = complete(llm, [OPEN], max_tokens=48, logprobs=20, **penalties)
    seen = Counter()
    for token, row in steps(output):
        scores = {t: row[t] - presence * (seen[t] > 0) - frequency * seen[t] for t in row}
        assert scores[token] > max(scores.values()) - SLACK
        seen[token] += 1
    assert not all(is_likeliest(*step) for step in steps(output))


def test_the_repetition_penalty_breaks_a_loop(llm):
    [plain], [penalised] = (tokens(complete(llm, [LOOP], repetition_penalty=p)) for p in (1, 5))
    assert len(set(plain)) <= 3 < len(set(penalised))


def test_rules_about_tokens(llm):
    prompt = PROMPTS[:1]
    assert tokens(complete(llm, prompt, max_tokens=3, logit_bias={1000: 100})) == [[1000] * 3]
    [allowed] = complete(llm, prompt, max_tokens=4, temperature=1, allowed_token_ids=[500, 600])
    assert set(allowed.token_ids) <= {500, 600}
    [stopped] = complete(llm, prompt, stop=["Paris"])
    assert stopped.stop_reason == "Paris" and "Paris" not in stopped.text
    [banned] = complete(llm, prompt, bad_words=["Paris"])
    assert "Paris" not in banned.text
