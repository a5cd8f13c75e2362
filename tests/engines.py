"""Engines inside the test's own process, where one starts in a few seconds."""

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


@contextlib.contextmanager
def engine(model, environ=None, backs_off=False, **arguments):
    if arguments.get("speculative_config") and not backs_off:
        # On `sim`, how much it drafts would depend on the machine's speed.
        given = arguments.get("additional_config") or {}
        keys = given.get("override_qaic_config", {}) | {"adaptive_speculation": False}
        arguments["additional_config"] = given | {"override_qaic_config": keys}
    with mock.patch.dict(os.environ, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environ or {})):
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


def assert_logprobs_match(result, oracle):
    """Every logprob that a request got back, against transformers on the same tokens."""
    prompt, output = result.prompt_token_ids, result.outputs[0]
    expected = oracle_logprobs(oracle, [*prompt, *output.token_ids])[len(prompt) - 1 : -1]
    for row, entries in zip(expected, output.logprobs, strict=True):
        actual = [entry.logprob for entry in entries.values()]
        np.testing.assert_allclose(actual, row[list(entries)], atol=TOLERANCE, rtol=0)
