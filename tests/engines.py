"""Tiny engines. But for their sizes they have users' defaults, two processes among them."""

import contextlib
import os
from unittest import mock

import numpy as np
from vllm import LLM, SamplingParams

from tests.devices import CHUNK, CONTEXT, SLOTS
from tests.families import TOLERANCE, oracle_logprobs

TINY_ENGINE = dict(
    skip_tokenizer_init=True,
    max_model_len=CONTEXT,
    max_num_seqs=SLOTS,
    long_prefill_token_threshold=CHUNK,
    max_logprobs=-1,
)


# For a test that looks into the worker, or that must know which requests share a step.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def keys(**settings):
    """The engine argument that gives these keys of override_qaic_config."""
    return dict(additional_config=dict(override_qaic_config=settings))


# For a test that counts drafts. With back-off, the count would follow the machine's speed.
ALWAYS_DRAFT = keys(adaptive_speculation=False)


@contextlib.contextmanager
def engine(model, environ=None, **arguments):
    with mock.patch.dict(os.environ, environ or {}):
        llm = LLM(model, **TINY_ENGINE | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def generate(llm, prompts, params=None, loras=None, **defaults):
    params = params or SamplingParams(**dict(temperature=0, ignore_eos=True) | defaults)
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, params, lora_request=loras, use_tqdm=False)


def counter(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def assert_logprobs_match(result, oracle, tolerance=TOLERANCE):
    """Every logprob that a request got back, against transformers on the same tokens."""
    prompt, output = result.prompt_token_ids, result.outputs[0]
    expected = oracle_logprobs(oracle, [*prompt, *output.token_ids])[len(prompt) - 1 : -1]
    for row, entries in zip(expected, output.logprobs, strict=True):
        actual = [entry.logprob for entry in entries.values()]
        np.testing.assert_allclose(actual, row[list(entries)], atol=tolerance, rtol=0)
