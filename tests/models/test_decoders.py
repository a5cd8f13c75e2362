"""The one check that every family of decoders passes. Building a program checks its graph."""

import numpy as np
import pytest

from tests.devices import CHUNK, CONTEXT, decode_logprobs, feed, open_device, tiny_spec
from tests.families import FAMILIES, SMOLLM, TOLERANCE, load_oracle, oracle_logprobs, random_tokens
from vllm_qaic.models.architectures import DECODER_TYPES
from vllm_qaic.models.size import measure


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


def test_every_listed_architecture_has_a_family():
    assert {family.model_type for family in FAMILIES.values()} == DECODER_TYPES


@pytest.mark.parametrize("backend", ["sim", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers(family, backend, tiny, store):
    device, oracle = open_device(tiny(family), store, backend=backend), load_oracle(tiny(family))
    # The oracle always gets a whole context, since LongRoPE goes by the length.
    first, second, beside = (random_tokens(CONTEXT, seed) for seed in range(3))
    feed(device, [(0, 0, beside[:7])])

    # Past every window and original RoPE length, then a shorter request in the same slot.
    for tokens, prompt, stop in ((first, 2 * CHUNK + 5, CONTEXT), (second, 2, 6)):
        expected = oracle_logprobs(oracle, tokens)[prompt - 1 : stop]
        assert_close(decode_logprobs(device, 2, tokens[:stop], prompt), expected)

    # Slot 0 has been an idle row all along. Now two rows share a run.
    actual = feed(device, [(2, 6, second[6:7]), (0, 7, beside[7:8])])
    assert_close(actual, [oracle_logprobs(oracle, second)[6], oracle_logprobs(oracle, beside)[7]])

    size = measure(oracle.config)
    planned = size.kv_per_token * CONTEXT + size.state_per_slot
    assert sum(np.prod(tensor.shape[1:]) for tensor in device.signature.states.values()) >= planned
    if backend == "reference":
        assert (
            sum(np.prod(tensor.shape[1:]) for tensor in device.signature.states.values()) == planned
        )


def test_longrope_takes_its_short_factors_in_a_short_context(tiny, store):
    device, tokens = open_device(tiny("phi3"), store, tiny_spec(32)), random_tokens(32)
    expected = oracle_logprobs(load_oracle(tiny("phi3")), tokens)[19:]
    assert_close(decode_logprobs(device, 0, tokens, 20), expected)


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss", "deepseek-v3"])
def test_experts_in_mxfp6_are_alike_on_the_simulator_and_the_reference(family, tiny, store):
    tokens, spec = random_tokens(30), tiny_spec(mxfp6=True)
    sim, reference = (
        decode_logprobs(open_device(tiny(family), store, spec, backend), 0, tokens, 5)
        for backend in ("sim", "reference")
    )
    exact = oracle_logprobs(load_oracle(tiny(family)), tokens)[4:]
    # The simulator also rounds activations, which now and then changes a choice of experts.
    assert np.median(abs(sim - reference)) < 0.5 * np.median(abs(exact - reference))


@pytest.mark.parametrize(
    ("model", "lengths"), [(SMOLLM, (299, 1, 127, 128, 129)), ("openai-community/gpt2", (129,))]
)
def test_real_weights_match_transformers(model, lengths, store):
    device, oracle = open_device(model, store, tiny_spec(300, 2, 128)), load_oracle(model)
    for length in lengths:
        tokens = random_tokens(length + 1, vocab=49152)
        expected = oracle_logprobs(oracle, tokens)[length - 1 :]
        assert_close(decode_logprobs(device, 1, tokens, length), expected)
