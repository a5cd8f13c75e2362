"""Each metric that the plugin exports or corrects, against a count by hand; and the start's log."""

import contextlib
import logging
import os
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from vllm import EngineArgs, LLMEngine, PoolingParams, SamplingParams

from tests.families import random_tokens, tiny_config
from tests.overflowing import BAD, overflowing
from vllm_qaic.models.measure import measure
from vllm_qaic.worker.metrics import PaddingMetrics

# The tiny models: 3 layers of width 64, with 4 heads of 16, 2 KV heads, and 320 tokens.
ATTENTION = 2 * 64 * 64 + 2 * 64 * 32
MLP = 3 * 64 * 112
HEAD = 64 * 320
# A score and a weighted value, for one position in each layer.
POSITION = 3 * 2 * 64
KV_ELEMENTS = 3 * 2 * 32
OURS = ("qaic:multiply_adds_total", "qaic:padded_multiply_adds_total")
MFU = [f"vllm:estimated_{name}_per_gpu_total" for name in ("flops", "read_bytes", "write_bytes")]


@contextlib.contextmanager
def engine(model, environ=None, **more):
    """A server loads the plugin's stat logger by itself. This engine can be run step by step."""
    given = dict(skip_tokenizer_init=True, enable_mfu_metrics=True, async_scheduling=False)
    with mock.patch.dict(os.environ, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environ or {})):
        arguments = EngineArgs(model, **given | more)
        llm = LLMEngine.from_engine_args(arguments, stat_loggers=[PaddingMetrics])
    try:
        yield llm
    finally:
        llm.engine_core.shutdown()


def read(*names):
    samples = [sample for family in REGISTRY.collect() for sample in family.samples]
    return [sum(sample.value for sample in samples if sample.name == name) for name in names]


def counted(llm, prompts, params):
    before = read(*OURS, *MFU)
    for number, prompt in enumerate(prompts):
        llm.add_request(str(number), {"prompt_token_ids": prompt}, params)
    while llm.has_unfinished_requests():
        llm.step()
    return [new - old for new, old in zip(read(*OURS, *MFU), before, strict=True)]


def tokens(count):
    return SamplingParams(max_tokens=count, ignore_eos=True)


def test_experts_on_two_chips_in_mxfp6(tiny, sdk):
    settings = dict(max_model_len=64, max_num_seqs=1, long_prefill_token_threshold=16)
    settings |= dict(tensor_parallel_size=2, quantization="mxfp6")
    with engine(tiny("mixtral"), sdk.environ, **settings) as llm:
        total, padded, flops, read_bytes, written = counted(llm, [random_tokens(20)], tokens(3))
    # Two chunks of 16 and two decode runs, for 22 real tokens. A router picks 2 of 4 experts.
    needed, computed = (3 * (ATTENTION + 64 * 4 + experts * MLP) for experts in (2, 4))
    useful = 22 * needed + sum(range(23)) * POSITION + 3 * HEAD
    assert total == 2 * 16 * computed + 2 * needed + (2 * 16 + 2) * 64 * POSITION + 4 * HEAD
    assert total - padded == useful
    assert flops == 2 * useful / 2
    # The chunks read four experts and the decode runs two.
    weights = 3 * (ATTENTION + 3 * MLP) + HEAD
    assert read_bytes == 4 * (weights * 6.25 / 8 + 64 * KV_ELEMENTS * 2) / 2
    assert written == 22 * KV_ELEMENTS * 2 / 2


def test_a_sliding_window_and_the_slots(tiny):
    with engine(tiny("mistral"), max_model_len=64, max_num_seqs=4) as llm:
        total, padded, flops, *_ = counted(llm, [random_tokens(30)], tokens(1))
        useful = 30 * 3 * (ATTENTION + MLP) + (sum(range(21)) + 10 * 20) * POSITION + HEAD
        assert (total - padded, flops) == (useful, 2 * useful)

        def usage_after(*added, aborted=()):
            for name in added:
                llm.add_request(name, {"prompt_token_ids": [5, 6]}, tokens(20))
            llm.abort_request(list(aborted))
            llm.step()
            return read("qaic:slot_usage_perc")[0]

        assert read("qaic:slot_usage_perc") == [0]
        assert usage_after("a") == 1 / 4
        assert usage_after("b", "c", "d", "e") == 1
        assert llm.collective_rpc("occupancy")[0]["slots"] == 4
        assert usage_after(aborted="abc") == 2 / 4
        assert usage_after(aborted="de") == 0


def test_a_pooled_text_and_a_quiet_start(tiny, tmp_path, logged, capfd, caplog, monkeypatch):
    model = tiny("bert", "embed")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    (tmp_path / "modelinfos").mkdir()
    libraries = ("transformers", "torch", "onnx")
    for name in libraries:
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    capfd.readouterr()
    with engine(model, runner="pooling") as llm:
        total, padded, flops, *_ = counted(llm, [random_tokens(5)], PoolingParams(task="embed"))
    per_token = 3 * (4 * 64 * 64 + 2 * 64 * 112)
    assert total == 16 * (per_token + 16 * POSITION)
    assert total - padded == flops / 2 == 5 * (per_token + 5 * POSITION)

    lines = "\n".join(dict.fromkeys(logged())).splitlines()
    assert len(lines) <= 10 and "export miss" in lines[-1]
    (summary,) = (line for line in lines if "back end sim" in line)
    assert all(words in summary for words in ("arithmetic float32", "1 x 16", "GiB of weights"))
    shown = [record for record in caplog.records if record.levelno >= logging.INFO]
    assert not [record for record in shown if record.name.startswith(libraries)]
    assert "%|" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("gemma2", {}, {20: 2, 0: 2}),
        ("qwen2", {}, {20: 2, 0: 1}),
        ("llama", {"sliding_window": 8}, {0: 3}),
    ],
)
def test_only_the_layers_with_a_window_count_as_such(family, changes, windows):
    config = tiny_config(family, **changes)
    assert dict(measure(config).work.windows) == windows


def test_each_request_that_overflows_is_counted_once(shared_folder):
    with engine(overflowing(shared_folder), async_scheduling=True) as llm:
        (before,) = read("qaic:overflowed_requests_total")
        counted(llm, [[5, BAD], [5, 6], [BAD]], SamplingParams(max_tokens=3, temperature=0))
        assert read("qaic:overflowed_requests_total") == [before + 2]
