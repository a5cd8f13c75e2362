"""MXFP6 and MXINT8: the worked blocks of the formats, then whole models."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from transformers import AttentionInterface, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.devices import decode_logprobs, open_device, tiny_spec
from tests.families import SMOLLM, load_oracle, oracle_logprobs, random_tokens
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.microscaling import round_mxfp6, round_mxint8_in_graph


def by_block(values, largest_exponent, round_elements):
    """The specification, spelt out one block at a time."""
    rounded = np.zeros_like(values)
    for start in range(0, values.shape[-1], 32):
        block = values[..., start : start + 32]
        exponent = np.frexp(np.abs(block).max(-1, keepdims=True))[1] - 1 - largest_exponent
        rounded[..., start : start + 32] = np.ldexp(
            round_elements(np.ldexp(block, -exponent)), exponent
        )
    return rounded


def to_e2m3(values):
    return values.astype(ml_dtypes.float6_e2m3fn).astype(np.float32)


def spec_mxfp6(values):
    """A card's block exponent is one above the specification's."""
    return by_block(values, 1, to_e2m3)


def ocp_mxfp6(values):
    return round_mxfp6(values, "ocp")


def spec_mxint8(values):
    return by_block(values, 0, lambda x: np.clip(np.rint(x * 64), -127, 127) / 64)


def round_mxint8(values):
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="g"), ir_version=10)
    editor = Editor(model, "test")
    given = editor.add_input("x", ir.DataType.FLOAT, values.shape)
    rounded = round_mxint8_in_graph(editor, given, values.shape[-1])
    rounded.type = given.type
    model.graph.outputs.append(rounded)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    return session.run(None, {"x": values})[0]


@pytest.mark.parametrize(
    ("rounding", "block", "decoded"),
    [
        (ocp_mxfp6, [1, 0.3, -0.7, 0.01, 0.04], [1, 0.3125, -0.6875, 0, 0.03125]),
        (round_mxfp6, [1, 0.3, -0.7, 0.01, 0.04], [1, 0.3125, -0.6875, 0, 0.0625]),
        (ocp_mxfp6, [7.9, 4.25, 4.75, -2.125, 0.0625, 0.1875], [7.5, 4, 5, -2, 0, 0.25]),
        (round_mxfp6, [7.9, 4.25, 4.75, -2.125, 0.125, 0.375], [8, 4, 5, -2, 0, 0.5]),
        (round_mxfp6, [0, 0], [0, 0]),
        (round_mxint8, [3, 1, -0.1, 0.02, 0.01], [3, 1, -0.09375, 0.03125, 0]),
        (
            round_mxint8,
            [1.999, -1.999, 0.0234375, 0.0390625, 0.5],
            [1.984375, -1.984375, 0.03125, 0.03125, 0.5],
        ),
        (round_mxint8, [0, 0], [0, 0]),
    ],
)
def test_worked_blocks(rounding, block, decoded):
    assert rounding(np.array([block], np.float32)).tolist() == [decoded]


@pytest.mark.parametrize("length", [32, 48, 128])
@pytest.mark.parametrize(
    ("ours", "spec"),
    [
        (round_mxfp6, spec_mxfp6),
        (ocp_mxfp6, lambda values: by_block(values, 2, to_e2m3)),
        (round_mxint8, spec_mxint8),
    ],
)
def test_rounding_follows_the_specification(ours, spec, length):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((3000, length)) * 10.0 ** rng.integers(-9, 9, (3000, 1))
    # Coarse values land on ties and on exact powers of two.
    values[:1000] = rng.integers(-64, 65, (1000, length)) / 16
    values = values.astype(np.float32)
    np.testing.assert_array_equal(ours(values), spec(values))


def mean_kl(truth, other):
    return float((np.exp(truth) * (truth - other)).sum(-1).mean())


def test_mxfp6_is_far_closer_to_rounded_weights_than_to_float32(store):
    text = (
        "The river rises in the hills and runs south through farms and small towns. In spring it "
        "floods the low fields, and the farmers move their sheep to higher ground until May."
    )
    tokens, oracle = AutoTokenizer.from_pretrained(SMOLLM).encode(text), load_oracle(SMOLLM)
    exact = oracle_logprobs(oracle, tokens)[4:]
    for module in oracle.modules():
        if isinstance(module, torch.nn.Linear):
            weight = spec_mxfp6(module.weight.detach().numpy())
            module.weight = torch.nn.Parameter(torch.from_numpy(weight))
    rounded = oracle_logprobs(oracle, tokens)[4:]

    ours = decode_logprobs(open_device(SMOLLM, store, tiny_spec(mxfp6=True)), 0, tokens, 5)
    assert mean_kl(rounded, ours) < mean_kl(exact, ours) / 8


@pytest.mark.parametrize("family", ["qwen3", "llama-tied-biased"])
def test_mxint8_rounds_rotated_keys_and_values(family, tiny, store):
    def rounding_attention(module, query, key, value, mask, **kwargs):
        key, value = (torch.from_numpy(spec_mxint8(x.numpy())) for x in (key, value))
        return sdpa_attention_forward(module, query, key, value, None, **kwargs)

    tokens, oracle = random_tokens(30), load_oracle(tiny(family))
    exact = oracle_logprobs(oracle, tokens)[19:]
    AttentionInterface.register("rounding", rounding_attention)
    oracle.set_attn_implementation("rounding")
    rounded = oracle_logprobs(oracle, tokens)[19:]

    device = open_device(tiny(family), store, tiny_spec(mxint8_kv=True))
    ours = decode_logprobs(device, 0, tokens, 20)
    assert np.abs(ours - rounded).mean() < np.abs(ours - exact).mean() / 5
