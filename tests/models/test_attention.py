"""Blocks and copies of KV heads change no logit, and the planner sizes them."""

import math

import numpy as np
import pytest
from transformers import AutoConfig

from tests.devices import CHUNK, CONTEXT, card, decode_logprobs, feed, open_device, tiny_spec
from tests.families import (
    TOLERANCE,
    Family,
    load_oracle,
    make_checkpoint,
    oracle_logprobs,
    random_tokens,
    tiny_config,
)
from vllm_qaic.backends.protocol import ProgramSpec, Shape
from vllm_qaic.config import CompilerOptions, QaicConfig
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.products import card_footprint
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph.passes.blocked_attention import BlockSpec
from vllm_qaic.models.size import ModelSize, measure
from vllm_qaic.planner.rules import attention
from vllm_qaic.planner.rules.facts import Facts

# They do not divide the context, and the last is beyond a window's reach of the first.
BLOCKS = BlockSpec(3, CONTEXT)
LLAMA_8B = ModelSize(32, 4096, 32, 8, 128, 128256, 0, 0)
LLAMA_70B = ModelSize(80, 8192, 64, 8, 128, 128256, 0, 0)
QWEN3_30B = ModelSize(48, 2048, 32, 4, 128, 151936, 0, 0)
QWEN2_7B = ModelSize(28, 3584, 28, 4, 128, 152064, 0, 0)


def assert_matches(device, model, atol=TOLERANCE):
    oracle = load_oracle(model)
    tokens, beside = random_tokens(CONTEXT), random_tokens(8)
    feed(device, [(0, 0, beside[:7])])
    expected = oracle_logprobs(oracle, tokens)
    actual = decode_logprobs(device, 2, tokens[:-1], CHUNK + 3)
    np.testing.assert_allclose(actual, expected[CHUNK + 2 : -1], atol=atol, rtol=0)
    # One row fills every block, and the other only the first.
    actual = feed(device, [(2, CONTEXT - 1, tokens[-1:]), (0, 7, beside[7:])])
    both = [expected[-1], oracle_logprobs(oracle, beside)[7]]
    np.testing.assert_allclose(actual, both, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("family", "passes"),
    [
        ("llama", dict(kv_copies=2)),
        ("gpt-bigcode", dict(kv_copies=2, attention_blocks=BLOCKS)),
        ("gemma2", dict(attention_blocks=BLOCKS)),
        ("gpt-oss", dict(attention_blocks=BLOCKS)),
        ("deepseek-v3", dict(attention_blocks=BLOCKS)),
    ],
)
def test_the_passes_match_transformers(family, passes, tiny, store):
    device = open_device(tiny(family), store, tiny_spec(**passes), "reference")
    assert_matches(device, tiny(family))
    heads = {state.shape[1] for state in device.signature.states.values()}
    assert heads == {measure(tiny_config(family)).kv_heads * passes.get("kv_copies", 1)}


@pytest.mark.parametrize(
    ("family", "passes"),
    [
        ("deepseek-v2", {}),
        ("deepseek-v3", dict(attention_blocks=BLOCKS)),
        ("llama", dict(kv_copies=2, attention_blocks=BLOCKS)),
    ],
)
def test_the_stand_in_compiles_them_for_four_chips(family, passes, tiny, store, sdk):
    sdk.configure(exact_state=True)
    device = open_device(tiny(family), store, tiny_spec(**passes), card(sdk, num_devices=4))
    try:
        assert_matches(device, tiny(family))
    finally:
        device.close()


def test_values_may_have_another_width_than_keys(tmp_path, store):
    widths = dict(head_dim=48, v_head_dim=32, sliding_window=20, num_hidden_layers=1)
    model = make_checkpoint(tmp_path, Family("", "mimo_v2_flash", config=widths))
    for backend, blocks in (("sim", None), ("reference", BLOCKS), ("reference", None)):
        device = open_device(model, store, tiny_spec(attention_blocks=blocks), backend)
        assert_matches(device, model)
    held = sum(math.prod(state.shape[1:]) for state in device.signature.states.values())
    assert held == measure(AutoConfig.from_pretrained(model)).kv_per_token * CONTEXT


