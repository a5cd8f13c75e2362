"""What becomes of engine arguments."""

import shutil

import pytest
from transformers import LlamaConfig
from vllm import EngineArgs

from tests import stand_in
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import load_oracle, random_tokens
from vllm_qaic.backends import sim
from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError


def plan(model, **arguments):
    config = EngineArgs(str(model), skip_tokenizer_init=True, **arguments).create_engine_config()
    assert config.model_config.max_model_len == config.qaic_plan.spec.ctx_len
    return config.qaic_plan


def overrides(**keys):
    return dict(additional_config={"override_qaic_config": keys})


def test_no_flags_give_a_small_batch_and_the_models_context(tiny):
    spec = plan(tiny("llama")).spec
    assert (spec.ctx_len, spec.slots) == (128, 16)
    assert {shape.grid for shape in spec.shapes} == {
        (1, 128),
        (1, 64),
        *((2**n, 1) for n in range(5)),
    }


def test_the_vendors_arguments_reach_the_program(tiny):
    spec = plan(
        tiny("llama"),
        quantization="mxfp6",
        kv_cache_dtype="mxint8",
        max_model_len=100,
        max_num_seqs=3,
        long_prefill_token_threshold=64,
        enforce_eager=True,
        gpu_memory_utilization=1.0,
        **overrides(prefill_seq_len="32", num_cores=8),
    ).spec
    assert (spec.ctx_len, spec.chunk, spec.slots) == (100, 32, 3)
    assert spec.formats.mxfp6 and spec.formats.mxint8_kv


@pytest.mark.parametrize(
    "chunk", [dict(long_prefill_token_threshold=128), overrides(prefill_seq_len=128)]
)
def test_a_chunk_above_the_context_is_lowered(tiny, chunk, logged):
    assert plan(tiny("llama"), max_model_len=64, **chunk).spec.chunk == 64
    assert "The prefill chunk of 128 is lowered to max_model_len=64." in logged()


def test_a_default_context_shrinks_to_fit_and_a_given_one_is_refused(tiny, monkeypatch):
    # The weights are 0.57 MB, and a token of KV is 768 bytes.
    monkeypatch.setattr(sim, "host_memory", lambda: DeviceMemory(5_000_000, 0))
    long = dict(hf_overrides={"max_position_embeddings": 8192})
    assert plan(tiny("llama"), **long).spec.ctx_len == 256
    with pytest.raises(ConfigError, match="Set max_model_len=256 or max_num_seqs=4"):
        plan(tiny("llama"), max_model_len=1024, **long)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (overrides(num_core=4), ConfigError, "num_cores"),
        (overrides(ctx_len=77), ConfigError, "max_model_len"),
        (dict(max_num_seqs=5000, max_num_batched_tokens=5000), ConfigError, "limit"),
        (dict(enable_prompt_embeds=True, runner="pooling"), UnsupportedError, "prompt_embeds"),
        (dict(logits_processors=["no.such:Class"]), ConfigError, "logits_processors"),
        (dict(logits_processors=["no_colon"]), ConfigError, "module:Class"),
        (dict(pipeline_parallel_size=4), ConfigError, "pipeline_parallel_size.* 3 layer"),
        (dict(pipeline_parallel_size=0), ConfigError, "pipeline_parallel_size"),
        (dict(pipeline_parallel_size=2) | overrides(stages=3), ConfigError, "disagree"),
        (dict(pipeline_parallel_size=2) | overrides(num_devices=3), ConfigError, "evenly"),
        (
            dict(pipeline_parallel_size=2, tensor_parallel_size=2) | overrides(num_devices=2),
            ConfigError,
            "x pipeline_parallel_size is 4",
        ),
        (dict(pipeline_parallel_size=2, runner="pooling"), UnsupportedError, "pooling of texts"),
        (dict(enable_expert_parallel=True), ConfigError, "no experts"),
        (
            dict(enable_expert_parallel=True, pipeline_parallel_size=2, tensor_parallel_size=2),
            ConfigError,
            "a stage of its own",
        ),
        (dict(load_format="tensorizer"), UnsupportedError, "load_format"),
        (dict(quantization="gguf"), UnsupportedError, "mxfp6"),
        (overrides(pooling_method="cls"), ConfigError, "pooling"),
        (dict(kv_cache_memory_bytes=1000), ConfigError, "kv_cache_memory_bytes"),
        (dict(hf_overrides={"is_causal": False}), UnsupportedError, "is_causal"),
    ],
)
def test_a_bad_setting_is_named(tiny, arguments, error, message):
    with pytest.raises(error, match=message):
        plan(tiny("llama"), **arguments)


@pytest.mark.parametrize(
    ("arguments", "chips", "stages"),
    [
        (dict(pipeline_parallel_size=2), 2, 2),
        (dict(pipeline_parallel_size=2, tensor_parallel_size=2), 4, 2),
        (dict(pipeline_parallel_size=2) | overrides(num_devices=4), 4, 2),
        (dict(enable_expert_parallel=True), 1, 1),
        (dict(enable_expert_parallel=True, tensor_parallel_size=2), 2, 2),
        (dict(enable_expert_parallel=True, tensor_parallel_size=2) | overrides(mdts_mos=1), 2, 1),
    ],
)
def test_parallelism_is_chips_and_stages_of_one_worker(tiny, monkeypatch, arguments, chips, stages):
    monkeypatch.setenv("VLLM_QAIC_BACKEND", "timed")
    given = EngineArgs(str(tiny("mixtral")), skip_tokenizer_init=True, **arguments)
    config = given.create_engine_config()
    assert config.parallel_config.world_size == 1
    assert config.qaic_backends["main"].chips == chips
    assert config.qaic_plan.main.config.compiler.stages == stages


def test_a_folder_with_no_weights_is_named(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        plan(tmp_path)
    with pytest.raises(CheckpointError, match="not a folder"):
        plan(tmp_path / "absent")


def test_mistrals_own_files_beside_the_checkpoint_are_passed_over(tiny, tmp_path):
    shutil.copytree(tiny("mistral"), tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text('{"dim": 64, "n_layers": 1, "n_heads": 4}')
    assert plan(tmp_path).main.model.size.layers == 3


def test_the_log_gives_the_real_context_and_how_to_raise_it(tiny, logged):
    plan(tiny("llama"), hf_overrides={"max_position_embeddings": 8192})
    (line,) = (line for line in logged() if "max model len" in line)
    assert line.startswith("Using max model len 4096") and "--max-model-len" in line


@pytest.mark.parametrize("family", ["qwen3.5", "granite-4-h"])
def test_a_hybrid_starts_on_an_sdk_with_no_prefix_caching(tiny, tmp_path, family):
    sdk = stand_in.install(tmp_path, "1.21.6")
    sdk.configure(exact_state=True)
    with sdk.activate(), engine(tiny(family), sdk.environ) as llm:
        assert not llm.llm_engine.vllm_config.cache_config.enable_prefix_caching
        (result,) = generate(llm, [random_tokens(20)], max_tokens=3, logprobs=-1)
    assert_logprobs_match(result, load_oracle(tiny(family)))
