"""qpc_path and compile_only, and engines on the card's stand-in."""

import shutil

import pytest
from vllm import EngineArgs

from tests.devices import CHUNK, CONTEXT, SLOTS, build, card
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import load_oracle, random_tokens
from vllm_qaic.errors import ConfigError, QaicCompilationComplete

PROMPTS = [random_tokens(length) for length in (1, CHUNK, CHUNK + 1, 40, 5, 2)]


def overrides(**keys):
    return dict(additional_config={"override_qaic_config": keys})


def plan(model, **arguments):
    return EngineArgs(model, skip_tokenizer_init=True, **arguments).create_engine_config().qaic_plan


@pytest.fixture
def config_only(tiny, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(f"{tiny('llama')}/config.json", tmp_path / "model")
    return str(tmp_path / "model")


@pytest.fixture
def program(tiny, store, tmp_path):
    return shutil.copytree(build(tiny("llama"), store).folder, tmp_path / "program")


def assert_generates(llm, tiny):
    oracle = load_oracle(tiny("llama"))
    for result in generate(llm, PROMPTS, max_tokens=5, logprobs=-1):
        assert_logprobs_match(result, oracle)


def test_compile_only_gives_a_program_that_needs_no_weights(tiny, config_only, tmp_path):
    with (
        pytest.raises(QaicCompilationComplete) as done,
        engine(tiny("llama"), **overrides(compile_only=True)),
    ):
        pass
    moved = shutil.copytree(done.value.folder, tmp_path / "moved")
    with engine(config_only, max_num_seqs=2, **overrides(qpc_path=moved)) as llm:
        assert_generates(llm, tiny)


def test_a_ready_program_may_have_more_shapes_than_a_default_one(sdk, tiny, config_only):
    lengths = dict(comp_ctx_lengths_prefill=[20, 40], comp_ctx_lengths_decode=[24, 48])
    sdk.configure(max_specializations=None)
    listed = overrides(compile_only=True, decode_batch_sizes=[1, 2], **lengths)
    with (
        pytest.raises(QaicCompilationComplete) as done,
        engine(tiny("llama"), sdk.environ, **listed),
    ):
        pass
    with engine(config_only, sdk.environ, **overrides(qpc_path=done.value.folder)) as llm:
        assert len(llm.llm_engine.vllm_config.qaic_plan.spec.shapes) == 13
        assert_generates(llm, tiny)


def test_a_bare_binary_is_served_at_the_shapes_that_it_describes(
    sdk, tiny, store, config_only, tmp_path
):
    built = build(tiny("llama"), store, backend=card(sdk)).folder
    binary = shutil.copy(built / "programqpc.bin", tmp_path)
    unset = dict(max_model_len=None, max_num_seqs=None, long_prefill_token_threshold=0)
    with engine(config_only, sdk.environ, **unset, **overrides(qpc_path=binary)) as llm:
        config = llm.llm_engine.vllm_config
        assert config.model_config.max_model_len == CONTEXT
        assert config.scheduler_config.max_num_seqs == SLOTS
        assert_generates(llm, tiny)
    assert sdk.held() == set()


def test_tensor_parallel_size_is_a_number_of_chips(sdk, tiny):
    with engine(tiny("llama"), sdk.environ, tensor_parallel_size=2) as llm:
        assert sdk.held() == {0, 1}
        assert_generates(llm, tiny)
    with pytest.raises(ConfigError, match="tensor_parallel_size is 2"):
        plan(tiny("llama"), tensor_parallel_size=2, additional_config={"device_group": [0]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(max_model_len=CONTEXT + 1), "a context of 64"),
        (dict(max_num_seqs=SLOTS + 1), "4 slot"),
        (dict(long_prefill_token_threshold=32), "one of 16"),
        (dict(quantization="mxfp6"), "unquantised weights"),
        (dict(kv_cache_dtype="mxint8"), "unquantised KV"),
        (dict(hf_overrides={"num_hidden_layers": 2}), "another model: it has layers=3"),
    ],
)
def test_an_engine_that_disagrees_with_its_program_is_refused(
    config_only, program, arguments, message
):
    with pytest.raises(ConfigError, match=message):
        plan(config_only, **arguments, **overrides(qpc_path=program))


def test_a_folder_that_is_not_a_whole_program_is_refused(config_only, program, monkeypatch):
    def refused(message):
        with pytest.raises(ConfigError, match=message):
            plan(config_only, **overrides(qpc_path=program))

    with monkeypatch.context() as patch:
        patch.setenv("VLLM_QAIC_BACKEND", "reference")
        refused("Set VLLM_QAIC_BACKEND=sim")
    (program / "model.onnx").write_bytes(b"x")
    refused("cut short")
    (program / "program.json").write_text('{"format_version": 99}')
    refused("newer vllm-qaic")
    (program / "program.json").write_text("{")
    refused("damaged")
    (program / "program.json").unlink()
    refused("holds neither")
