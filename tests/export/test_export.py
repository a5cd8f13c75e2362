"""The exported graph's interface, and checkpoints as people have them."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from scipy.special import log_softmax

from tests.checkpoints.edits import edit_tensors, set_config
from tests.devices import build, checkpoint_of, decode_logprobs, open_device, tiny_spec
from tests.families import TOLERANCE, load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.export.attention import attention
from vllm_qaic.export.exporter import export
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.graph.stored_weights import load_export
from vllm_qaic.store import Store


@pytest.fixture(scope="module")
def graph(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    export(checkpoint_of(tiny("qwen2")), 128, folder)
    model = load_export(folder)
    ProgramSpec(40, 2, ()).apply(model)
    ir.save(model, folder / "lowered.onnx", external_data="lowered.data")
    return folder / "lowered.onnx"


def describe(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in values
    }


def test_the_graph_has_the_cards_interface(graph):
    onnx.checker.check_model(graph, full_check=True)
    model = onnx.load(graph, load_external_data=False)
    caches = {
        f"past_{kind}.{layer}": ["full_batch_size", 2, "ctx_len", 16]
        for layer in range(3)
        for kind in ("key", "value")
    }
    assert describe(model.graph.input) == caches | {
        "input_ids": ["batch_size", "seq_len"],
        "position_ids": ["batch_size", "seq_len"],
        "batch_index": ["batch_size", 1],
    }
    retained = {f"{name}_RetainedState": shape for name, shape in caches.items()}
    assert describe(model.graph.output) == retained | {"logits": ["batch_size", 1, 320]}
    operators = [node.op_type for node in model.graph.node]
    assert (operators.count("CustomRMSNorm"), operators.count("Rotary")) == (7, 6)
    assert not {"Cos", "Sin"} & set(operators)
    assert str(Path.cwd()).encode() not in graph.read_bytes()


def test_the_function_bodies_compute_the_model(graph, tiny):
    """A full context has no INVALID index, so plain onnxruntime can run the graph as it is."""
    session, tokens = onnxruntime.InferenceSession(graph), random_tokens(40)
    feeds = {value.name: np.zeros((2, 2, 40, 16), np.float32) for value in session.get_inputs()}
    feeds |= dict(input_ids=[tokens], position_ids=[list(range(40))], batch_index=[[1]])
    (logits,) = session.run(["logits"], feeds)
    expected = oracle_logprobs(load_oracle(tiny("qwen2")), tokens)[-1]
    np.testing.assert_allclose(log_softmax(logits[0, 0]), expected, atol=TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_checkpoints_load_exactly_whatever_the_config_says(dtype, tmp_path, store):
    model = make_checkpoint(tmp_path, dtype=dtype, shard="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    set_config(tmp_path, dtype="bfloat16")
    tokens = random_tokens(20)
    actual = decode_logprobs(open_device(model, store), 0, tokens, 18)
    expected = oracle_logprobs(load_oracle(model), tokens)[17:]
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (cut_short, "model.safetensors is damaged"),
        (lambda folder: edit_tensors(folder, lambda t: t.pop("lm_head.weight")), "lm_head.weight"),
        (lambda folder: set_config(folder, intermediate_size=96), "wrong shape"),
        (lambda folder: set_config(folder, num_hidden_layers=4), "missing"),
        (lambda f: edit_tensors(f, lambda t: t["model.norm.weight"].fill_(np.nan)), "NaN"),
    ],
)
def test_a_damaged_checkpoint_is_named(damage, message, tmp_path, store):
    model = make_checkpoint(tmp_path)
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        build(model, store)


def test_a_missing_shard_is_named(tmp_path):
    model = make_checkpoint(tmp_path, shard="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        checkpoint_of(model)


def test_an_unknown_attention_argument_is_refused():
    x = torch.zeros(1, 1, 1, 8)
    with pytest.raises(UnsupportedError, match="novelty"):
        attention(torch.nn.Identity(), x, x, x, None, novelty=3.0)


def test_only_what_changed_is_built_again(tmp_path, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))

    def steps(spec=None):
        program = build(model, store, spec)
        return program.exported, program.compiled

    model = make_checkpoint(tmp_path)
    assert steps() == (True, True)
    assert steps() == (False, False)
    for spec in (tiny_spec(slots=2), tiny_spec(chunk=8), tiny_spec(100), tiny_spec(mxfp6=True)):
        assert steps(spec) == (False, True)
    set_config(tmp_path, rms_norm_eps=1e-3)
    assert steps() == (True, True)
    edit_tensors(tmp_path, lambda tensors: tensors["lm_head.weight"][7, 7].add_(1))
    assert steps() == (True, True)
