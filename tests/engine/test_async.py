"""Async scheduling, buckets and the device's sampler change no answer, on any back end."""

import numpy as np
import pytest
from scipy.stats import chisquare
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.devices import CONTEXT, SLOTS
from tests.engines import ONE_PROCESS, assert_logprobs_match, engine, generate
from tests.families import TOLERANCE, VOCAB, load_oracle, oracle_logprobs, random_tokens
from vllm_qaic.runtime.sampling import Sampler, SamplingState

BUCKETS = dict(comp_ctx_lengths_prefill="20,40", comp_ctx_lengths_decode=[20, 33])
SAMPLER = dict(aic_include_sampler=True, aic_include_guided_decoding=True, max_top_k_ids=40)
SAMPLER |= dict(sample_without_top_k=True)
LENGTHS = [CONTEXT - 1, 1, 19, 20, 21, 33, 40, 5, 41]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


def start(model, tokenizer, environ=None, overrides=None, **arguments):
    settings = dict(additional_config={"override_qaic_config": overrides}, tokenizer=tokenizer)
    return engine(model, environ, skip_tokenizer_init=False, **settings, **arguments)


@pytest.fixture(scope="module")
def llm(model, byte_tokenizer, backend):
    with start(
        model, byte_tokenizer, backend, BUCKETS | SAMPLER, num_gpu_blocks_override=11
    ) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        yield llm


def mixed_traffic(llm):
    """Tokens by request. There are more prompts than slots, and some are aborted on the way."""
    grammar = StructuredOutputsParams(regex="[ab]{4} [0-9]{6}")
    kinds = [
        dict(temperature=0),
        dict(temperature=0, structured_outputs=grammar),
        dict(temperature=0, frequency_penalty=1.0, repetition_penalty=1.3),
        # The host samples these in any engine, so one seed gives the same tokens.
        dict(seed=3, top_p=0.6),
        dict(seed=4, top_k=41, structured_outputs=grammar),
        dict(temperature=0, stop_token_ids=list(range(0, VOCAB, 5))),
    ]
    core, tokens = llm.llm_engine, {}
    for number in range(4 * SLOTS + 2):
        prompt = random_tokens(33, seed=number % 2) + random_tokens(number % 7, seed=number)
        params = SamplingParams(max_tokens=14, **kinds[number % len(kinds)])
        core.add_request(str(number), {"prompt_token_ids": prompt}, params)
    aborted = {1: "1", 4: "2", 9: "15"}
    for step in range(2000):
        if step in aborted:
            core.abort_request([aborted[step]])
        tokens |= {out.request_id: out.outputs[0].token_ids for out in core.step() if out.finished}
        if not core.has_unfinished_requests():
            return tokens
    raise AssertionError("The engine is stuck.")


@pytest.fixture(scope="module")
def synchronous(model, byte_tokenizer):
    with start(model, byte_tokenizer, async_scheduling=False, enable_prefix_caching=False) as llm:
        return mixed_traffic(llm)


def test_the_output_equals_the_plain_synchronous_one(synchronous, llm):
    assert len(synchronous) == 4 * SLOTS - 1
    assert mixed_traffic(llm) == synchronous


def test_logprobs_hold_across_every_compiled_context(llm, model):
    oracle = load_oracle(model)
    for result in generate(llm, map(random_tokens, LENGTHS), max_tokens=None, logprobs=3):
        assert_logprobs_match(result, oracle)


def test_a_reset_in_mid_flight_loses_no_token(llm):
    core, prompt = llm.llm_engine, random_tokens(9)
    params = SamplingParams(seed=5, top_k=30, max_tokens=12)
    (expected,) = generate(llm, [prompt], params)
    core.add_request("reset", {"prompt_token_ids": prompt}, params)
    outputs = [output for _ in range(5) for output in core.step()]
    assert llm.reset_prefix_cache(reset_running_requests=True)
    while core.has_unfinished_requests():
        outputs += core.step()
    assert outputs[-1].outputs[0].token_ids == expected.outputs[0].token_ids


def test_a_card_gets_the_cheapest_shape_and_keeps_its_logits(model, byte_tokenizer, exact_sdk):
    with start(model, byte_tokenizer, exact_sdk.environ | ONE_PROCESS, BUCKETS | SAMPLER) as llm:
        before = len(exact_sdk.events())
        generate(llm, [random_tokens(19, seed=90 + row) for row in range(SLOTS)], max_tokens=3)
        events = exact_sdk.events()[before:]
    runs = [event["shapes"] for event in events if not event["slices"]]
    shapes = [(*run["input_ids"], *run["comp_ctx_lengths"], *run["host_logits"]) for run in runs]
    assert shapes[-3:] == [(1, 16, 19, 1), (SLOTS, 1, 20, 1), (SLOTS, 1, 33, 1)]


@pytest.mark.parametrize("backend", ["sim"], indirect=True)
@pytest.mark.parametrize(
    "settings",
    [
        dict(top_k=12, temperature=0.5),
        dict(top_k=40, top_p=0.8, min_p=0.1, temperature=1.5),
        dict(top_p=0.7, temperature=1.2),
    ],
)
def test_the_devices_sampler_draws_as_the_hosts_does(llm, model, settings):
    prompt, count = [5], 600
    row = oracle_logprobs(load_oracle(model), prompt)[-1]
    state = SamplingState(SamplingParams(logprobs=VOCAB, **settings), prompt)
    _, (ids, logprobs, _) = Sampler(len(row), 0, "processed_logprobs").draw(row, state)
    chances = {int(t): np.exp(float(p)) for t, p in zip(ids, logprobs, strict=True) if p > -np.inf}

    (result,) = generate(llm, [prompt], SamplingParams(n=count, seed=0, max_tokens=1, **settings))
    drawn = [output.token_ids[0] for output in result.outputs]
    assert set(drawn) <= set(chances) and len(chances) > 3
    expected = count * np.array([*chances.values()]) / sum(chances.values())
    assert chisquare([drawn.count(token) for token in chances], expected).pvalue > 1e-3


def test_a_prompt_that_gets_one_token_of_a_step_still_gets_its_logprobs(model, byte_tokenizer):
    first, scored = random_tokens(50), random_tokens(9)
    params = [SamplingParams(max_tokens=1, prompt_logprobs=count) for count in (None, 2)]
    # The first takes a chunk of each step, which leaves one token. Both must arrive together.
    with start(model, byte_tokenizer, ONE_PROCESS, SAMPLER, max_num_batched_tokens=17) as llm:
        _, result = generate(llm, [first, scored], params)
    expected = oracle_logprobs(load_oracle(model), scored)[:-1]
    for row, entries in zip(expected, result.prompt_logprobs[1:], strict=True):
        actual = [entry.logprob for entry in entries.values()]
        np.testing.assert_allclose(actual, row[list(entries)], atol=TOLERANCE, rtol=0)
