"""The one check that every family of decoders passes. Building a program checks its graph."""

import json

import numpy as np
import pytest

from tests.devices import backend_for, build_of, decode_logprobs, open_device, tiny_spec
from tests.families import (
    SMOLLM,
    config_class,
    load_oracle,
    make_checkpoint,
    oracle_logprobs,
    random_tokens,
)
from tests.models import census
from tests.models.decoder_check import assert_close, check_logits, check_state_size
from tests.releases import needs_the_pinned_release
from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.models.architectures import DECODER_TYPES
from vllm_qaic.models.census import CENSUS_FILE

# One family for each kind of layer, or of config. The census checks every family.
KINDS = """llama llama-tied-biased llama-3 qwen2 gemma2 gemma3 phi3 gpt2 gptj falcon-40b qwen3-moe
    gpt-oss deepseek-v2 deepseek-v3 deepseek-v32 llama4 gemma4 gemma4-moe bloom mimo-v2 qwen3.5
    nemotron-h mamba kimi-linear""".split()  # noqa: SIM905
ON_EVERY_LIST = """qwen3_5 qwen3_5_moe qwen3_next glm4_moe deepseek_v3 llama4 gemma4_text
    ministral3 nemotron_h""".split()  # noqa: SIM905


def test_the_census_is_of_todays_rows():
    """If not, run `python -m tests.models.census`."""
    needs_the_pinned_release("the census is of the model types that it has")
    entries = json.loads(CENSUS_FILE.read_text())["types"]
    rows = {name: census.fingerprint(name) for name in census.all_types()}
    assert {name: entry["rows"] for name, entry in entries.items()} == rows
    assert len(DECODER_TYPES.intersection(census.decoder_types())) >= 90
    assert DECODER_TYPES.issuperset(ON_EVERY_LIST)


@pytest.mark.timeout(1800)
def test_the_census_holds_for_todays_exporter(tmp_path, store):
    """Verdicts from other code are checked again. `python -m tests.models.census` renews them."""
    entries = json.loads(CENSUS_FILE.read_text())["types"]
    for name in sorted(DECODER_TYPES):
        if entries[name].get("exporter") != census.exporter_digest():
            for index, row in enumerate(census.rows_of(name)):
                model = make_checkpoint(tmp_path / f"{name}-{index}", row)
                config = config_class(row.wrapper or row.model_type).from_pretrained(model)
                spec, backend = tiny_spec(), backend_for("sim", tiny_spec())
                built = build_of(Checkpoint.find(model, config), spec, store).program(backend)
                check_logits(backend.load(built.folder, spec), load_oracle(model))


@pytest.mark.parametrize("backend", ["sim", "reference"])
@pytest.mark.parametrize("family", KINDS)
def test_family_matches_transformers(family, backend, tiny, store):
    device, oracle = open_device(tiny(family), store, backend=backend), load_oracle(tiny(family))
    check_logits(device, oracle)
    check_state_size(device, oracle.config, is_exact=backend == "reference")


def test_longrope_takes_its_short_factors_in_a_short_context(tiny, store):
    device, tokens = open_device(tiny("phi3"), store, tiny_spec(32)), random_tokens(32)
    expected = oracle_logprobs(load_oracle(tiny("phi3")), tokens)[19:]
    assert_close(decode_logprobs(device, 0, tokens, 20), expected)


# Those with experts, and one whose matmuls share a weight.
@pytest.mark.parametrize("family", ["mixtral", "gpt-oss", "deepseek-v3", "gemma3n"])
def test_mxfp6_is_alike_on_the_simulator_and_the_reference(family, tiny, store):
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
