"""Drafts change how soon tokens come, and never their distribution unless that is asked for."""

import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import chisquare
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.devices import CHUNK, CONTEXT
from tests.engines import (
    ALWAYS_DRAFT,
    TINY_ENGINE,
    assert_logprobs_match,
    counter,
    engine,
    generate,
    keys,
)
from tests.families import load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from tests.heads.blocks import block_draft
from tests.heads.heads import eagle3_for
from vllm_qaic.compat import find_rejection_sample
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.spec_decode.block_proposer import BlockProposer
from vllm_qaic.features.spec_decode.head_proposer import HeadProposer
from vllm_qaic.graph.passes.sampler import DeviceSampler

DRAFTS = 3
FEW = [10, 11, 12]
# With few tokens to choose from, a random model repeats itself, and so lookups find something.
REQUESTS = [
    dict(temperature=0, logprobs=3),
    dict(temperature=0, allowed_token_ids=FEW, logprobs=2, max_tokens=None),
    dict(temperature=0, allowed_token_ids=FEW, frequency_penalty=0.4, repetition_penalty=1.2),
    dict(temperature=0, allowed_token_ids=FEW, min_tokens=9, stop_token_ids=FEW[:2]),
    dict(temperature=0, structured_outputs=StructuredOutputsParams(regex="(ab){6}[0-9]{3}(cd){4}")),
    dict(temperature=0.7, seed=1, allowed_token_ids=FEW, top_p=0.9),
    dict(temperature=0, prompt_logprobs=1, max_tokens=5),
    dict(temperature=0, max_tokens=None),
]
PROMPTS = [random_tokens(n) for n in (1, CHUNK, 3, CHUNK + 1, 9, 2 * CHUNK + 1, 20, CONTEXT - 6)]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


@pytest.fixture(scope="module")
def shaky_draft(model, tmp_path_factory):
    """The target with noise, so that runs of every length are accepted."""
    draft, folder = load_oracle(model).requires_grad_(False), tmp_path_factory.mktemp("draft")
    torch.manual_seed(0)
    draft.lm_head.weight += 0.1 * torch.randn_like(draft.lm_head.weight)
    draft.save_pretrained(folder)
    return str(folder)


def speculation(method, draft=None, **more):
    extra = {"ngram": dict(prompt_lookup_min=1, prompt_lookup_max=3), "suffix": {}}
    settings = extra.get(method, dict(model=draft)) | more
    return dict(speculative_config=dict(method=method, num_speculative_tokens=DRAFTS, **settings))


def answers(llm):
    params = [SamplingParams(**dict(max_tokens=28) | request) for request in REQUESTS]
    return generate(llm, PROMPTS, params)


def start(model, tokenizer, environ=None, **settings):
    settings |= dict(tokenizer=tokenizer, skip_tokenizer_init=False, disable_log_stats=False)
    return engine(model, environ, **settings)


@pytest.fixture(scope="module")
def plain(model, byte_tokenizer):
    with start(model, byte_tokenizer) as llm:
        return [result.outputs[0].token_ids for result in answers(llm)]


@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model"])
def test_the_output_is_that_of_plain_decoding(
    plain, model, shaky_draft, byte_tokenizer, backend, method
):
    # So few blocks that requests are preempted.
    settings = speculation(method, shaky_draft) | dict(num_gpu_blocks_override=9) | ALWAYS_DRAFT
    with start(model, byte_tokenizer, backend, **settings) as llm:
        # The second time, prefixes are cached and earlier answers are known.
        for results in (answers(llm), answers(llm)):
            assert [result.outputs[0].token_ids for result in results] == plain
            for result in results[:2]:
                assert_logprobs_match(result, load_oracle(model))
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 10 < accepted < counter(llm, "spec_decode_num_draft_tokens")


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_a_head_with_async_scheduling_gives_that_output_too(
    plain, model, byte_tokenizer, method, tmp_path, monkeypatch
):
    # A random head is never right, so its drafts are taken from the few allowed tokens.
    monkeypatch.setattr(HeadProposer, "_token", lambda _, request, at, __: FEW[len(request) % 3])
    propose = BlockProposer.propose
    monkeypatch.setattr(
        BlockProposer,
        "propose",
        lambda *args: [[FEW[token % 3] for token in drafts] for drafts in propose(*args)],
    )
    settings = speculation("eagle3", eagle3_for(model, tmp_path)) | ALWAYS_DRAFT
    if method == "dspark":
        draft = block_draft(model, tmp_path / "draft", "deepseek", DRAFTS)
        settings |= dict(speculative_config=draft.settings) | keys(
            adaptive_speculation=False, paged_kv=True
        )
    settings |= dict(num_gpu_blocks_override=9)
    with start(model, byte_tokenizer, **settings) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        for results in (answers(llm), answers(llm)):
            assert [result.outputs[0].token_ids for result in results] == plain
            assert_logprobs_match(results[1], load_oracle(model))
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 10 < accepted < counter(llm, "spec_decode_num_draft_tokens")
        assert counter(llm, "num_preemptions")


