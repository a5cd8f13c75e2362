"""Each kind of engine on the timed back end, against its estimate."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from vllm import SamplingParams

from tests.engines import ONE_PROCESS, engine, generate
from tests.families import random_tokens, tiny_config
from tests.models.vision import make_vision_model, picture, prompt
from tests.services import free_port
from tests.speech import audio_prompt

TIMED = {"VLLM_QAIC_BACKEND": "timed", "VLLM_QAIC_CARD": "ultra"} | ONE_PROCESS
SIZES = dict(max_model_len=128, max_num_seqs=2, enable_prefix_caching=False)
SIZES |= dict(tensor_parallel_size=1, long_prefill_token_threshold=0)


@pytest.fixture
def slept(monkeypatch):
    """The devices' clock moves only as they sleep, so the host's time does not count."""
    seconds = []
    clock = SimpleNamespace(monotonic=lambda: sum(seconds), sleep=seconds.append)
    for module in ("device", "encoder"):
        monkeypatch.setattr(f"vllm_qaic.backends.timed.{module}.time", clock)
    return seconds


@pytest.fixture
def seconds_of(plan):
    def seconds_of(model, length, *flags):
        sizes = (f"--max-model-len={length}", "--max-num-seqs=2", "--no-enable-prefix-caching")
        return 1 / plan(model, *sizes, "-tp=1", *flags)["estimate"]["requests_per_s"]

    return seconds_of


def config_only(folder, family, architecture, task, **changes):
    tiny_config(family, task, architectures=[architecture], **changes).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "architecture", "task", "length"),
    [
        ("bert", "BertModel", "embed", 128),
        ("bert", "BertForSequenceClassification", "classify", 128),
        ("qwen3", "Qwen3Model", "embed", 5000),
    ],
)
def test_pooling(seconds_of, slept, tmp_path, byte_tokenizer, family, architecture, task, length):
    model = config_only(tmp_path, family, architecture, task, max_position_embeddings=length)
    expected = seconds_of(model, length, "--input-len=100", "--texts=2", "--runner=pooling")
    settings = SIZES | dict(max_model_len=length, max_num_batched_tokens=None, runner="pooling")
    settings |= dict(tokenizer=str(byte_tokenizer), skip_tokenizer_init=False)
    with engine(model, TIMED, **settings) as llm:
        slept.clear()
        texts = [{"prompt_token_ids": random_tokens(100, seed)} for seed in range(2)]
        results = llm.encode(texts, pooling_task=task, use_tqdm=False)
    assert all(result.outputs.data.isfinite().all() for result in results)
    assert sum(slept) == pytest.approx(expected, rel=0.01)


def test_whisper(seconds_of, slept):
    model = "openai/whisper-tiny"
    expected = seconds_of(model, 448, "--output-len=5")
    settings = SIZES | dict(max_model_len=448, max_num_batched_tokens=None)
    with engine(model, TIMED, **settings, skip_tokenizer_init=False) as llm:
        slept.clear()
        llm.generate(audio_prompt(np.zeros(16000, np.float32)), SamplingParams(max_tokens=5))
    assert sum(slept) == pytest.approx(expected, rel=0.03)


def test_a_log_of_clips_needs_no_input_lengths(command, tmp_path):
    (tmp_path / "log").write_text("time,output_len\n0,40\n5,90\n")
    flags = ("--trace", tmp_path / "log", "--max-ttft-ms=900", "--usd-per-card-hour=1")
    result = command("plan", "openai/whisper-tiny", *flags)
    assert "--max-model-len 448 " in result.out and "a thousand clips" in result.out


def test_an_image_has_all_the_tiles_of_a_photo(command):
    # 4 by 3 tiles, and one of the whole.
    result = command("plan", "HuggingFaceTB/SmolVLM-256M-Instruct", "--images=1")
    assert f"1 image of {13 * 64} tokens" in result.out


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl", "smolvlm"])
def test_images(seconds_of, slept, tmp_path, byte_tokenizer, kind):
    model = make_vision_model(tmp_path, kind, byte_tokenizer)
    with engine(model, TIMED, **SIZES, skip_tokenizer_init=False) as llm:
        slept.clear()
        given = prompt(kind, "a", picture(32, 32))
        [result] = llm.generate(given, SamplingParams(max_tokens=2))
        image = llm.model_config.hf_config.image_token_id
    tokens = result.prompt_token_ids.count(image)
    flags = (f"--input-len={len(result.prompt_token_ids) - tokens}", "--output-len=2")
    expected = seconds_of(model, 128, *flags, f"--image-tokens={tokens}")
    assert sum(slept) == pytest.approx(expected, rel=0.01)
    assert seconds_of(model, 128, *flags) < 0.9 * expected


def test_producer_and_consumer(seconds_of, slept, tmp_path):
    model = config_only(tmp_path, "llama", "LlamaForCausalLM", "generate")
    port = free_port()
    roles = [
        dict(kv_connector="QaicConnector", kv_role=f"kv_{role}", kv_port=port)
        for role in ("producer", "consumer")
    ]
    lengths = ("--input-len=100", "--output-len=4")
    expected = [
        seconds_of(model, 128, *lengths, f"--kv-transfer-config={json.dumps(own)}") for own in roles
    ]
    promised = dict(kv_transfer_params=dict(do_remote_prefill=True))
    with (
        engine(model, TIMED, **SIZES, kv_transfer_config=roles[0]) as producer,
        engine(model, TIMED, **SIZES, kv_transfer_config=roles[1]) as consumer,
    ):
        times = [sum(slept)]
        generate(producer, [random_tokens(100)], max_tokens=1)
        times.append(sum(slept))
        [result] = generate(consumer, [random_tokens(100)], max_tokens=4, extra_args=promised)
    assert result.num_cached_tokens == 99
    assert np.diff([*times, sum(slept)]) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("has_chunks", [False, True], ids=["whole", "chunked"])
def test_each_arrival_waits_as_long_as_in_an_engine_with_stages(plan, slept, tmp_path, has_chunks):
    sizes = dict(hidden_size=2048, intermediate_size=16384, num_hidden_layers=4)
    model = config_only(tmp_path, "llama", "LlamaForCausalLM", "generate", **sizes)
    keys = dict(override_qaic_config=dict(stages=4, prefill_seq_len=16))
    flags = ["--max-model-len=128", "--max-num-seqs=8", "-tp=4", "--no-enable-prefix-caching"]
    flags += [f"--additional-config={json.dumps(keys)}"]
    flags += [] if has_chunks else ["--no-enable-chunked-prefill"]
    lengths = ("--input-len=64", "--output-len=4")
    alone = plan(model, *flags, *lengths)["estimate"]["ttft_ms"] / 1000
    arrivals = np.random.default_rng(0).exponential(2.5 * alone, 60).cumsum()
    rows = "".join(f"{time},64,4\n" for time in arrivals)
    (tmp_path / "trace.csv").write_text(f"time,input_len,output_len\n{rows}")
    expected = plan(model, *flags, f"--trace={tmp_path / 'trace.csv'}")["estimate"]

    settings = SIZES | dict(max_num_seqs=8, tensor_parallel_size=4, additional_config=keys)
    settings |= dict(enable_chunked_prefill=has_chunks)
    waits = {}
    with engine(model, TIMED, **settings) as llm:
        core, coming = llm.llm_engine, [*enumerate(arrivals)]
        while coming or core.has_unfinished_requests():
            if not core.has_unfinished_requests():
                slept.append(max(0, coming[0][1] - sum(slept)) + 1e-9)
            while coming and coming[0][1] <= sum(slept):
                prompt = dict(prompt_token_ids=random_tokens(64))
                params = SamplingParams(max_tokens=4, ignore_eos=True)
                core.add_request(str(coming.pop(0)[0]), prompt, params)
            for output in core.step():
                number = int(output.request_id)
                waits.setdefault(number, 1000 * (sum(slept) - arrivals[number]))
    actual = [np.mean([*waits.values()]), np.percentile([*waits.values()], 90)]
    assert actual == pytest.approx([expected["ttft_ms"], expected["p90_ttft_ms"]], rel=0.03)
