"""Engines with random features, under random traffic, against transformers.

A seed draws a model and three to five features. DIFFERENTIAL_SEEDS=0-150 runs those seeds.
"""

import contextlib
import os
import random
from collections import Counter

import numpy as np
import pytest
from vllm import SamplingParams

from tests.adapters import adapted_oracle, make_adapter
from tests.devices import CHUNK, CONTEXT
from tests.engines import assert_logprobs_match, counter, engine, keys
from tests.families import TOLERANCE, oracle_logprobs, random_tokens
from tests.heads.blocks import block_draft
from tests.heads.heads import eagle3_for
from vllm_qaic.errors import ConfigError

FIRST, LAST = map(int, os.getenv("DIFFERENTIAL_SEEDS", "0-5").split("-"))
MODELS = ("llama", "mistral", "gemma2", "gpt-oss", "deepseek-v3", "qwen3.5", "granite-4-h")


def speculation(rng, tiny, model, folder):
    method = rng.choice(["ngram", "suffix", "draft_model", "eagle3", "z-lab", "deepseek"])
    given = dict(method=method, num_speculative_tokens=rng.randint(1, 4))
    if method == "ngram":
        given |= dict(prompt_lookup_min=1, prompt_lookup_max=2)
    elif method == "draft_model":
        given |= dict(model=rng.choice([tiny("llama"), tiny("mistral")]))
    elif method == "eagle3":
        given |= dict(model=eagle3_for(model, folder / f"head-{rng.random()}"))
    elif method != "suffix":
        count = given["num_speculative_tokens"]
        given = block_draft(model, folder / f"draft-{rng.random()}", method, count).settings
    return dict(speculative_config=given)


# Each gives engine arguments. `keys` are those of override_qaic_config, and `environ` variables.
FEATURES = {
    "speculation": speculation,
    "lora": lambda rng, *_: dict(enable_lora=True, max_loras=rng.randint(1, 2)),
    "paged_kv": lambda *_: dict(keys=dict(paged_kv=True)),
    "mixed_batches": lambda *_: dict(keys=dict(mixed_batches=True)),
    "device sampler": lambda *_: dict(keys=dict(aic_include_sampler=True)),
    "compute contexts": lambda rng, *_: dict(
        keys=dict(comp_ctx_lengths_prefill=[32], comp_ctx_lengths_decode=[rng.choice([20, 40])])
    ),
    "sync scheduling": lambda *_: dict(async_scheduling=False),
    "priority": lambda *_: dict(scheduling_policy="priority"),
    # vLLM refuses LoRA with a step that cannot hold every slot's drafts.
    "small steps": lambda rng, *_: dict(max_num_batched_tokens=CHUNK + rng.choice([4, 5, 9])),
    "prompt embeddings": lambda *_: dict(enable_prompt_embeds=True),
    "no prefix caching": lambda *_: dict(enable_prefix_caching=False),
    "back end": lambda rng, *_: dict(backend=rng.choice(["reference", "card"])),
}


def start(rng, stack, tiny, sdk, folder):
    """Draw until the plugin accepts it all. Gives the model, the features and the engine."""
    while True:
        model, names = tiny(rng.choice(MODELS)), rng.sample(sorted(FEATURES), rng.randint(3, 5))
        parts = [FEATURES[name](rng, tiny, model, folder) for name in names]
        overrides = {key: value for part in parts for key, value in part.pop("keys", {}).items()}
        arguments = {name: value for part in parts for name, value in part.items()}
        environ = sdk.environ | {"VLLM_QAIC_BACKEND": arguments.pop("backend", "sim")}
        print(model, environ["VLLM_QAIC_BACKEND"], arguments, overrides)
        # Blocks for less than two whole requests, so that some are preempted.
        arguments |= dict(num_gpu_blocks_override=8, disable_log_stats=False) | keys(**overrides)
        with contextlib.suppress(ConfigError):
            return model, names, stack.enter_context(engine(model, environ, **arguments))


def draw_request(rng, prefixes):
    # Repeated tokens give n-gram drafts something to find.
    tail = random_tokens(3, rng.randrange(5)) * rng.randint(0, 4) + random_tokens(
        1, rng.randrange(9)
    )
    prompt = rng.choice(prefixes)[: rng.choice([0, 15, 16, 17, 33, 40])] + tail
    way = rng.choice(
        [
            dict(temperature=0),
            dict(temperature=0, logprobs=-1),
            dict(temperature=1, top_k=3),
            dict(temperature=1, seed=rng.randrange(99), logprobs=5),
            dict(temperature=0, prompt_logprobs=2, logprobs=2),
        ]
    )
    most = min(rng.randint(1, 30), CONTEXT - len(prompt))
    return prompt, SamplingParams(max_tokens=most, ignore_eos=True, **way)


def check(result, params, oracle):
    prompt, (output,) = result.prompt_token_ids, result.outputs
    assert (output.finish_reason, len(output.token_ids)) == ("length", params.max_tokens), output
    expected = oracle_logprobs(oracle, [*prompt, *output.token_ids])
    if params.logprobs is not None:
        assert_logprobs_match(result, oracle)
    for row, entries in zip(expected, (result.prompt_logprobs or ())[1:], strict=False):
        actual = [entry.logprob for entry in entries.values()]
        np.testing.assert_allclose(actual, row[list(entries)], atol=TOLERANCE, rtol=0)
    if params.prompt_logprobs:
        assert len(result.prompt_logprobs) == len(prompt)
    if rank := 1 if params.temperature == 0 else max(params.top_k, 0):
        for row, token in zip(expected[len(prompt) - 1 :], output.token_ids, strict=False):
            assert row[token] >= np.sort(row)[-rank] - 2 * TOLERANCE


def run_traffic(rng, core, loras, oracles, seen):
    prefixes = [random_tokens(40, rng.randrange(3)) for _ in range(2)]
    waiting = [(f"{rng.random()}", *draw_request(rng, prefixes)) for _ in range(16)]
    running = {}
    while waiting or core.has_unfinished_requests():
        for _ in range(min(len(waiting), rng.choice([0, 1, 6]))):
            name, prompt, params = waiting.pop()
            at = rng.randrange(len(loras))
            priority = rng.randrange(3) * ("priority" in seen)
            given = {"prompt_token_ids": prompt}
            core.add_request(name, given, params, lora_request=loras[at], priority=priority)
            running[name] = params, oracles[at]
        if running and rng.random() < 0.05:
            core.abort_request([name := rng.choice(sorted(running))])
            del running[name]
            seen["aborts"] += 1
        for result in core.step() if core.has_unfinished_requests() else ():
            if result.finished and result.request_id in running:
                check(result, *running.pop(result.request_id))
                seen["hits"] += bool(result.num_cached_tokens)
    assert not running


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_a_random_engine_gives_transformers_answers(seed, tiny, exact_sdk, tmp_path):
    rng = random.Random(seed)
    with contextlib.ExitStack() as stack:
        model, names, llm = start(rng, stack, tiny, exact_sdk, tmp_path)
        loras = [None]
        for number in (1, 2, 3) if "lora" in names else ():
            adapted = dict(r=4, target_modules=["o_proj"])
            loras.append(make_adapter(tmp_path / str(number), model, number, **adapted))
        oracles = [adapted_oracle(model, lora) for lora in loras]
        seen = Counter(names)
        caches = llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        for _ in range(20):
            run_traffic(rng, llm.llm_engine, loras, oracles, seen)
            if seen["aborts"] and (seen["hits"] or not caches) and counter(llm, "num_preemptions"):
                return
    pytest.fail(f"The traffic never had an abort, a hit and a preemption: {seen}")
