import dataclasses
import random

import pytest

from benchmarks import padding
from tests.devices import spec_of
from tests.plans import ROOMY, planned
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.image_sizes import MAX_IMAGE_TOKENS, default_image_lengths
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.info import ModelInfo, ModelSize, ModelWork
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.pooling import choose_pooling_shapes
from vllm_qaic.planner.settings import Settings
from vllm_qaic.planner.shapes import choose_shapes
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row
from vllm_qaic.runtime.workload import workload

MODES = ("throughput", "balanced", "interactivity")


def parsed(overrides):
    given = {"override_qaic_config": overrides}
    return parse_config(given, quantization=None, kv_cache_dtype="auto", environ={})


def shapes_for(
    mode="balanced", ctx_len=4096, slots=16, chunk=128, drafts=0, speech=False, **overrides
):
    config = parsed(overrides)
    short_chunk = 8 if speech else 0
    return choose_shapes(config, padding.COST, mode, ctx_len, slots, chunk, drafts, short_chunk)


def decode_sizes(shapes):
    """Each with the length that it had before it was lowered to differ from the others'."""
    lengths = (64, 128, 256, 512, 1024, 1632, 2048, 2592, 4096)
    decodes = (shape for shape in shapes if shape.seq_len == 1)
    assert len({shape.context for shape in shapes}) == len(shapes)
    return {(s.batch_size, next(n for n in lengths if 0 <= n - s.context <= 320)) for s in decodes}


@pytest.mark.parametrize(
    ("mode", "at_full_context", "shorter"),
    [
        ("interactivity", (1, 4, 8, 16), {(4, 1024), (8, 1632), (16, 2592)}),
        ("balanced", (4, 8, 16), {(1, 1024), (4, 1024), (8, 2048), (16, 2048)}),
        ("throughput", (16,), {(16, 1024), (16, 2048)}),
    ],
)
def test_the_mode_chooses_the_shapes(mode, at_full_context, shorter):
    assert decode_sizes(shapes_for(mode)) == {(rows, 4096) for rows in at_full_context} | shorter


def test_interactivity_never_pads_a_lone_request():
    assert {Shape(1, 1), Shape(1, 4, 4)} <= {
        *shapes_for("interactivity", drafts=3, ccl_enabled=False)
    }


def test_balanced_pads_at_most_30_percent():
    shapes = shapes_for("balanced", padding.CONTEXT, padding.SLOTS, padding.CHUNK)
    assert padding.simulate(shapes)[0] <= 0.3


def random_steps(rng, spec, drafts):
    """A decode batch, a batch with drafts, a prompt's end and its logprobs, often at the limits."""

    def row(slot, length, **more):
        last = spec.ctx_len - length
        start = rng.choice([0, last, rng.randint(0, last)])
        sampled = rng.random() < 0.8 and not more
        return Row(slot, start, [1] * length, True, sampled=sampled, **more)

    slots = range(rng.choice([1, spec.slots, rng.randint(1, spec.slots)]))
    length = rng.randint(1, min(spec.ctx_len, 40))
    yield [row(slot, 1) for slot in slots]
    yield [row(slot, 1 + drafts, every_token=True, drafts=drafts) for slot in slots]
    yield [row(0, length)]
    yield [row(0, length, every_token=True)]


def test_a_default_program_has_at_most_ten_shapes_and_takes_every_run():
    rng = random.Random(0)
    for _ in range(400):
        ctx_len = rng.choice([2, 448, 1024, 1025, 4096, 131072, rng.randint(2, 40000)])
        slots = rng.choice([1, 2, 16, 256, rng.randint(1, 100)])
        chunk = min(ctx_len, rng.choice([1, 2, 16, 128, 512, ctx_len]))
        drafts = rng.choice([0, rng.randint(0, min(64, chunk - 1))])
        # Speculation switches these off.
        keys = dict(aic_include_sampler=rng.random() < 0.5, prefill_only=rng.random() < 0.1)
        keys = dict(ccl_enabled=False) if drafts else keys
        settings = (rng.choice(MODES), ctx_len, slots, chunk, drafts, rng.random() < 0.5)
        shapes = shapes_for(*settings, **keys)
        assert len(set(shapes)) == len(shapes) <= 10, (settings, keys)

        spec = spec_of(ctx_len, slots, shapes)
        for rows in random_steps(rng, spec, drafts):
            runs, _ = pack_rows(rows, spec)
            assert sum(run.lengths.sum() for run in runs) == sum(len(row.tokens) for row in rows)
            assert all(run.shape in shapes for run in runs)
            assert all(run.position_ids.max() < spec.context_len(run.shape) for run in runs)


def test_a_default_encoder_has_at_most_ten_shapes_and_takes_its_longest_input():
    rng = random.Random(0)
    for _ in range(400):
        longest, rows = round(2 ** rng.uniform(0, 17)), rng.choice([1, 256, rng.randint(1, 100)])
        shapes = choose_pooling_shapes(QaicConfig(), longest, rows)
        assert len(shapes) <= 10 and Shape(1, longest) in shapes
        most = rng.choice([MAX_IMAGE_TOKENS, rng.randint(1, MAX_IMAGE_TOKENS)])
        assert len({*default_image_lengths(most), most}) <= 10


