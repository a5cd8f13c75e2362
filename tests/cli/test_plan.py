import json
import subprocess
from argparse import Namespace

import pytest
from transformers import LlamaConfig

from tests.families import tiny_config
from vllm_qaic.cli.engine_flags import engine_arguments
from vllm_qaic.errors import explain

LLAMA_3_8B_PARAMETERS = 8_030_261_248
# Keys and values, 32 layers, 8 heads of 128, in fp16.
KV_BYTES_A_TOKEN = 2 * 32 * 8 * 128 * 2
HUGE = ("--max-model-len", 131072, "--max-num-seqs", 64)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-3-8b")
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    ).save_pretrained(folder)
    return folder


def test_too_large_is_refused_with_sizes_and_a_setting_that_fits(command, llama):
    result = command("plan", llama, *HUGE, "--json")
    plan = result.json
    assert (result.code, plan["fits"], plan["chips"]) == (1, False, 1)
    assert plan["bytes_per_chip"]["weights"] == 2 * LLAMA_3_8B_PARAMETERS
    assert plan["bytes_per_chip"]["kv_cache"] == KV_BYTES_A_TOKEN * 131072 * 64
    context = plan["largest_max_model_len"]
    assert f"Set max_model_len={context}" in plan["problem"]

    fitting = command("plan", llama, "--max-model-len", context, "--max-num-seqs", 64)
    assert fitting.code == 0
    assert "An estimate" in fitting.out
    assert command("plan", llama, "--max-model-len", context + 128, "--max-num-seqs", 64).code == 1


def test_defaults_are_the_engines_and_no_model_is_inspected(command, llama, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: pytest.fail("started a process"))
    plan = command("plan", llama, "--json").json
    assert (plan["max_model_len"], plan["max_num_seqs"], plan["fits"]) == (4096, 16, True)
    # Every weight but the embedding table and the norms, less what the chip's 144 MiB may keep.
    read = 2 * (LLAMA_3_8B_PARAMETERS - 128256 * 4096 - 65 * 4096) - 144 * 2**20
    expected = {"each_sequence": 137e9 / read, "full_batch": 16 * 137e9 / read}
    assert plan["estimated_tokens_per_second"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("flags", "chips"),
    [
        (["--card", "ultra"], 4),
        (["--card", "080-ultra"], 4),
        (["--card", "ultra", "-tp", 1], 1),
        (["-tp", 2], 2),
    ],
)
def test_chips_share_the_model(command, llama, flags, chips):
    plan = command("plan", llama, *flags, "--json").json
    assert plan["chips"] == chips
    assert plan["bytes_per_chip"]["weights"] == 2 * LLAMA_3_8B_PARAMETERS // chips


def test_quantisation_makes_room_on_a_standard_card(command, llama):
    flags = ("plan", llama, "--card", "standard", "--max-model-len", 4096, "--json")
    assert command(*flags).code == 1
    plan = command(*flags, "--quantization", "mxfp6", "--kv-cache-dtype", "mxint8").json
    assert plan["fits"]
    assert plan["bytes_per_chip"]["kv_cache"] == KV_BYTES_A_TOKEN * 4096 * 16 * 33 // 64


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--max-model-len", 10**6], "max_model_len"),
        (["--max-num-seqs", 0], "max_num_seqs"),
        (["--card=080-ultra", "--additional-config.override_qaic_config.num_cores=9"], "has 8"),
        (["--additional-config", '{"device_grop": [0]}'], "device_group"),
    ],
)
def test_a_bad_setting_is_one_message(command, llama, flags, words):
    result = command("plan", llama, *flags, "--json")
    assert (result.code, result.out) == (2, "")
    assert words in result.err.partition("vllm-qaic: ")[2]
    assert "Traceback" not in result.err


@pytest.fixture
def config_only(tmp_path):
    def make(family, architecture, task="generate", **changes):
        folder = tmp_path / architecture
        tiny_config(family, task, architectures=[architecture], **changes).save_pretrained(folder)
        return folder

    return make


def qaic(**overrides):
    return {"additional_config": {"override_qaic_config": overrides}}


@pytest.mark.parametrize(
    "settings",
    [
        dict(max_num_seqs=8, max_num_batched_tokens=4),
        dict(pipeline_parallel_size=4),
        dict(hf_overrides={"is_causal": False}),
        qaic(stages=2),
        qaic(compiler_args="-aic-binary-dir=x"),
        qaic(prefill_only=True)
        | dict(kv_transfer_config={"kv_connector": "QaicConnector", "kv_role": "kv_consumer"}),
    ],
    ids=lambda settings: str(settings)[-40:],
)
def test_a_refusal_is_the_engines_own(command, tiny, sdk, monkeypatch, settings):
    flags = [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in settings.items()]
    result = command("plan", tiny("llama"), *flags)
    for name, value in sdk.environ.items():
        monkeypatch.setenv(name, value)
    arguments = engine_arguments(Namespace(model=tiny("llama"), engine_flags=flags))
    with pytest.raises(ValueError) as refused:
        arguments.create_engine_config()
    assert result.code == 2 and explain(refused.value) in result.err


