"""The chunk and the stages that the planner chooses, and the settings that it leaves alone."""

import pytest

from benchmarks.published import MODELS
from tests.devices import config_of
from tests.plans import ULTRA, on_host
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.settings import Settings

MODEL = measure(MODELS["Qwen3 8B"])


def planned(device=ULTRA, settings=None, **keys):
    config = config_of(**dict(num_devices=4, mxfp6=True) | keys)
    return plan(Settings(config, **dict(slots=4) | (settings or {})), MODEL, device).main


def test_longer_prompts_get_a_longer_chunk_and_short_ones_keep_theirs():
    modes = ("interactivity", "balanced", "throughput")
    specs = [planned(settings=dict(performance_mode=mode)).spec for mode in modes]
    chunks = [spec.chunk for spec in specs]
    assert chunks == sorted(chunks) and 128 < chunks[-1] <= 512
    for spec in specs:
        assert len(spec.shapes) <= 10
        assert any((shape.seq_len, shape.num_logits) == (128, 1) for shape in spec.shapes)
        assert max(shape.num_logits for shape in spec.shapes) == 128


@pytest.mark.parametrize(
    ("arguments", "chunk"),
    [
        (dict(prefill_seq_len=64), 64),
        (dict(prefill_seq_len=128), 128),
        (dict(settings=dict(threshold=128)), 128),
        (dict(preset="baseline"), 128),
        (dict(skip_passes=("LongChunks",)), 128),
        (dict(settings=dict(context=32768)), 128),
        (dict(settings=dict(token_budget=256)), 128),
        (dict(device=on_host("sim"), num_devices=None), 128),
    ],
)
def test_the_chunk_stays(arguments, chunk):
    assert planned(**arguments).spec.chunk == chunk


@pytest.mark.parametrize(
    ("mode", "keys", "stages"),
    [
        ("throughput", {}, 4),
        ("interactivity", {}, 1),
        ("throughput", dict(stages=2), 2),
        ("throughput", dict(explicit=frozenset({"stages"})), 1),
        ("throughput", dict(prefill_only=None), 1),
    ],
)
def test_a_producers_stages(mode, keys, stages):
    program = planned(settings=dict(performance_mode=mode), **dict(prefill_only=True) | keys)
    assert program.config.compiler.stages == stages