def test_a_greedy_head_keeps_its_logits_on_the_card(model, exact_sdk, tmp_path):
    settings = dict(kv_cache_dtype="mxint8", enable_lora=True)
    outputs = []
    for more in ({}, speculation("eagle3", eagle3_for(model, tmp_path))):
        with engine(model, exact_sdk.environ, **settings, **more) as llm:
            outputs.append([r.outputs[0].token_ids for r in generate(llm, PROMPTS[:4])])
            plan = llm.llm_engine.vllm_config.qaic_plan
    assert outputs[0] == outputs[1]
    assert plan.draft.spec.find(DeviceSampler) and len(plan.draft.spec.shapes) <= 10


def test_drafts_that_do_not_pay_stop(plain, model, byte_tokenizer, exact_sdk, tmp_path):
    settings = speculation("draft_model", make_checkpoint(tmp_path, seed=5))
    with start(model, byte_tokenizer, exact_sdk.environ, **settings) as llm:
        assert [result.outputs[0].token_ids for result in answers(llm)] == plain
        assert counter(llm, "spec_decode_num_drafts") < 0.2 * sum(map(len, plain))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (dict(vocab_size=300), "vocab"),
        (dict(hidden_size=32), "hidden_size=32"),
        (dict(eagle_aux_hidden_state_layer_ids=[0, 1, 9]), "the target has 3"),
    ],
)
def test_a_head_for_another_target_is_refused(model, tmp_path, fields, words):
    settings = speculation("eagle3", eagle3_for(model, tmp_path))
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(ConfigError, match=words):
        EngineArgs(model, **settings, **TINY_ENGINE).create_engine_config()


def test_a_perfect_draft_shares_the_chip_and_the_metrics_are_true(model, exact_sdk):
    settings = speculation("draft_model", model) | dict(disable_log_stats=False)
    environ = exact_sdk.environ | {"VLLM_QAIC_SPEC_DRAFT_NUM_CORES": "6"}
    with engine(model, environ, **settings, **ALWAYS_DRAFT) as llm:
        before = len(exact_sdk.events())
        generate(llm, [random_tokens(CHUNK + 2)], max_tokens=1 + 5 * (DRAFTS + 1) + 1)
        names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
        assert [counter(llm, f"spec_decode_{name}") for name in names] == [5, 15, 15]
        runs = Counter(tuple(run["shapes"]["input_ids"]) for run in exact_sdk.events()[before:])
        # Each model has two chunks of prompt. The last token has no room for a draft.
        assert runs == {(1, CHUNK): 4, (1, DRAFTS + 1): 5, (1, 1): 2 + 4 * (DRAFTS + 1) + 1}
        backends = llm.llm_engine.vllm_config.qaic_backends.values()
        assert [backend.target.cores for backend in backends] == [10, 6]
        assert exact_sdk.held() == {0}
    own_chip = dict(additional_config={"draft_override_qaic_config": {"device_group": [2]}})
    with engine(model, exact_sdk.environ, **settings, **own_chip):
        assert exact_sdk.held() == {0, 2}


SAMPLED = dict(draft_sample_method="probabilistic")


@pytest.fixture(params=["vLLM", "NumPy"])
def rejection_sample(request, monkeypatch):
    """Later releases lack vLLM's function, and the worker then calls the NumPy ones directly."""
    if request.param == "NumPy":
        monkeypatch.setattr(
            "vllm_qaic.features.spec_decode.rejection_sampler.find_rejection_sample", lambda: None
        )
    elif find_rejection_sample() is None:
        pytest.skip("this vLLM has no rejection_sample")


def assert_the_targets_distribution(llm, model, penalty=0.0):
    """Of the first two tokens, of which the second is drafted. Returns the rate of acceptance."""
    prompt, count, oracle = [5, 6], 1200, load_oracle(model)

    def chances(*output):
        logits = oracle_logprobs(oracle, [*prompt, *output])[-1].astype(float)
        logits[list(output)] -= penalty
        top = np.argsort(-logits)[:3]
        return dict(zip(top.tolist(), softmax(logits[top] / 0.8), strict=True))

    pairs = {(a, b): p * q for a, p in chances().items() for b, q in chances(a).items()}
    params = dict(temperature=0.8, top_k=3, presence_penalty=penalty, n=count, max_tokens=3)
    (result,) = generate(llm, [prompt], **params)
    drawn = Counter(tuple(output.token_ids[:2]) for output in result.outputs)
    assert set(drawn) <= set(pairs)
    assert chisquare([drawn[pair] for pair in pairs], [count * p for p in pairs.values()])[1] > 1e-3
    return counter(llm, "spec_decode_num_accepted_tokens") / count


