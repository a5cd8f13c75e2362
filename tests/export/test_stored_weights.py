"""16-bit and 4-bit weights stay so, from the checkpoint to each back end's program."""

import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from vllm import SamplingParams

from tests.adapters import adapted_oracle, make_adapter
from tests.checkpoints.edits import edit_tensors
from tests.devices import build, card, checkpoint_of, decode_logprobs, open_device, tiny_spec
from tests.engines import assert_logprobs_match, engine
from tests.families import (
    FP16_TOLERANCE,
    TOLERANCE,
    load_oracle,
    make_checkpoint,
    oracle_logprobs,
    random_tokens,
)
from tests.models.quantisers import QUANTISERS
from tests.stand_in import compiler as stand_in_compiler
from vllm_qaic.backends.card import compiler
from vllm_qaic.checkpoints.random_checkpoint import RandomCheckpoint
from vllm_qaic.cost.graph_work import WorkCounter
from vllm_qaic.cost.memory import four_bit_saving
from vllm_qaic.cost.products import card_footprint
from vllm_qaic.errors import CacheError
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.models.four_bit import four_bit_layouts
from vllm_qaic.models.measure import measure
from vllm_qaic.program.disk import stored_bytes
from vllm_qaic.store import Store


def assert_matches(model, oracle, store, backend, spec=None):
    tokens = random_tokens(20)
    device = open_device(model, store, spec, backend)
    actual = decode_logprobs(device, 0, tokens, 18)
    device.close()
    tolerance = TOLERANCE if isinstance(backend, str) else FP16_TOLERANCE
    np.testing.assert_allclose(actual, oracle_logprobs(oracle, tokens)[17:], atol=tolerance)


@pytest.fixture
def given(sdk, monkeypatch):
    """The graphs that the compiler gets, each with the weights that were written for it alone."""
    graphs = []

    def record(command, *_):
        path = next(word for word in command if word.startswith("-m=")).removeprefix("-m=")
        onnx.checker.check_model(path)
        graph = ir.load(path).graph
        tensors = [value.const_value for value in graph.initializers.values()]
        own = [t for t in tensors if str(getattr(t, "location", "")).startswith("compiling")]
        graphs.append((graph, [tensor.name for tensor in own]))
        assert stand_in_compiler.main(sdk.root, command) == 0

    monkeypatch.setattr(compiler, "run_compiler", record)
    for name, value in sdk.environ.items():
        monkeypatch.setenv(name, value)
    return graphs


def test_a_bfloat16_checkpoint_is_stored_once(tmp_path, sdk, given):
    model = make_checkpoint(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    store = Store(tmp_path / "cache")
    oracle = load_oracle(model)
    for backend in ("sim", "reference", card(sdk)):
        assert_matches(model, oracle, store, backend)
    (export,) = store.root.glob("exports/[!.]*")
    assert not list(export.glob("compiling*"))
    weights = ir.load(export / "model.onnx").graph.initializers
    tensors = [value.const_value for name, value in weights.items() if "weight" in name]
    stored = sum(getattr(tensor, "length", 0) or 0 for tensor in tensors)
    expected = stored_bytes(measure(checkpoint_of(model).config), False, False, False).export
    assert stored == pytest.approx(expected, rel=0.02)
    assert stored < 1.02 * (tmp_path / "model/model.safetensors").stat().st_size

    ((graph, copied),) = given
    # The norms are stored in float32, and narrowed for the compiler.
    (head,) = (name for name in copied if "norm" not in name and "rotary" not in name)
    assert head.endswith(".T")
    direct = [n.inputs[1] for n in graph if n.op_type == "MatMul" and n.inputs[1].is_initializer()]
    assert len(direct) == 7 * oracle.config.num_hidden_layers + 1
    assert {weight.dtype for weight in direct} == {ir.DataType.FLOAT16}
    wide = [
        value.name for node in graph for value in node.outputs if value.dtype == ir.DataType.FLOAT
    ]
    assert wide == ["logits"]


def test_weights_that_fp16_cannot_hold_stay_float32(tmp_path, store, sdk, given):
    def rescale(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 2.0**-24
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 2.0**24

    model = make_checkpoint(tmp_path / "model", "mixtral", dtype=torch.bfloat16)
    edit_tensors(tmp_path / "model", rescale)
    for backend in ("sim", card(sdk)):
        assert_matches(model, load_oracle(model), store, backend)
    weights = given[0][0].initializers
    assert weights["model.layers.0.self_attn.o_proj.weight.T"].dtype == ir.DataType.FLOAT
    assert {w.dtype for w in weights.values() if len(w.shape) == 3} == {ir.DataType.FLOAT16}


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "gpt-oss", "qwen3.5", "gpt2"])
def test_an_all_fp16_graph_is_right_in_fp16(family, tmp_path, store, sdk, given):
    model = make_checkpoint(tmp_path / "model", family, dtype=torch.bfloat16)
    sdk.configure(fp16=True)
    device = open_device(model, store, tiny_spec(passes=[ExpertForms(4)]), card(sdk))
    tokens = random_tokens(24)
    actual = decode_logprobs(device, 0, tokens, 18)
    device.close()
    error = np.abs(actual - oracle_logprobs(load_oracle(model), tokens)[17:])
    assert 1e-5 < np.median(error) < 0.02


