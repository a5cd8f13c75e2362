"""Every tensor of a checkpoint is used, is known to be harmless, or is refused by name."""

import pytest
import torch

from tests.checkpoints.edits import configure, edit_tensors, set_config
from tests.devices import checkpoint_of
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import load_oracle, make_checkpoint, random_tokens
from vllm_qaic.checkpoints.lazy import read
from vllm_qaic.errors import CheckpointError


@pytest.mark.parametrize(
    ("family", "saved", "edited", "named"),
    [
        ("llama", dict(attention_bias=True), dict(attention_bias=False), "k_proj.bias"),
        ("llama", {}, dict(num_hidden_layers=2), "layers.2"),
        ("gpt2", {}, dict(n_layer=1), r"h\.1"),
        ("qwen3", {}, dict(model_type="llama", architectures=["LlamaForCausalLM"]), "k_norm"),
    ],
)
def test_a_config_that_leaves_tensors_out_is_refused(family, saved, edited, named, tmp_path):
    model = make_checkpoint(tmp_path, family, **saved)
    set_config(model, **edited)
    with pytest.raises(CheckpointError, match=f"not used.*{named}"):
        configure(model)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("generate", "model.layers.0.self_attn.q_proj.lora_A.weight"),
        ("generate", "model.layers.0.mlp.up_proj.weight_scale"),
        ("embed", "linear.weight"),
        ("embed", "encoder.layer.0.attention.self.distance_embedding.weight"),
    ],
)
def test_a_tensor_of_an_unknown_kind_is_refused(task, name, tmp_path):
    model = make_checkpoint(tmp_path, "llama" if task == "generate" else "bert", task=task)
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(2, 2)}))
    with pytest.raises(CheckpointError, match=name):
        configure(model)


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_harmless_tensors_change_nothing(task, tmp_path):
    model = make_checkpoint(tmp_path, "mistral", num_nextn_predict_layers=1)
    oracle = load_oracle(model, task)
    more = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "v_head.summary.bias"]
    more.append("model.layers.3.eh_proj.weight")
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(2) for name in more}))
    loaded = checkpoint_of(model).load(task).state_dict()
    for name, weight in oracle.state_dict().items():
        assert torch.equal(read(loaded[name]), weight)


def test_one_weight_under_two_names_is_refused(tmp_path):
    model, name = make_checkpoint(tmp_path), "layers.0.mlp.up_proj.weight"
    edit_tensors(model, lambda tensors: tensors.update({name: tensors[f"model.{name}"] + 1}))
    with pytest.raises(CheckpointError, match=f"{name} are one weight"):
        configure(model)


def test_an_embedder_leaves_a_masked_lm_head_aside(tmp_path):
    model = make_checkpoint(tmp_path, "bert", task="embed")
    head = {name: torch.ones(2) for name in ("head.dense.weight", "decoder.bias")}
    edit_tensors(model, lambda tensors: tensors.update(head))
    assert configure(model).qaic_plan.spec.task == "embed"


def test_a_head_of_its_own_is_used_though_the_config_ties_it(tmp_path):
    model = make_checkpoint(tmp_path)
    set_config(model, tie_word_embeddings=True)
    head = read(checkpoint_of(model).load().lm_head.weight)
    assert torch.equal(head, load_oracle(model).lm_head.weight)


def test_fewer_layers_by_an_override_are_meant(tmp_path, logged):
    model = make_checkpoint(tmp_path)
    with engine(model, hf_overrides=dict(num_hidden_layers=2)) as llm:
        (result,) = generate(llm, [random_tokens(20)], max_tokens=2, logprobs=-1)
    assert any("only 2 of the model's 3 layers" in line for line in logged())
    set_config(model, num_hidden_layers=2)
    assert_logprobs_match(result, load_oracle(model))
    # The program for these very settings is in the cache.
    with pytest.raises(CheckpointError, match=r"layers\.2"):
        configure(model)
