"""Prefix caching and prompt logprobs."""

import numpy as np
import pytest

from tests.e2e.shared import CHUNK, FILLER, MODEL, SLOTS, params

NAMES = ["Marta", "Peter", "Anna", "John", "Maria", "David", "Sarah", "James", "Laura"]
# In nats, with room for MXFP6 and MXINT8.
MAX_MEAN_ERROR = 0.3


def story(name):
    return f"The miller's name is {name}. {FILLER}The miller's name is"


def test_more_prefixes_than_slots_come_back_from_the_host(llm):
    if not llm.llm_engine.vllm_config.cache_config.enable_prefix_caching:
        pytest.skip("Prefix caching needs SDK 1.22 or newer.")
    assert len(NAMES) > 2 * SLOTS
    prompts = [story(name) for name in NAMES]
    cold, warm = (llm.generate(prompts, params(max_tokens=3), use_tqdm=False) for _ in range(2))
    for name, first, again in zip(NAMES, cold, warm, strict=True):
        assert first.num_cached_tokens == 0 and again.num_cached_tokens >= CHUNK
        # The name is only in the cached part, so another prompt's KV would give another name.
        assert name in first.outputs[0].text and name in again.outputs[0].text

    assert llm.reset_prefix_cache()
    assert llm.generate(prompts[0], params(), use_tqdm=False)[0].num_cached_tokens == 0


def test_prompt_logprobs_span_chunks_and_a_cached_prefix(llm):
    import torch
    from transformers import AutoModelForCausalLM

    llm.generate(story("Ruth"), params(max_tokens=1), use_tqdm=False)
    [result] = llm.generate(story("Ruth"), params(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    prompt = result.prompt_token_ids
    assert len(prompt) > CHUNK
    rows = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    actual = np.array([row[token].logprob for row, token in rows])

    oracle = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logprobs = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1).numpy()
    error = np.abs(actual - logprobs[range(len(actual)), prompt[1:]]).mean()
    print(f"Mean error of a prompt logprob: {error:.3f}")
    assert error < MAX_MEAN_ERROR