def test_a_full_disk_is_foreseen(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CacheError, match=r"for the export.*is free.*VLLM_CACHE_ROOT"):
        build(tiny("llama"), Store(tmp_path / "cache"))
    assert not (tmp_path / "cache/exports").exists()


@pytest.mark.parametrize("kind", QUANTISERS)
def test_the_config_tells_which_weights_stay_4_bit(kind, tmp_path):
    model, oracle = QUANTISERS[kind](tmp_path)
    checkpoint = checkpoint_of(model)
    found = {}
    for name, weight in checkpoint.load().named_parameters():
        if weight.four_bit:
            torch.testing.assert_close(weight.four_bit().weight(), oracle.get_parameter(name))
            found[name] = weight.four_bit().packed()[0]
    assert found == four_bit_layouts(checkpoint.config)
    assert bool(found) == (not kind.startswith(("fp8", "w8", "uneven", "mxfp4", "nvfp4", "gptq-8")))


@pytest.mark.parametrize("kind", ["gptq", "w4a16-asymmetric"])
def test_4_bit_weights_reach_every_back_end(kind, tmp_path, store, sdk, given):
    model, oracle = QUANTISERS[kind](tmp_path)
    for backend in ("sim", "reference", card(sdk)):
        assert_matches(model, oracle, store, backend)
    ((graph, copied),) = given
    assert not copied
    simulated = ir.load(build(model, store).folder / "model.onnx").graph
    # One of the simulator's nodes has an output for each weight that shares its input.
    for nodes, operator in ((graph, "MatMulNBits"), (simulated, "LinearFourBit")):
        count = sum(len(node.outputs) for node in nodes if node.op_type == operator)
        assert count == 7 * oracle.config.num_hidden_layers


def test_a_4_bit_layer_takes_an_adapter(tmp_path):
    model, _ = QUANTISERS["awq"](tmp_path)
    meant = str(tmp_path / "meant")
    adapter = make_adapter(tmp_path / "adapter", meant)
    with engine(model, enable_lora=True) as llm:
        sampling = SamplingParams(max_tokens=3, temperature=0, logprobs=-1, detokenize=False)
        prompt = {"prompt_token_ids": random_tokens(20)}
        (result,) = llm.generate([prompt], sampling, lora_request=adapter)
        memory = llm.llm_engine.vllm_config.qaic_plan.main.memory
    assert_logprobs_match(result, adapted_oracle(meant, adapter))
    assert memory.matmul_weights < 2 * measure(checkpoint_of(model).config).size.matmul_weights


def test_random_weights_are_4_bit_where_the_config_says(tmp_path):
    config = checkpoint_of(QUANTISERS["gptq"](tmp_path)[0]).config
    weights = RandomCheckpoint(tmp_path, (), config).load().named_parameters()
    found = {name: w.four_bit().packed()[0] for name, w in weights if w.four_bit}
    assert found and found == four_bit_layouts(config)


def test_the_plan_counts_4_bit_weights_from_the_config(tmp_path):
    config = checkpoint_of(QUANTISERS["awq"](tmp_path)[0]).config
    model = trace_without_weights(config)
    spec = tiny_spec(passes=[FourBitWeights()])
    spec.apply(model)
    work = WorkCounter(model).count(spec.symbols(spec.shapes[0]))
    # Each group of 32 has an fp16 scale and a 4-bit zero point.
    assert 8 * work.packed_bytes / work.packed_weights == 4 + 20 / 32
    saving = four_bit_saving(measure(config), card_footprint(False, False), FourBitWeights())
    assert saving == 2 * work.packed_weights - work.packed_bytes
