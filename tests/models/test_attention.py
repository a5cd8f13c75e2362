"""Blocks and copies of KV heads change no logit, and the planner sizes them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig

from tests.devices import (
    CHUNK,
    CONTEXT,
    card,
    config_of,
    decode_logprobs,
    feed,
    open_device,
    spec_of,
    tiny_spec,
)
from tests.families import (
    TOLERANCE,
    Family,
    load_oracle,
    make_checkpoint,
    oracle_logprobs,
    random_tokens,
    tiny_config,
)
from tests.plans import ROOMY, on_host, planned
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.info import ModelInfo, ModelSize
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.rules import attention

# They do not divide the context, and the last is beyond a window's reach of the first.
BLOCKS = BlockedAttention(3, CONTEXT)
LLAMA_8B = ModelInfo.dense("llama", ModelSize(32, 4096, 32, 8, 128, 128256, 0, 0))
LLAMA_70B = ModelInfo.dense("llama", ModelSize(80, 8192, 64, 8, 128, 128256, 0, 0))
QWEN3_30B = ModelInfo.dense("llama", ModelSize(48, 2048, 32, 4, 128, 151936, 0, 0))
QWEN2_7B = ModelInfo.dense("llama", ModelSize(28, 3584, 28, 4, 128, 152064, 0, 0))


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
        ("llama", [KVCopies(2)]),
        ("gpt-bigcode", [KVCopies(2), BLOCKS]),
        ("gemma2", [BLOCKS]),
        ("gpt-oss", [BLOCKS]),
        ("deepseek-v3", [BLOCKS]),
    ],
)
def test_the_passes_match_transformers(family, passes, tiny, store):
    device = open_device(tiny(family), store, tiny_spec(passes=passes), "reference")
    assert_matches(device, tiny(family))
    heads = {state.shape[1] for state in device.signature.states.values()}
    assert heads == {
        measure(tiny_config(family)).size.kv_heads * (2 if KVCopies(2) in passes else 1)
    }


@pytest.mark.parametrize(
    ("family", "passes"),
    [
        ("deepseek-v2", []),
        ("deepseek-v3", [BLOCKS]),
        ("llama", [KVCopies(2), BLOCKS]),
    ],
)
def test_the_stand_in_compiles_them_for_four_chips(family, passes, tiny, store, sdk):
    sdk.configure(exact_state=True)
    device = open_device(tiny(family), store, tiny_spec(passes=passes), card(sdk, num_devices=4))
    try:
        assert_matches(device, tiny(family))
    finally:
        device.close()


def test_values_may_have_another_width_than_keys(tmp_path, store):
    widths = dict(head_dim=48, v_head_dim=32, sliding_window=20, num_hidden_layers=1)
    model = make_checkpoint(tmp_path, Family("", "mimo_v2_flash", config=widths))
    for backend, blocks in (("sim", None), ("reference", BLOCKS), ("reference", None)):
        device = open_device(model, store, tiny_spec(passes=[blocks]), backend)
        assert_matches(device, model)
    held = sum(math.prod(state.shape[1:]) for state in device.signature.states.values())
    assert held == measure(AutoConfig.from_pretrained(model)).size.kv_per_token * CONTEXT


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
    spec = spec_of(CONTEXT, 1, shapes, [BLOCKS])
    device, tokens = open_device(tiny("llama"), store, spec, "reference"), random_tokens(30)
    expected = oracle_logprobs(load_oracle(tiny("llama")), tokens)[9:]
    np.testing.assert_allclose(decode_logprobs(device, 0, tokens, 10), expected, atol=TOLERANCE)


def test_blocks_hold_in_fp16(tiny, store):
    config = config_of(backend="reference", reference_fp16=True)
    device = open_device(tiny("llama"), store, tiny_spec(passes=[BLOCKS]), config)
    assert_matches(device, tiny("llama"), atol=0.1)


@pytest.mark.parametrize(
    ("model", "settings", "copies"),
    [
        (LLAMA_70B, dict(num_devices=16), 2),
        (LLAMA_70B, dict(num_devices=8), 1),
        # The KV cache takes 5 GiB.
        (LLAMA_70B, dict(num_devices=16, device=replace(ROOMY, chip_memory=2**29)), 1),
        (LLAMA_70B, dict(num_devices=16, stages=2), 1),
        (QWEN3_30B, dict(num_devices=8), 2),
        (QWEN3_30B, dict(num_devices=8, device=replace(ROOMY, pads=False)), 1),
        (QWEN2_7B, dict(num_devices=8), 1),
    ],
)
def test_kv_heads_are_copied_when_chips_outnumber_them(model, settings, copies):
    program = planned(model, **settings)
    assert program.spec.find(KVCopies) == (KVCopies(copies) if copies > 1 else None)
    assert program.memory.kv_per_token == 2 * model.size.kv_per_token * copies


@pytest.mark.parametrize("ctx_len", [2**15, 2**17])
@pytest.mark.parametrize(("rows", "chips"), [(1, 1), (16, 1), (16, 4)])
def test_scores_fit_the_scratch_memory(ctx_len, rows, chips):
    spec = planned(LLAMA_8B, context=ctx_len, slots=rows, num_devices=chips).spec
    blocks = spec.find(BlockedAttention).key_blocks
    for shape in spec.shapes:
        keys = math.ceil(spec.context_len(shape) / blocks)
        assert 32 // chips * shape.batch_size * math.ceil(shape.seq_len / 16) * keys * 2 < 6 * 2**20
    assert blocks <= 22


def test_the_default_context_and_the_simulator_get_no_blocks():
    assert not planned(LLAMA_8B, slots=256).spec.find(BlockedAttention)
    assert not planned(LLAMA_8B, on_host("sim"), 2**17).spec.find(BlockedAttention)


def test_too_many_blocks_are_cut_short_with_a_warning():
    program = planned(LLAMA_8B, context=2**17, prefill_seq_len=2048)
    assert program.spec.find(BlockedAttention).key_blocks == attention.MAX_BLOCKS
    assert "prefill_seq_len" in "".join(program.warnings)


def test_deepseek_v3_caches_only_the_latent_and_its_rope_part():
    model = measure(AutoConfig.for_model("deepseek_v3"))
    assert planned(model, num_devices=32).memory.kv_per_token == 61 * (512 + 64) * 2


def test_routing_that_transformers_would_ignore_is_refused():
    with pytest.raises(UnsupportedError, match="norm_topk_prob"):
        measure(tiny_config("deepseek-v2", norm_topk_prob=True))
