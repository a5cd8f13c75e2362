"""qpc_path and compile_only, and engines on the card's stand-in."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.config import LoadConfig

from tests.devices import CHUNK, CONTEXT, SLOTS, build, card
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import load_oracle, make_checkpoint, random_tokens
from vllm_qaic.checkpoints.same_weights import require_same_weights
from vllm_qaic.errors import ConfigError, QaicCompilationComplete
from vllm_qaic.program.description import read_description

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


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(rope_theta=500.0), "rope_theta=10000.0"),
        (dict(rope_scaling=dict(rope_type="linear", factor=2.0)), "factor"),
        (dict(rms_norm_eps=0.1), "rms_norm_eps"),
        (dict(hidden_act="gelu"), "hidden_act='silu'"),
    ],
)
def test_a_config_of_the_same_sizes_is_still_another_model(config_only, program, changes, named):
    with pytest.raises(ConfigError, match=f"another model.*{named}"):
        plan(config_only, hf_overrides=changes, **overrides(qpc_path=program))


def test_another_family_or_other_weights_are_refused(tiny, config_only, program, tmp_path):
    ready = overrides(qpc_path=program)
    with pytest.raises(ConfigError, match="model_type='llama'"):
        plan(tiny("mistral"), **ready)
    with pytest.raises(ConfigError, match=r"other weights than .*model.safetensors"):
        plan(make_checkpoint(tmp_path / "tuned", seed=1), **ready)
    part = Path(make_checkpoint(tmp_path / "part", seed=1, shard="50KB"))
    max(part.glob("*.safetensors")).unlink()
    with pytest.raises(ConfigError, match=r"other weights than .*model-00001"):
        plan(str(part), **ready)
    # Neither a copy's path nor these fields change the model.
    copied = shutil.copytree(tiny("llama"), tmp_path / "copy")
    plan(str(copied), hf_overrides=dict(eos_token_id=5, use_cache=False), **ready)


def test_weights_on_the_hub_are_compared_with_no_download(program, config_only):
    model = mock.Mock(model="an/author", model_weights="", revision=None, hf_token=None)
    config = mock.Mock(load_config=LoadConfig())
    compiled = read_description(program).weights

    def check(digest):
        listed = mock.Mock(siblings=[mock.Mock(lfs=None), mock.Mock(lfs=mock.Mock(sha256=digest))])
        with mock.patch("huggingface_hub.model_info", return_value=listed):
            require_same_weights(program, compiled, config, model)

    check(compiled[0])
    with pytest.raises(ConfigError, match="those of an/author"):
        check("0" * 64)


@pytest.mark.parametrize("fault", ["damaged", "replaced"])
def test_waking_checks_the_program_as_a_start_does(
    tiny, store, config_only, program, tmp_path, fault
):
    other = build(make_checkpoint(tmp_path / "tuned", seed=1), store).folder
    intact = shutil.copytree(program, tmp_path / "intact")
    with engine(config_only, enable_sleep_mode=True, **overrides(qpc_path=program)) as llm:
        llm.sleep()
        if fault == "damaged":
            data = bytearray((file := program / "model_0.onnx.data").read_bytes())
            data[len(data) // 2] ^= 64
            file.write_bytes(data)
        else:
            shutil.copytree(other, program, dirs_exist_ok=True)
        with pytest.raises(Exception, match=r"qpc_path: .* changed"):
            llm.wake_up()
        shutil.copytree(intact, program, dirs_exist_ok=True)
        llm.wake_up()
        assert_generates(llm, tiny)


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
