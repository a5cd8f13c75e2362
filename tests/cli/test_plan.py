import subprocess

import pytest
from transformers import LlamaConfig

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
    read = 2 * (LLAMA_3_8B_PARAMETERS - 128256 * 4096) + KV_BYTES_A_TOKEN * 4096 * 16
    speed = plan["estimated_tokens_per_second"]["full_batch"]
    assert speed == pytest.approx(16 * 137e9 / read, rel=1e-3)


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
        (["--additional-config", '{"device_grop": [0]}'], "device_group"),
    ],
)
def test_a_bad_setting_is_one_message(command, llama, flags, words):
    result = command("plan", llama, *flags, "--json")
    assert (result.code, result.out) == (2, "")
    assert words in result.err.partition("vllm-qaic: ")[2]
    assert "Traceback" not in result.err