def test_a_model_that_fails_its_trial_is_refused(command, config_only):
    result = command("plan", config_only("falcon", "FalconForCausalLM", alibi=True))
    assert result.code == 2 and "a trial with a tiny model of it failed" in result.err


def test_the_largest_context_is_one_that_the_engine_takes(command, config_only):
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)
    model = config_only("llama", "LlamaForCausalLM", rope_parameters=rope)
    plan = command("plan", model, "--max-model-len", 64, "--json").json
    assert plan["largest_max_model_len"] == 128


def test_a_pooling_model_is_planned(command, config_only):
    model = config_only(
        "bert", "BertForSequenceClassification", "classify", max_position_embeddings=2**16
    )
    plan = command("plan", model, "--json").json
    assert (plan["runner"], plan["fits"], plan["max_model_len"]) == ("pooling", True, 4096)
    assert plan["bytes_per_chip"]["kv_cache"] == 0 and plan["estimated_tokens_per_second"] is None
    # Three copies of the scores of 4 heads, in fp16.
    room = plan["bytes_per_chip"]["usable"] - plan["bytes_per_chip"]["weights"]
    longest = plan["largest_max_model_len"]
    assert longest == int((room / (3 * 4 * 2)) ** 0.5)
    assert command("plan", model, "--max-model-len", longest).code == 0
    refused = command("plan", model, "--max-model-len", longest + 1)
    assert refused.code == 1 and "does not fit" in refused.out


def test_every_limit_on_concurrency_is_shown(command, llama):
    flags = ("plan", llama, "--max-num-batched-tokens", 512)
    plan = command(*flags, "--json").json
    # A sequence takes half a GiB. The card has 13.17 GiB, and the pool a quarter of its host.
    limits = dict(max_num_seqs=16, card_memory=26, host_memory=16, max_num_batched_tokens=512)
    assert (plan["concurrency_limits"], plan["concurrent_sequences"]) == (limits, 16)
    assert "16 by a prefix cache of 8.00 GiB on the host, if that has 32.00" in command(*flags).out
    for more, sequences in (
        ("--no-enable-prefix-caching", 16),
        (f"--kv-cache-memory-bytes={2**32}", 8),
        (f"--kv-cache-memory-bytes={2**42}", 16),
        ("--num-gpu-blocks-override=513", 2),
        ("--num-gpu-blocks-override=9", 0),
    ):
        result = command(*flags, more, "--json")
        assert (result.json["concurrent_sequences"], result.code) == (sequences, not sequences)


def test_a_draft_model_takes_its_share(command, llama):
    draft = json.dumps(dict(method="draft_model", model=str(llama), num_speculative_tokens=3))
    flags = ("plan", llama, "--speculative-config", draft, "--json")
    assert "For the draft model" in command(*flags).json["problem"]
    plan = command(*flags, "--card", "ultra").json
    assert plan["bytes_per_chip"]["weights"] == 2 * 2 * LLAMA_3_8B_PARAMETERS // 4
    alone = command("plan", llama, "--card", "ultra", "--json").json
    speeds = [each["estimated_tokens_per_second"]["each_sequence"] for each in (plan, alone)]
    assert speeds[0] == pytest.approx(4 * speeds[1], rel=1e-3)


def test_a_model_that_fits_on_the_chip_is_bound_by_arithmetic(command, config_only):
    plan = command("plan", config_only("mixtral", "MixtralForCausalLM"), "--json").json
    # Three layers of attention, a router and 2 of the 4 experts; and the head.
    multiply_adds = 3 * (12288 + 256 + 2 * 21504) + 64 * 320
    speed = plan["estimated_tokens_per_second"]
    assert (
        speed["each_sequence"] == speed["full_batch"] == pytest.approx(375e12 / 2 / multiply_adds)
    )


def test_blocks_that_hold_no_request_end_a_search(command, llama):
    flags = ("--num-gpu-blocks-override", 8, "--requests-per-s", 1, "-tp", 2, "--max-num-seqs", 2)
    result = command("plan", llama, *flags)
    assert result.code == 2 and "Raise num_gpu_blocks_override" in result.err


def test_a_model_is_checked_though_it_does_not_fit(command, llama):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    overrides = json.dumps({"rope_parameters": rope, "max_position_embeddings": 4096})
    sizes = ("--max-model-len", 16384, "--max-num-seqs", 64)
    result = command("plan", llama, "--hf-overrides", overrides, *sizes)
    assert result.code == 2 and "Dynamic RoPE" in result.err


def test_listed_adapters_are_checked(command, llama, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 8, "peft_type": "LORA"}')
    keys = json.dumps({"lora_modules": [{"name": "empty", "path": str(tmp_path)}]})
    result = command("plan", llama, "--enable-lora", "--additional-config", keys)
    assert result.code == 2 and "safetensors" in result.err


def test_a_card_with_no_published_speed_gets_no_estimate(command, llama):
    result = command("plan", llama, "--card", "ai200", "--json").json
    assert result["fits"] and result["estimated_tokens_per_second"] is None
    refused = command("plan", llama, "--card", "ai200", "--concurrency", 4)
    assert refused.code == 2 and "No speed is published" in refused.err
