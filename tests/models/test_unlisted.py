"""An architecture that is not listed is served only if a small copy agrees with transformers."""

from importlib.metadata import version

import pytest
import torch
from transformers import AutoConfig, Ministral3Config
from transformers.models.cohere import modeling_cohere
from vllm import EngineArgs

from tests.devices import backend_for, tiny_spec
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import (
    Family,
    decoder_families,
    load_oracle,
    make_checkpoint,
    random_tokens,
    tiny_config,
)
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.frontend.trial import require_agreement
from vllm_qaic.models import census
from vllm_qaic.models.tiny_model import random_model, tiny_configs
from vllm_qaic.store import Store


@pytest.fixture(autouse=True)
def no_decoder_is_listed(monkeypatch):
    monkeypatch.setattr("vllm_qaic.models.architectures.DECODER_TYPES", frozenset())


def trial(model_type, store, task="generate", **config):
    small = tiny_config(Family("", model_type, config=config))
    require_agreement(small, task, backend_for("sim", tiny_spec()).info(), store)


def test_one_that_agrees_is_served_and_tried_only_once(tmp_path, logged):
    model = make_checkpoint(tmp_path, Family("", "olmo3", config=dict(sliding_window=20)))
    with engine(model) as llm:
        (result,) = generate(llm, [random_tokens(37)], max_tokens=4, logprobs=-1)
    assert_logprobs_match(result, load_oracle(model))
    assert "is not listed" in "".join(before := logged())
    EngineArgs(model, skip_tokenizer_init=True).create_engine_config()
    assert "is not listed" not in "".join(logged()[len(before) :])


def test_other_latent_attention_passes_the_trial(store):
    trial("minicpm3", store, num_key_value_heads=4, num_hidden_layers=1, q_lora_rank=32)


def test_an_encoder_is_tried_too(store, logged):
    trial("electra", store, "classify", embedding_size=32)
    assert any("electra is not listed" in line for line in logged())


def test_one_that_differs_across_chunks_is_refused(store, monkeypatch):
    # Each token takes in the sum of those before it, which a later chunk no longer has.
    stock = modeling_cohere.CohereMLP.forward
    monkeypatch.setattr(modeling_cohere.CohereMLP, "forward", lambda m, x: stock(m, x).cumsum(1))
    with pytest.raises(UnsupportedError, match=r"'cohere'.*differ from transformers"):
        trial("cohere", store)


def test_the_trial_passes_each_length_in_the_config(store, monkeypatch):
    """Ministral 3 scales its queries from position 16,384 on. Here the export forgets to."""
    rope = Ministral3Config().rope_parameters
    settings = dict(head_dim=16, rope_parameters=rope, max_position_embeddings=2**18)
    trial("ministral3", store, **settings)

    def no_scales(decoder, positions):
        decoder.register_buffer("query_scales", torch.ones(positions, 1))

    monkeypatch.setattr("vllm_qaic.export.exporter.tabulate_query_scales", no_scales)
    with pytest.raises(UnsupportedError, match="differ from transformers"):
        trial("ministral3", store, rms_norm_eps=1e-4, **settings)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3_next", {}),
        ("qwen3_5_moe_text", {}),
        ("glm4_moe", dict(num_hidden_layers=92, head_dim=128)),
        ("falcon_h1", {}),
    ],
)
def test_the_copy_of_a_large_model_is_small_and_has_each_kind_of_layer(model_type, config):
    large = AutoConfig.for_model(model_type, **config)
    small = random_model(*tiny_configs(large, "generate"), "generate")
    assert sum(weight.nbytes for weight in small.parameters()) < 200e6
    kinds = [set(getattr(c, "layer_types", None) or ()) for c in (large, small.config)]
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize(
    ("model_type", "config", "named"),
    [
        ("dbrx", decoder_families()["dbrx"].config, "dbrx"),
        ("falcon", dict(alibi=True), "mask|bias"),
    ],
)
def test_attention_that_is_not_implemented_is_named(model_type, config, named, tmp_path):
    model = make_checkpoint(tmp_path, Family("", model_type, config=config))
    with pytest.raises(UnsupportedError, match=named):
        EngineArgs(model, skip_tokenizer_init=True).create_engine_config()


@pytest.mark.parametrize(("model_type", "task"), [("cohere", "generate"), ("bert", "embed")])
def test_a_listed_one_is_tried_on_another_transformers(
    model_type, task, tmp_path, monkeypatch, logged
):
    monkeypatch.setattr("vllm_qaic.models.architectures.DECODER_TYPES", {"cohere"})
    store = Store(tmp_path)
    monkeypatch.setattr(census, "TRANSFORMERS", version("transformers"))
    trial(model_type, store, task)
    assert not (tmp_path / "trials").exists()
    monkeypatch.setattr(census, "TRANSFORMERS", "5.0.0")
    trial(model_type, store, task)
    assert any("listed for transformers 5.0.0 only" in line for line in logged())
