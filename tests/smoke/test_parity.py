"""One case for each feature that touches vLLM's scheduler, against transformers."""

import re

import numpy as np
import pytest
from transformers import BertTokenizer
from transformers.models.granitemoehybrid import modeling_granitemoehybrid
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import StructuredOutputsParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.adapters import adapted_oracle, make_adapter
from tests.devices import CHUNK, CONTEXT
from tests.engines import ALWAYS_DRAFT, assert_logprobs_match, counter, engine, generate
from tests.families import TOLERANCE, load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from tests.models import vision
from vllm_qaic.errors import UnsupportedError


def assert_greedy_parity(result, oracle):
    assert_logprobs_match(result, oracle)
    prompt, output = result.prompt_token_ids, list(result.outputs[0].token_ids)
    rows = oracle_logprobs(oracle, prompt + output)[len(prompt) - 1 : -1]
    assert output == rows.argmax(-1).tolist()


def test_a_batch_of_unequal_prompts(llm, oracle):
    prompts = [random_tokens(length) for length in (1, CHUNK - 1, CHUNK, 2 * CHUNK + 1, 5)]
    for result in generate(llm, prompts, max_tokens=6, logprobs=-1):
        assert len(result.outputs[0].token_ids) == 6
        assert_greedy_parity(result, oracle)


def test_a_prefix_hit(llm, oracle):
    prefix = random_tokens(33, seed=1)
    for last, cached in ((4, 0), (5, 32)):
        (result,) = generate(llm, [[*prefix, last]], max_tokens=3, logprobs=-1)
        assert result.num_cached_tokens == cached
        assert_greedy_parity(result, oracle)


def test_prompt_logprobs(llm, oracle):
    prompts = [random_tokens(length, seed=2) for length in (1, 2, 2 * CHUNK + 3)]
    for result in generate(llm, prompts, max_tokens=1, prompt_logprobs=2):
        prompt, (first, *scored) = result.prompt_token_ids, result.prompt_logprobs
        assert first is None
        rows = oracle_logprobs(oracle, prompt)[:-1]
        for token, row, entries in zip(prompt[1:], rows, scored, strict=True):
            assert set(entries) == {token, *np.argsort(-row)[:2].tolist()}
            actual = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(actual, row[list(entries)], atol=TOLERANCE, rtol=0)


def test_preempted_requests_resume(llm, oracle):
    prompts = [random_tokens(length, seed=3) for length in (20, 25, 30, 14)]
    before = counter(llm, "num_preemptions")
    for result in generate(llm, prompts, max_tokens=None, logprobs=3):
        assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == CONTEXT
        assert_greedy_parity(result, oracle)
    assert counter(llm, "num_preemptions") > before


def test_structured_output_beside_a_free_request(llm, oracle):
    pattern = "[a-f]{3}-[0-9]{4}"
    bound = SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(regex=pattern))
    free = SamplingParams(temperature=0, ignore_eos=True, max_tokens=24, logprobs=3)
    results = generate(llm, [random_tokens(20, seed=4), [5, 6]], [free, bound])
    assert_greedy_parity(results[0], oracle)
    assert re.fullmatch(pattern, results[1].outputs[0].text)


def test_the_flags_for_mxfp6_and_mxint8(model, oracle):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = parser.parse_args(["--quantization", "mxfp6", "--kv-cache-dtype", "mxint8"])
    prompt = random_tokens(CHUNK + 4, seed=5)
    with engine(model, quantization=flags.quantization, kv_cache_dtype=flags.kv_cache_dtype) as llm:
        spec = llm.llm_engine.vllm_config.qaic_plan.spec
        (result,) = generate(llm, [prompt], max_tokens=1, logprobs=-1)
    assert spec.formats.mxfp6 and spec.formats.mxint8_kv
    (entries,) = result.outputs[0].logprobs
    actual = np.array([entry.logprob for entry in entries.values()])
    expected = oracle_logprobs(oracle, prompt)[-1, list(entries)]
    # Rounded, and still the same model.
    assert np.abs(actual - expected).max() > TOLERANCE
    assert np.corrcoef(actual, expected)[0, 1] > 0.9