def test_the_sampler_and_short_prompts_keep_their_shapes():
    shapes = shapes_for(speech=True, aic_include_sampler=True)
    assert {Shape(1, 128, 1, 4064), Shape(16, 1, 1, 4096), Shape(1, 128, 128, 4032)} <= {*shapes}
    # The sampled ones give way to those, so that each shape has a length of its own.
    longest = {s.grid: s.context for s in sorted(shapes, key=lambda s: s.context) if s.sampled}
    assert min(longest[1, 128], longest[16, 1]) > 3840 and 800 < longest[1, 8] <= 992


def test_one_list_is_kept_and_the_other_sizes_give_way():
    batches = shapes_for(decode_batch_sizes=[1, 2, 3, 5, 7, 11])
    assert decode_sizes(batches) >= {(rows, 4096) for rows in (1, 2, 3, 5, 7, 11, 16)}
    contexts = shapes_for(comp_ctx_lengths_decode=[64, 128, 256, 512])
    assert decode_sizes(contexts) >= {(16, length) for length in (64, 128, 256, 512, 4096)}
    assert len(batches) == len(contexts) == 10


def test_two_lists_give_their_product_and_one_warning():
    lengths = dict(comp_ctx_lengths_prefill="1024,2048", comp_ctx_lengths_decode="1024,2048")
    shapes = shapes_for(decode_batch_sizes=[1, 4], **lengths)
    assert decode_sizes(shapes) == {(b, c) for b in (1, 4, 16) for c in (1024, 2048, 4096)}
    assert {s.context for s in shapes if s.seq_len > s.num_logits} == {992, 2016, 4064}
    lists = dict(
        decode_batch_sizes=(1, 4), prefill_contexts=(1024, 2048), decode_contexts=(1024, 2048)
    )
    (warning,) = planned(padding.LLAMA_3_8B, slots=16, **lists).warnings
    assert "13 compiled shapes" in warning and "decode_batch_sizes" in warning


def test_a_run_takes_idle_rows_before_a_far_longer_context():
    short, long = Shape(2, 1, 1, 1024), Shape(1, 1, 1, 131072)
    spec = spec_of(131072, 2, (long, short))
    (run,), _ = pack_rows([Row(0, 9, [1], True)], spec, padding.COST.cheapest_first(spec))
    assert run.shape == short


def test_the_shapes_follow_the_model():
    """With no KV heads shared, the context costs more, and so gets more of the shapes."""
    model = ModelInfo.dense("llama", dataclasses.replace(padding.LLAMA_3_8B.size, kv_heads=32))
    shapes = choose_shapes(
        QaicConfig(), ShapeCost.of(model, QaicConfig()), "balanced", 4096, 16, 128
    )
    assert len(decode_sizes(shapes)) > len(decode_sizes(shapes_for()))


@pytest.mark.parametrize("ctx_len", [2, 100, 1024, 1025, 1056, 3000, 131072])
def test_the_phases_share_no_length_and_every_position_is_reached(ctx_len):
    shapes = shapes_for("interactivity", ctx_len, 256, min(128, ctx_len))
    prefill, decode = ({s.context for s in shapes if (s.seq_len > 1) == p} for p in (True, False))
    assert len(shapes) <= 10 and not prefill & decode - {0}
    spec = spec_of(ctx_len, 256, shapes)
    start = max(0, ctx_len - 200)
    runs, _ = pack_rows([Row(0, start, [1] * (ctx_len - start), True)], spec)
    assert [p for run in runs for p in run.position_ids.flat if p >= 0] == [*range(start, ctx_len)]
    assert all(run.position_ids.max() < spec.context_len(run.shape) for run in runs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(comp_ctx_lengths_decode="1024,8192"), "above max_model_len"),
        (dict(comp_ctx_lengths_prefill="1k"), "whole numbers"),
        (dict(decode_batch_sizes=[32]), "above max_num_seqs"),
        (dict(ccl_enabled=False, comp_ctx_lengths_decode=1024), "ccl_enabled is off"),
        (dict(comp_ctx_lengths_decode=list(range(50, 4000, 50))), "the limit is 64"),
    ],
)
def test_a_bad_list_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        plan(Settings(parsed(overrides)), padding.LLAMA_3_8B, ROOMY)


def test_padding_is_counted_in_multiply_adds():
    size = ModelSize(1, 10, 2, 1, 5, vocab_size=7, matmul_weights=170, other_weights=0)
    spec = spec_of(64, 4, shapes_for("throughput", 64, 4, 16))
    runs, _ = pack_rows([Row(0, 9, [1], True)], spec)
    assert workload(runs, spec, ModelWork.dense(size))[:2] == (170 + 10 * 20, 4 * (170 + 64 * 20))
