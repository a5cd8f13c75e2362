"""A latent cache beside the other features, and a hand-off between unlike copies of KV heads."""

import json
import shutil

import pytest
from transformers import DeepseekV3Config
from vllm import EngineArgs

from tests.adapters import adapted_oracle, make_adapter
from tests.engine.test_disaggregation import consume, keys, pair, role, was_transferred
from tests.engines import (
    ALWAYS_DRAFT,
    TINY_ENGINE,
    assert_logprobs_match,
    counter,
    engine,
    generate,
)
from tests.families import load_oracle, random_tokens
from tests.services import free_port
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.kv_transfer.stores import SHARED_MEMORY
from vllm_qaic.graph.passes.kv_heads import KVCopies

TARGETS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
PROMPTS = [random_tokens(length) for length in (17, 40)]


def test_kimi_with_prefix_caching_speculation_lora_and_sleep(tiny, tmp_path, monkeypatch):
    model = tiny("deepseek-v3")
    lora = make_adapter(tmp_path / "lora", model, r=4, target_modules=TARGETS)
    absorbed = make_adapter(tmp_path / "absorbed", model, 2, r=4, target_modules=["kv_b_proj"])
    oracles = [adapted_oracle(model, used) for used in (lora, None)]
    kimi = shutil.copytree(model, tmp_path / "kimi")
    config = json.loads((kimi / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (kimi / "config.json").write_text(json.dumps(config))
    # vLLM writes Kimi's type into this class. This puts it back afterwards.
    monkeypatch.setattr(DeepseekV3Config, "model_type", "deepseek_v3")
    features = dict(enable_lora=True, enable_sleep_mode=True, enable_prefix_caching=True)
    features["speculative_config"] = dict(model=str(kimi), num_speculative_tokens=2)
    with engine(str(kimi), disable_log_stats=False, **features, **ALWAYS_DRAFT) as llm:
        for is_cached in (False, True, False):
            results = generate(llm, [PROMPTS[1]] * 2, loras=[lora, None], max_tokens=8, logprobs=5)
            for result, oracle in zip(results, oracles, strict=True):
                assert bool(result.num_cached_tokens) == is_cached
                assert_logprobs_match(result, oracle)
            if is_cached:
                llm.sleep()
                llm.wake_up()
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens")
        with pytest.raises(Exception, match="kv_b_proj"):
            generate(llm, PROMPTS[:1], loras=absorbed)


def test_lora_on_the_absorbed_projection_is_refused(tiny):
    settings = TINY_ENGINE | dict(enable_lora=True, lora_target_modules=["kv_b_proj"])
    with pytest.raises(ConfigError, match="kv_b_proj"):
        EngineArgs(tiny("deepseek-v3"), **settings).create_engine_config()


@pytest.mark.parametrize("name", ["sim", "card"])
def test_a_latent_is_handed_off_and_serves_as_a_prefix(name, tiny, exact_sdk):
    model = tiny("deepseek-v3")
    oracle, environ = load_oracle(model), exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}
    with pair(model, environ, enable_prefix_caching=True) as (producer, consumer, _):
        generate(producer, PROMPTS, max_tokens=1)
        for result in consume(consumer, PROMPTS):
            assert was_transferred(result)
            assert_logprobs_match(result, oracle)
        for result in consume(consumer, [[*PROMPTS[1], n] for n in (7, 8, 9)], promised=False):
            assert result.num_cached_tokens
            assert_logprobs_match(result, oracle)


def test_engines_with_other_copies_of_kv_heads_give_the_right_answer(tiny, exact_sdk):
    model, port = tiny("gpt-bigcode"), free_port()
    environ = exact_sdk.environ | {"VLLM_QAIC_BACKEND": "card"}
    producing = role("kv_producer", port, store="shm") | keys(num_devices=2)
    consuming = role("kv_consumer", port, store="shm", wait_seconds=20)
    try:
        with (
            engine(model, environ, **producing) as producer,
            engine(model, environ, **consuming) as consumer,
        ):
            plans = (llm.llm_engine.vllm_config.qaic_plan for llm in (producer, consumer))
            assert [plan.spec.find(KVCopies) for plan in plans] == [KVCopies(2), None]
            generate(producer, PROMPTS, max_tokens=1)
            for result in consume(consumer, PROMPTS):
                assert was_transferred(result)
                assert_logprobs_match(result, load_oracle(model))
    finally:
        for folder in SHARED_MEMORY.glob(f"vllm-qaic-*-{port}"):
            shutil.rmtree(folder)