@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model"])
def test_speculation_with_adapters_and_a_grammar(model, byte_tokenizer, tmp_path, method):
    more = {"ngram": dict(prompt_lookup_max=1), "draft_model": dict(model=model)}.get(method, {})
    settings = dict(tokenizer=byte_tokenizer, skip_tokenizer_init=False, disable_log_stats=False)
    settings["speculative_config"] = dict(method=method, num_speculative_tokens=3, **more)
    pattern, lora = "(ab){5}[0-9]{2}", make_adapter(tmp_path, model)
    bound = SamplingParams(seed=0, structured_outputs=StructuredOutputsParams(regex=pattern))
    free = SamplingParams(temperature=0, ignore_eos=True, max_tokens=None, logprobs=3)
    with engine(model, enable_lora=True, **settings | ALWAYS_DRAFT) as llm:
        for _ in range(2):
            prompts, loras = [random_tokens(17), random_tokens(33), [5]], [lora, None, lora]
            *results, last = generate(llm, prompts, [free, free, bound], loras=loras)
            assert re.fullmatch(pattern, last.outputs[0].text)
            for result, used in zip(results, loras, strict=False):
                assert_greedy_parity(result, adapted_oracle(model, used))
        assert counter(llm, "spec_decode_num_accepted_tokens") > 0


def test_a_prompts_entry_outlasts_a_sleep(model, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_qaic.features.kv_transfer.stores.SHARED_MEMORY", tmp_path)
    transfer = dict(kv_connector="QaicConnector", kv_role="kv_both")
    with engine(model, kv_transfer_config=transfer, enable_sleep_mode=True) as llm:
        for cached in (0, 19):
            (result,) = generate(llm, [random_tokens(20)], max_tokens=3, logprobs=-1)
            assert result.num_cached_tokens == cached
            assert_greedy_parity(result, oracle)
            llm.sleep()
            llm.wake_up()


def test_a_scored_pair_keeps_its_token_types(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    model = make_checkpoint(tmp_path, "bert", task="classify", num_labels=1)
    pair = tokenizer("a b c", "d e f a", return_tensors="pt")
    with engine(model, skip_tokenizer_init=False) as llm:
        (result,) = llm.score("a b c", "d e f a", use_tqdm=False)
    expected = load_oracle(model, "classify")(**pair).logits.sigmoid().item()
    assert result.outputs.score == pytest.approx(expected, abs=1e-4)


def test_a_hybrid_with_a_prefix_hit(tiny):
    if not hasattr(modeling_granitemoehybrid, "mamba2_chunk_scan"):
        with pytest.raises(UnsupportedError, match="transformers"), engine(tiny("granite-4-h")):
            pass
        pytest.skip("This transformers is too old for hybrids, and the engine says so.")
    with engine(tiny("granite-4-h")) as llm:
        for last, cached in ((4, 0), (5, CHUNK)):
            (result,) = generate(llm, [[*random_tokens(20), last]], max_tokens=3, logprobs=-1)
            assert result.num_cached_tokens == cached
            assert_greedy_parity(result, load_oracle(tiny("granite-4-h")))


def test_an_image_with_a_prefix_hit(tmp_path, byte_tokenizer):
    model = vision.make_vision_model(tmp_path, "idefics3", byte_tokenizer)
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=5, allowed_token_ids=[5, 6])
    with engine(model, skip_tokenizer_init=False, max_model_len=128) as llm:
        for question in (" What is this a picture of?", " What is this a picture of, then?"):
            given = vision.prompt("idefics3", vision.picture(20, 40), question)
            vision.Oracle(model).check(given, llm.generate(given, params)[0])
