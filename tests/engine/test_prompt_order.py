"""On the simulator, prompts that come together end one after another."""

import pytest
from vllm import SamplingParams

from tests.engines import ONE_PROCESS, assert_logprobs_match, engine
from tests.families import load_oracle, random_tokens

PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=-1, ignore_eos=True)


@pytest.fixture(scope="module", params=[True, False], ids=["async", "sync"])
def llm(request, tiny):
    settings = dict(long_prefill_token_threshold=4, enable_prefix_caching=False)
    with engine(tiny("llama"), ONE_PROCESS, async_scheduling=request.param, **settings) as started:
        yield started.llm_engine


def first_token_steps(llm, arrivals, oracle):
    """`arrivals` has the step and the length of each prompt."""
    firsts = {}
    for step in range(100):
        for number, (at, length) in enumerate(arrivals):
            if at == step:
                prompt = {"prompt_token_ids": random_tokens(length, number)}
                llm.add_request(str(number), prompt, PARAMS)
        for result in llm.step() if llm.has_unfinished_requests() else ():
            firsts.setdefault(int(result.request_id), step)
            if result.finished:
                assert_logprobs_match(result, oracle)
    assert not llm.has_unfinished_requests()
    return [firsts[number] for number in range(len(arrivals))]


def test_each_ends_before_the_next(llm, tiny):
    oracle = load_oracle(tiny("llama"))
    (alone,) = first_token_steps(llm, [(0, 52)], oracle)
    together = first_token_steps(llm, [(0, 52)] * 4, oracle)
    # The first has 12 chunks left after the first step, and gets four in each.
    assert together[0] == alone - 9
    assert together == sorted(set(together))


def test_a_short_prompt_does_not_wait_for_a_long_one(llm, tiny):
    oracle = load_oracle(tiny("llama"))
    (alone,) = first_token_steps(llm, [(3, 7)], oracle)
    *long, short = first_token_steps(llm, [(0, 57), (0, 57), (3, 7)], oracle)
    assert short <= alone + 1 < min(long)
