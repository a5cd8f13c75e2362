"""A request whose values overflow fails alone, and says what to do."""

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from tests.devices import CHUNK, SLOTS, feed, open_device, tiny_spec
from tests.engines import assert_logprobs_match, engine, generate, keys
from tests.families import load_oracle, random_tokens
from tests.overflowing import BAD, overflowing
from vllm_qaic.runtime.sampling.overflow import has_overflowed

GREEDY = dict(temperature=0, ignore_eos=True, max_tokens=4)


def assert_overflowed(result):
    (output,) = result.outputs
    assert output.finish_reason == "error"
    assert "node_precision_info" in output.stop_reason
    assert not output.token_ids


@pytest.mark.parametrize("weight", ["v_proj", "k_proj", "up_proj"])
@pytest.mark.parametrize("formats", [{}, dict(mxfp6=True), dict(mxint8_kv=True)])
@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_no_number_format_hides_an_overflow(shared_folder, store, backend, formats, weight):
    model = overflowing(shared_folder, weight=weight)
    device = open_device(model, store, tiny_spec(**formats), backend)
    good = random_tokens(9)
    with np.errstate(invalid="ignore"):
        bad, other = feed(device, [(0, 0, [*good, BAD, 5]), (1, 0, good)])
    assert has_overflowed(bad) and not has_overflowed(other)
    np.testing.assert_allclose(feed(device, [(0, 0, good)])[0], other, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, dict(aic_include_sampler=True)], ids=["host", "device"])
def test_the_request_fails_and_its_slots_next_is_right(shared_folder, backend, settings):
    model = overflowing(shared_folder)
    oracle = load_oracle(model)
    good = random_tokens(CHUNK + 3)
    ways = [{}, dict(temperature=1), dict(temperature=1, top_k=4), dict(prompt_logprobs=1)]
    with engine(model, backend, **keys(**settings)) as llm:
        params = [SamplingParams(**GREEDY | way) for way in ways]
        for result in generate(llm, [[*good, BAD, 7]] * SLOTS, params):
            assert_overflowed(result)
        # These begin as the failed ones did, so they would find any block that those left.
        scored = SamplingParams(**GREEDY, logprobs=-1)
        failed, *results = generate(llm, [[BAD], *[good] * SLOTS], scored)
        assert_overflowed(failed)
        for result in results:
            assert_logprobs_match(result, oracle)
        (plain,) = generate(llm, [good], max_tokens=4)
        assert plain.outputs[0].token_ids == results[0].outputs[0].token_ids
        # The token that overflows is one that the request draws.
        (late,) = generate(llm, [good], max_tokens=4, allowed_token_ids=[BAD])
        assert late.outputs[0].finish_reason == "error"


@pytest.mark.parametrize("family", ["mistral", "granite-4-h"])
def test_a_ring_or_a_recurrent_state_keeps_no_overflow(shared_folder, backend, family):
    model = overflowing(shared_folder, family)
    good = random_tokens(2 * CHUNK + 5)
    with engine(model, backend, max_num_seqs=1, max_model_len=128) as llm:
        for _ in range(2):
            (result,) = generate(llm, [good], max_tokens=4, logprobs=-1)
            assert_logprobs_match(result, load_oracle(model))
            assert_overflowed(*generate(llm, [[BAD] * 70]))
        assert result.num_cached_tokens


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_a_draft_that_overflows_changes_no_answer(tiny, shared_folder, method):
    drafts = dict(model=overflowing(shared_folder), draft_sample_method=method)
    speculation = dict(method="draft_model", num_speculative_tokens=2, **drafts)
    prompt = [*random_tokens(5), BAD]
    with engine(
        tiny("llama"), speculative_config=speculation, **keys(adaptive_speculation=False)
    ) as llm:
        (result,) = generate(llm, [prompt], max_tokens=12, temperature=1, top_k=2, logprobs=-1)
    oracle = load_oracle(tiny("llama"))
    assert_logprobs_match(result, oracle)
    drawn = list(result.outputs[0].token_ids)
    logits = oracle(torch.tensor([prompt + drawn])).logits[0, len(prompt) - 1 : -1]
    assert all(token in row for token, row in zip(drawn, logits.topk(2).indices, strict=True))
