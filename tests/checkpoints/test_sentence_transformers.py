"""Every module and field of a sentence-transformers model is applied, or refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from transformers import AutoTokenizer
from vllm.tokenizers import cached_tokenizer_from_config

from tests.checkpoints.edits import configure, set_config
from tests.engine.test_pooling import assert_close, embed, keys, stacked
from tests.engines import engine
from tests.families import make_checkpoint
from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.features.pooling.saved_model import SavedModel
from vllm_qaic.graph.passes.pooling import Pool
from vllm_qaic.model_files import read_json

TEXTS = ["A cat sleeps.", "It rains."]
GENERAL = "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory, byte_tokenizer):
    modules = (models.Pooling(64, "mean"), models.Dense(64, 24), models.Normalize())
    return stacked(tmp_path_factory.mktemp("embedder"), byte_tokenizer, "bert", *modules)[0]


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_a_saved_width_and_files_with_a_byte_order_mark(model):
    set_config(model, GENERAL, truncate_dim=10)
    oracle = SentenceTransformer(str(model))
    for name in (GENERAL, "modules.json", "sentence_bert_config.json", "*/config.json"):
        for file in model.glob(name):
            file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    for settings, again in (({}, False), (keys(normalize=True), True)):
        with engine(str(model), skip_tokenizer_init=False, **settings) as llm:
            assert_close(embed(llm, TEXTS), oracle.encode(TEXTS, normalize_embeddings=again))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (GENERAL, dict(next_years_field=3)),
        (GENERAL, dict(model_type="SparseEncoder")),
        (GENERAL, dict(similarity_fn_name="jaccard")),
        ("sentence_bert_config.json", dict(processing_kwargs={"text": {"max_length": 4}})),
        ("sentence_bert_config.json", dict(modality_config={"message": {"method": "forward"}})),
        ("2_Dense/config.json", dict(use_residual=True)),
        ("2_Dense/config.json", dict(module_input_name="token_embeddings")),
        ("1_Pooling/config.json", dict(pooling_mode_median=True)),
    ],
)
def test_a_field_that_is_not_applied_is_refused(file, changes, model):
    set_config(model, file, **changes)
    with pytest.raises(UnsupportedError, match=next(iter(changes))):
        configure(model)


@pytest.mark.parametrize("change", [dict(max_seq_length="64"), dict(do_lower_case="false")])
def test_a_value_of_the_wrong_type_is_named(change, model):
    set_config(model, "sentence_bert_config.json", **change)
    with pytest.raises((CheckpointError, UnsupportedError), match=next(iter(change))):
        SavedModel(str(model), None)


def test_the_older_names_of_the_transformers_file(model):
    set_config(model, "sentence_bert_config.json", query_length=4)
    (model / "sentence_bert_config.json").rename(model / "sentence_xlm-roberta_config.json")
    with pytest.raises(UnsupportedError, match="query_length"):
        configure(model)


@pytest.mark.parametrize("name", ["modules.json", "sentence_bert_config.json", GENERAL])
def test_a_fault_of_the_hub_does_not_change_the_pooling(name, saved, hub):
    shutil.copytree(saved, hub.folder)
    hub.failing.add(name)
    with pytest.raises(CheckpointError, match=f"Cannot fetch {name}"):
        configure(hub.name)
    hub.failing.clear()
    assert configure(hub.name).qaic_plan.spec.find(Pool).method == "MEAN"


def test_a_default_prompt_that_is_not_saved_is_named(model):
    set_config(model, GENERAL, default_prompt_name="passage")
    with pytest.raises(CheckpointError, match="default_prompt_name='passage'"):
        configure(model)


def test_the_length_that_is_saved_with_the_tokenizer(saved, model):
    oracle = SentenceTransformer(saved)
    oracle.max_seq_length = 24
    oracle.save(str(model), create_model_card=False)
    assert configure(model).model_config.max_model_len == 24


@pytest.fixture
def gated(saved, hub, monkeypatch):
    """The hub's model needs a token, and this machine has none."""
    shutil.copytree(saved, hub.folder)
    hub.token = "hf_granted"
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(hub.cache / "token"))
    return hub


def test_a_gated_embedder_loads_with_hf_token(gated):
    config = configure(gated.name, hf_token=gated.token, skip_tokenizer_init=False)
    assert (
        config.qaic_plan.spec.find(Pool).method == "MEAN"
        and len(config.qaic_plan.settings.pooling.modules.dense) == 1
    )
    assert cached_tokenizer_from_config(config.model_config).encode("a")
    # The next engine of this process does not get that token.
    shutil.rmtree(gated.cache)
    with pytest.raises(CheckpointError, match="No token was sent"):
        configure(gated.name)


@pytest.mark.parametrize(
    ("token", "told"), [(None, "401.*No token"), ("hf_other", "403.*no access")]
)
def test_a_gated_model_gives_the_hubs_reason(gated, token, told):
    for read in (
        lambda: configure(gated.name, hf_token=token),
        lambda: read_json(gated.name, "modules.json", token=token),
    ):
        with pytest.raises(CheckpointError, match=f"{told}.*HF_TOKEN") as raised:
            read()
        assert f"Access to model {gated.name} is restricted" in str(raised.value)
        assert "hf_other" not in str(raised.value)


def test_a_cross_encoder_with_more_modules(tmp_path, byte_tokenizer):
    base = make_checkpoint(tmp_path / "base", "bert", task="classify", num_labels=1)
    AutoTokenizer.from_pretrained(byte_tokenizer, model_max_length=64).save_pretrained(base)
    oracle = CrossEncoder(base, prompts={"ask": "Q: "}, default_prompt_name="ask")
    model = str(tmp_path / "model")
    oracle.append(models.Dense(1, 1, True, torch.nn.Tanh(), module_input_name="scores"))
    oracle.save(model, create_model_card=False)
    set_config(model, "sentence_bert_config.json", do_lower_case=True)
    with engine(model, skip_tokenizer_init=False) as llm:
        (result,) = llm.score(*TEXTS, use_tqdm=False)
    assert_close(result.outputs.score, CrossEncoder(model).predict([TEXTS])[0])

    listed = json.loads(Path(model, "modules.json").read_text())
    listed[1]["type"] = "sentence_transformers.models.LayerNorm"
    Path(model, "modules.json").write_text(json.dumps(listed))
    with pytest.raises(UnsupportedError, match="LayerNorm"):
        configure(model)