def test_a_latent_in_mxint8_is_alike_on_the_simulator_and_the_reference(tiny, store):
    model, tokens = tiny("deepseek-v3"), random_tokens(30)
    sim, reference = (
        decode_logprobs(open_device(model, store, tiny_spec(mxint8_kv=True), backend), 0, tokens, 5)
        for backend in ("sim", "reference")
    )
    error = np.median(abs(oracle_logprobs(load_oracle(model), tokens)[4:] - reference))
    assert 1e-4 < error < 0.05
    assert np.median(abs(sim - reference)) < 0.2 * error


def test_blocks_follow_the_compute_context(tiny, store):
    shapes = (Shape(1, CHUNK, context=20), Shape(1, 1, context=23), Shape(1, 1, context=CONTEXT))
    spec = ProgramSpec(CONTEXT, 1, shapes, attention_blocks=BLOCKS)
    device, tokens = open_device(tiny("llama"), store, spec, "reference"), random_tokens(30)
    expected = oracle_logprobs(load_oracle(tiny("llama")), tokens)[9:]
    np.testing.assert_allclose(decode_logprobs(device, 0, tokens, 10), expected, atol=TOLERANCE)


def test_blocks_hold_in_fp16(tiny, store):
    config = QaicConfig(backend="reference", reference_fp16=True)
    device = open_device(tiny("llama"), store, tiny_spec(attention_blocks=BLOCKS), config)
    assert_matches(device, tiny("llama"), atol=0.1)


def plan(size, ctx_len=4096, rows=4, chunk=128, backend="card", total=2**40, **settings):
    footprint = card_footprint(False, False)
    facts = Facts(None, size, QaicConfig(**settings), backend, footprint, rows, chunk)
    spec = ProgramSpec(ctx_len, rows, (Shape(1, chunk), Shape(rows, 1)))
    memory = attention.resize(facts, MemoryPlan.of(size, footprint, total))
    return attention.choose(facts, spec, memory)


@pytest.mark.parametrize(
    ("size", "settings", "copies"),
    [
        (LLAMA_70B, dict(num_devices=16), 2),
        (LLAMA_70B, dict(num_devices=8), 1),
        (LLAMA_70B, dict(num_devices=16, total=0), 1),
        (LLAMA_70B, dict(num_devices=16, compiler=CompilerOptions(stages=2)), 1),
        (QWEN3_30B, dict(num_devices=8), 2),
        (QWEN3_30B, dict(num_devices=8, backend="sim"), 1),
        (QWEN2_7B, dict(num_devices=8), 1),
    ],
)
def test_kv_heads_are_copied_when_chips_outnumber_them(size, settings, copies):
    spec, memory = plan(size, **settings)
    assert spec.kv_copies == copies
    assert memory.kv_per_token == 2 * size.kv_per_token * copies


@pytest.mark.parametrize("ctx_len", [2**15, 2**17])
@pytest.mark.parametrize(("rows", "chips"), [(1, 1), (16, 1), (16, 4)])
def test_scores_fit_the_scratch_memory(ctx_len, rows, chips):
    spec, _ = plan(LLAMA_8B, ctx_len, rows, num_devices=chips)
    keys = math.ceil(ctx_len / spec.attention_blocks.key_blocks)
    for shape in spec.shapes:
        assert 32 // chips * shape.batch_size * math.ceil(shape.seq_len / 16) * keys * 2 < 6 * 2**20
    assert spec.attention_blocks.key_blocks <= 22


def test_the_default_context_and_the_simulator_get_no_blocks():
    assert plan(LLAMA_8B, rows=256)[0].attention_blocks is None
    assert plan(LLAMA_8B, 2**17, backend="sim")[0].attention_blocks is None


def test_too_many_blocks_are_cut_short_with_a_warning(logged):
    spec, _ = plan(LLAMA_8B, 2**17, chunk=2048)
    assert spec.attention_blocks.key_blocks == attention.MAX_BLOCKS
    assert "prefill_seq_len" in "".join(logged())


def test_deepseek_v3_caches_only_the_latent_and_its_rope_part():
    size = measure(AutoConfig.for_model("deepseek_v3"))
    assert plan(size, num_devices=32)[1].kv_per_token == 61 * (512 + 64) * 2


def test_routing_that_transformers_would_ignore_is_refused():
    with pytest.raises(UnsupportedError, match="norm_topk_prob"):
        measure(tiny_config("deepseek-v2", norm_topk_prob=True))
