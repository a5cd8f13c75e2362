import pytest

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.config import parse_config
from vllm_qaic.engine.buckets import choose_shapes
from vllm_qaic.errors import ConfigError
from vllm_qaic.export.architectures import ModelSize
from vllm_qaic.worker.batching import Row, plan_runs
from vllm_qaic.worker.padding import workload


def shapes_for(mode="balanced", ctx_len=4096, slots=16, chunk=128, **overrides):
    given = {"override_qaic_config": overrides}
    config = parse_config(given, quantization=None, kv_cache_dtype="auto", environ={})
    return choose_shapes(config, mode, ctx_len, slots, chunk)


@pytest.mark.parametrize(
    ("mode", "batches", "contexts"),
    [
        ("interactivity", {1, 2, 4, 8, 16}, {1024, 1632, 2592, 4096}),
        ("balanced", {1, 4, 16}, {1024, 2048, 4096}),
        ("throughput", {16}, {1024, 2048, 4096}),
    ],
)
def test_the_mode_chooses_the_shapes(mode, batches, contexts):
    decode = [shape for shape in shapes_for(mode) if shape.seq_len == 1]
    assert {(s.batch_size, s.context) for s in decode} == {
        (b, c) for b in batches for c in contexts
    }


@pytest.mark.parametrize("ctx_len", [2, 100, 1024, 1025, 1056, 3000, 131072])
def test_the_phases_share_no_length_and_every_position_is_reached(ctx_len):
    shapes = shapes_for("interactivity", ctx_len, 256, min(128, ctx_len))
    prefill, decode = ({s.context for s in shapes if (s.seq_len > 1) == p} for p in (True, False))
    assert len(shapes) <= 25 and not prefill & decode - {0}
    spec = ProgramSpec(ctx_len, 256, shapes)
    start = max(0, ctx_len - 200)
    runs, _ = plan_runs([Row(0, start, [1] * (ctx_len - start), True)], spec)
    assert [p for run in runs for p in run.position_ids.flat if p >= 0] == [*range(start, ctx_len)]
    assert all(run.position_ids.max() < spec.reach(run.shape) for run in runs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(comp_ctx_lengths_decode="1024,8192"), "above max_model_len"),
        (dict(comp_ctx_lengths_prefill="1k"), "whole numbers"),
        (dict(decode_batch_sizes=[32]), "above max_num_seqs"),
        (dict(ccl_enabled=False, comp_ctx_lengths_decode=1024), "ccl_enabled is off"),
        (dict(comp_ctx_lengths_decode=list(range(100, 4000, 100))), "the limit is 64"),
    ],
)
def test_a_bad_list_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        shapes_for(**overrides)


def test_padding_is_counted_in_multiply_adds():
    size = ModelSize(1, 10, 2, 1, 5, vocab_size=7, matmul_weights=170, other_weights=0)
    spec = ProgramSpec(64, 4, shapes_for("throughput", 64, 4, 16))
    runs, _ = plan_runs([Row(0, 9, [1], True)], spec)
    assert workload(runs, spec, size) == (170 + 10 * 20, 4 * (170 + 64 * 20))
