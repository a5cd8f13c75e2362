"""On the simulator, prompts that come together are prefilled one after another."""

import pytest
from vllm import SamplingParams

from tests.adapters import adapted_oracle, make_adapter
from tests.engines import ONE_PROCESS, assert_logprobs_match, engine, generate
from tests.families import load_oracle, random_tokens
from tests.models.vision import make_vision_model, picture, prompt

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
                given = {"prompt_token_ids": random_tokens(length, number)}
                llm.add_request(str(number), given, PARAMS)
        for result in llm.step() if llm.has_unfinished_requests() else ():
            firsts.setdefault(int(result.request_id), step)
            if result.finished:
                assert_logprobs_match(result, oracle)
    assert not llm.has_unfinished_requests()
    return [firsts[number] for number in range(len(arrivals))]


def test_each_ends_before_the_next(llm, tiny):
    oracle = load_oracle(tiny("llama"))
    together = first_token_steps(llm, [(0, 52)] * 4, oracle)
    # The first has 12 chunks left after the first step, and gets four in each.
    assert together[0] == 3 + llm.vllm_config.scheduler_config.async_scheduling
    assert together == sorted(set(together))


def test_a_short_prompt_does_not_wait_for_a_long_one(llm, tiny):
    oracle = load_oracle(tiny("llama"))
    (alone,) = first_token_steps(llm, [(3, 7)], oracle)
    *long, short = first_token_steps(llm, [(0, 57), (0, 57), (3, 7)], oracle)
    assert short <= alone + 1 < min(long)


def test_more_adapters_than_max_loras(tiny, tmp_path):
    """One that waits for room must not be admitted while the others' prompts get no chunk."""
    model = tiny("llama")
    loras = [make_adapter(tmp_path / str(number), model, number) for number in (1, 2, 3)]
    settings = dict(enable_lora=True, max_loras=2, long_prefill_token_threshold=4)
    with engine(model, ONE_PROCESS, **settings) as llm:
        results = generate(llm, [random_tokens(20, seed) for seed in range(3)], PARAMS, loras)
    for result, lora in zip(results, loras, strict=True):
        assert_logprobs_match(result, adapted_oracle(model, lora))


@pytest.mark.timeout(200)
def test_a_prompt_that_waits_for_the_encoder_cache_lets_its_holder_go_on(tmp_path, byte_tokenizer):
    model = make_vision_model(tmp_path / "model", "qwen2_vl", byte_tokenizer)
    sizes = dict(max_model_len=128, max_num_batched_tokens=64, long_prefill_token_threshold=8)
    media = dict(
        limit_mm_per_prompt=dict(image=1, video=0), mm_processor_kwargs=dict(max_pixels=4096)
    )
    parts = (picture(64, 64), "x" * 50), ("y" * 12, picture(64, 64, seed=1), "z")
    params = SamplingParams(max_tokens=3, ignore_eos=True, allowed_token_ids=[*range(3, 259)])
    with engine(model, ONE_PROCESS, skip_tokenizer_init=False, **sizes, **media) as llm:
        results = llm.generate([prompt("qwen2_vl", *own) for own in parts], params, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [3, 3]