def test_a_bad_draft_leaves_the_distribution_alone(model, shaky_draft):
    settings = speculation("draft_model", shaky_draft) | ALWAYS_DRAFT
    with engine(model, **settings, disable_log_stats=False) as llm:
        assert 0.05 < assert_the_targets_distribution(llm, model) < 0.6


def test_sampled_drafts_leave_the_distribution_alone(
    plain, model, shaky_draft, byte_tokenizer, rejection_sample
):
    settings = speculation("draft_model", shaky_draft, **SAMPLED) | ALWAYS_DRAFT
    with start(model, byte_tokenizer, **settings) as llm:
        # A reward for repeating a token, of which the draft model knows nothing.
        assert 0.1 < assert_the_targets_distribution(llm, model, penalty=-2.0) < 0.9
        # Greedy and seeded requests get the very tokens of plain decoding.
        assert [result.outputs[0].token_ids for result in answers(llm)] == plain
        params = dict(temperature=1, top_p=0.9, repetition_penalty=1.3, max_tokens=20, logprobs=3)
        for result in generate(llm, PROMPTS[:4], **params):
            assert_logprobs_match(result, load_oracle(model))
        grammar = StructuredOutputsParams(regex="[a-z]{9}")
        (result,) = generate(llm, [[5]], SamplingParams(structured_outputs=grammar))
        assert re.fullmatch("[a-z]{9}", result.outputs[0].text)


def test_sampled_drafts_of_the_model_itself_are_accepted(model):
    settings = speculation("draft_model", model, **SAMPLED) | ALWAYS_DRAFT
    with engine(model, **settings, disable_log_stats=False) as llm:
        for seed in (None, 3):
            generate(llm, PROMPTS[:4], temperature=1.5, top_k=20, seed=seed, max_tokens=30)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert accepted > 0.97 * counter(llm, "spec_decode_num_draft_tokens")


def test_synthetic_rates_decide_acceptance(model, shaky_draft, byte_tokenizer, rejection_sample):
    rates = [0.9, 0.45, 0.45]
    synthetic = dict(rejection_sample_method="synthetic", synthetic_acceptance_rates=rates)
    settings = speculation("draft_model", shaky_draft, **synthetic)
    with start(model, byte_tokenizer, **settings) as llm:
        for temperature in (0, 1):
            results = generate(llm, [[5]] * 8, temperature=temperature, max_tokens=60, logprobs=2)
            assert_logprobs_match(results[0], load_oracle(model))
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        accepted = next(metric.values for metric in llm.get_metrics() if metric.name == name)
        drafts = counter(llm, "spec_decode_num_drafts")
        assert np.divide(accepted, drafts) == pytest.approx(rates, abs=0.1)

        seeded = [generate(llm, [[5]], temperature=1, seed=2, max_tokens=12) for _ in range(2)]
        assert len({tuple(result.outputs[0].token_ids) for (result,) in seeded}) == 1
        # No rate makes it accept a token that the request forbids.
        results = answers(llm)
        assert set(results[1].outputs[0].token_ids) <= set(FEW)
        text = llm.get_tokenizer().decode(results[4].outputs[0].token_ids, skip_special_tokens=True)
        assert re.fullmatch("(ab){6}[0-9]{3}(cd){4}", text)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(method="eagle"), "for eagle a name in `model`"),
        (dict(method="mtp", revision="v2"), "revision"),
        (dict(method="medusa", model="a/b"), "'medusa' is not supported"),
        (dict(method="ngram", rejection_sample_method="block"), "rejection_sample_method"),
        (dict(method="ngram", **SAMPLED), "draft_sample_method"),
        (dict(method="ngram", num_speculative_tokens=CHUNK), "below the prefill chunk"),
    ],
)
def test_a_bad_setting_is_named(model, settings, words):
    args = EngineArgs(
        model, speculative_config=dict(num_speculative_tokens=2) | settings, **TINY_ENGINE
    )
    with pytest.raises(ConfigError, match=words):
        args.create_engine_config()


def test_a_draft_with_another_vocabulary_is_refused(model, tmp_path):
    settings = speculation("draft_model", make_checkpoint(tmp_path, vocab_size=300))
    with pytest.raises(ValueError, match="vocabulary"):
        EngineArgs(model, **settings, **TINY_ENGINE).create_engine_config()
