"""With subfunctions, the compiler gets a call for each layer, and the answers stay the same."""

import json
from contextlib import closing
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import yaml

from tests.backends.test_every_program import graphs  # noqa: F401
from tests.devices import CHUNK, build, card, decode_logprobs, open_device, tiny_spec
from tests.families import load_oracle, oracle_logprobs, random_tokens, tiny_config
from tests.stand_in.compiler_inputs import Rejected
from tests.stand_in.inlining import Inliner
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph import names
from vllm_qaic.graph.finalise import finalise
from vllm_qaic.graph.folding import fold_layers, is_layer_call
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.tools.conformance.self_test import features
from vllm_qaic.tools.conformance.self_test.bench import Bench, plain_with

SPEC = tiny_spec(passes=[Subfunctions()])
# Past a chunk, and past the tiny models' window.
TOKENS, PROMPT = random_tokens(2 * CHUNK), CHUNK + 1


def layers(model):
    return [node.op_type for node in model.graph.node if node.op_type.startswith("DecoderLayer")]


def answers(model, store, spec, backend):
    device = open_device(model, store, spec, backend)
    try:
        return decode_logprobs(device, 1, TOKENS, PROMPT)
    finally:
        device.close()


@pytest.mark.parametrize(
    ("family", "kinds"),
    [("llama", "000"), ("gpt-oss", "0101"), ("qwen3.5", "010")],
)
def test_layers_of_a_kind_share_a_function(family, kinds, tiny, store, sdk, graphs):  # noqa: F811
    sdk.configure(exact_state=True)
    actual = answers(tiny(family), store, SPEC, card(sdk))
    expected = oracle_logprobs(load_oracle(tiny(family)), TOKENS)[PROMPT - 1 :]
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    found = layers(graphs[0])
    assert len(found) == len(kinds) > len(set(found))
    # Each kind has one function. With rings, a layer with a window is a kind of its own.
    assert len(set(zip(kinds, found, strict=True))) == len(set(kinds))


def test_weights_and_states_keep_their_formats(tiny, store, sdk, graphs):  # noqa: F811
    flat = tiny_spec(mxfp6=True, mxint8_kv=True)
    spec = flat.with_passes(Subfunctions())
    actual, expected = (answers(tiny("llama"), store, s, card(sdk)) for s in (spec, flat))
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    exact = oracle_logprobs(load_oracle(tiny("llama")), TOKENS)[PROMPT - 1 :]
    assert np.abs(actual - np.asarray(exact)).max() > 0.05


def test_adapters_in_a_subfunction(sdk, graphs, tmp_path, monkeypatch):  # noqa: F811
    """The self-test's own probes, with the second one's program folded too."""
    with closing(Bench(tmp_path, card(sdk))) as bench:
        features.subfunctions(bench)
        monkeypatch.setattr(features, "plain_with", partial(plain_with, Subfunctions()))
        features.lora(bench)
    assert list(map(layers, graphs)) == [["DecoderLayer0"] * 2] * 2


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_stages_and_float32_lists(family, tiny, store, sdk, graphs):  # noqa: F811
    config = card(sdk, num_devices=2, stages=2)
    folder = build(tiny(family), store, SPEC, config).folder
    count = len(layers(graphs[0]))
    parts = json.loads((folder / "partition.json").read_text())["partitions"]
    calls = [[n for n in p["nodeList"] if n.startswith("layers.")] for p in parts]
    assert list(map(len, calls)) == [count // 2, count - count // 2]
    if family == "gemma3":
        listed = yaml.safe_load((folder / "node_precision.yaml").read_text())
        nodes = [node for function in graphs[0].functions for node in function.node]
        norms = {node.output[0] for node in nodes if node.op_type == "CustomRMSNorm"}
        assert norms and norms <= set(listed["FP32NodeInstanceNames"])


def test_depth_adds_only_calls():
    def sizes(depth):
        config = tiny_config("llama", num_hidden_layers=depth)
        spec = SPEC.with_passes(Adapters(2, 8, ("q_proj", "down_proj")))
        model = trace_without_weights(config)
        spec.apply(model)
        finalise(model, spec.specialisations(), subfunctions=True)
        fold_layers(model)
        assert len({node.op_type for node in model.graph if is_layer_call(node)}) == 1
        return len(model.graph), sum(map(len, model.functions.values()))

    nodes, in_functions = sizes(2)
    assert sizes(5) == (nodes + 3, in_functions)


def branching_model():
    """Each layer has an If on a shape, whose branches read a weight and a value of the layer."""
    layer = """
        s{n}_RetainedState = Add(s{n}, h{n})
        y{n} = If(alone) <
            then_branch = t () => (float[B,2] a{n}) {{ a{n} = MatMul(s{n}_RetainedState, w{n}) }},
            else_branch = e () => (float[B,2] b{n}) {{
                m{n} = Mul(s{n}_RetainedState, h{n})
                b{n} = Reshape(m{n}, shape)
            }}
        >
        h{next} = Add(h{n}, y{n})
    """
    text = f"""
    <ir_version: 8, opset_import: ["": 17]>
    g (float[B,2] input_ids, float[B,2] s0, float[B,2] s1)
        => (float[B,2] logits, float[B,2] s0_RetainedState, float[B,2] s1_RetainedState)
        <float[2,2] w0 = {{1, 2, 3, 4}}, float[2,2] w1 = {{5, 6, 7, 9}}, int64[1] one = {{1}}>
    {{
        shape = Shape(input_ids)
        rows = Shape<end = 1>(input_ids)
        alone = Equal(rows, one)
        h0 = Neg(input_ids)
        {layer.format(n=0, next=1)}
        {layer.format(n=1, next=2)}
        logits = Neg(h2)
    }}"""
    model = ir.from_onnx_text(text)
    for value in (*model.graph.inputs[1:], *model.graph.outputs[1:]):
        value.name = f"past_key.{value.name[1:]}"
    nodes = list(model.graph)[4:-1]
    for at, node in enumerate(nodes):
        node.meta[names.LAYER] = str(2 * at // len(nodes))
    return model


@pytest.mark.parametrize("rows", [1, 3])
def test_a_branch_reads_the_values_of_its_own_layer(rows):
    flat, folded = branching_model(), branching_model()
    fold_layers(folded)
    proto = ir.to_proto(folded)
    assert layers(proto) == ["DecoderLayer0"] * 2
    onnx.checker.check_model(proto)
    Inliner(proto, None, sub_functions=True)
    random = np.random.default_rng(0)
    feed = {value.name: random.random((rows, 2), np.float32) for value in flat.graph.inputs}
    actual, expected = (
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
        for model in (proto, ir.to_proto(flat))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_the_stand_in_refuses_a_shape_that_is_a_parameter():
    """So the tests above can fail."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "own": 1]>
        g (float[1] x) => (float[1] y) { s = Shape(x) y = own.Layer(x, s) }
        <domain: "own", opset_import: ["": 17]>
        Layer (x, s) => (y) { y = Expand(x, s) }
    """)
    with pytest.raises(Rejected, match="non-constant repeats"):
        Inliner(model, None, sub_functions=True)
