"""What the reference adds to plain onnxruntime: garbage, the number formats and fp16."""

import numpy as np
import pytest
import yaml
from safetensors.torch import load_file, save_file

from tests.devices import config_of, decode_logprobs, feed, open_device, tiny_spec
from tests.families import (
    load_oracle,
    make_checkpoint,
    oracle_logprobs,
    random_tokens,
    round_linears,
)
from vllm_qaic.config import CompilerOptions
from vllm_qaic.errors import ConfigError

TOKENS = random_tokens(20)


def fp16(listing=None):
    options = CompilerOptions(node_precision_info=listing)
    return config_of(backend="reference", reference_fp16=True, compiler=options)


def test_reading_what_was_never_written_gives_garbage(tiny, store):
    device = open_device(tiny("llama"), store, backend="reference")
    assert np.isnan(feed(device, [(0, 3, TOKENS[3:])])).all()
    assert np.isfinite(feed(device, [(0, 0, TOKENS)])).all()


def test_mxfp6_is_transformers_with_rounded_weights(tiny, store):
    oracle = round_linears(load_oracle(tiny("llama")))
    device = open_device(tiny("llama"), store, tiny_spec(mxfp6=True), "reference")
    expected = oracle_logprobs(oracle, TOKENS)[16:]
    np.testing.assert_allclose(decode_logprobs(device, 1, TOKENS, 17), expected, atol=2e-3)


def test_fp16_moves_the_logprobs_a_little(tiny, store):
    device = open_device(tiny("llama"), store, backend=fp16())
    expected = oracle_logprobs(load_oracle(tiny("llama")), TOKENS)[16:]
    assert 5e-4 < np.abs(decode_logprobs(device, 0, TOKENS, 17) - expected).max() < 0.1
    assert device.overflows == []


def test_an_overflow_names_the_nodes_that_cure_it(tmp_path, store):
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=1)
    weights = load_file(f"{model}/model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 3e4
    save_file(weights, f"{model}/model.safetensors", {"format": "pt"})
    device = open_device(model, store, backend=fp16())
    feed(device, [(0, 0, TOKENS)])
    # The projection, its sum with the residual, and the nodes that read that up to the norm.
    assert 2 < len(device.overflows) < 8

    listing = tmp_path / "nodes.yaml"
    listing.write_text(yaml.safe_dump({"FP32NodeInstanceNames": device.overflows}))
    cured = open_device(model, store, backend=fp16(listing))
    feed(cured, [(0, 0, TOKENS)])
    assert cured.overflows == []
    for text, message in (("FP32NodeInstanceNames: [absent]", "absent"), ("- a", "must be YAML")):
        listing.write_text(text)
        with pytest.raises(ConfigError, match=message):
            open_device(model, store, backend=fp16(listing))


@pytest.mark.parametrize("family", ["deepseek-v3", "gpt-oss"])
def test_routing_biases_far_from_zero_choose_as_well_as_centred_ones(family, tmp_path, store):
    """Adding a constant to every bias changes nothing in exact arithmetic."""
    many = dict(n_routed_experts=256, num_experts_per_tok=8, n_group=1, topk_group=1)
    many = many if family == "deepseek-v3" else dict(num_local_experts=64)
    # Many short ones, since one other choice spoils the rest of its text.
    texts = [random_tokens(8, seed) for seed in range(24)]
    errors = []
    for shift in (0, 7 if family == "deepseek-v3" else 500):
        model = make_checkpoint(tmp_path / str(shift), family, **many)
        weights = load_file(f"{model}/model.safetensors")
        for name, weight in weights.items():
            if name.endswith(("e_score_correction_bias", "router.bias")):
                weights[name] = weight / 10 + shift
        save_file(weights, f"{model}/model.safetensors", {"format": "pt"})
        device, oracle = open_device(model, store, backend=fp16()), load_oracle(model)
        gaps = [decode_logprobs(device, 0, t, 1) - oracle_logprobs(oracle, t) for t in texts]
        errors.append(int((np.abs(np.concatenate(gaps)).max(axis=1) > 0.05).sum()))
    centred, shifted = errors
    assert shifted <= 1.3 * centred + 3, errors
