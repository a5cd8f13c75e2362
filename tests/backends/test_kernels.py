"""The simulator's C kernels beside numpy, for this processor and in their other forms."""

import platform

import numpy as np
import onnx_ir as ir
import pytest

from tests.devices import config_of, decode_logprobs, open_device, tiny_spec
from tests.families import TOLERANCE, load_oracle, make_checkpoint, oracle_logprobs, random_tokens
from vllm_qaic.backends import select_backend
from vllm_qaic.backends.session import open_session
from vllm_qaic.backends.sim import kernels
from vllm_qaic.backends.sim.mxfp6 import use_mxfp6_kernel
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.graph.weight_file import WeightFile

PORTABLE = "cc -U__AVX2__ -U__AVX512BW__ -U__AVX512VNNI__ -U__AVXVNNI__ -O1"


@pytest.fixture(params=["cc", "cc -march=haswell", PORTABLE], ids=["native", "avx2", "portable"])
def compiler(request, monkeypatch):
    if "haswell" in request.param and platform.machine() != "x86_64":
        pytest.skip("This processor has no AVX2.")
    monkeypatch.setenv("CC", request.param)


def linear(weights, folder):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="linear")
    editor = Editor(ir.Model(graph, ir_version=10), "test")
    states = editor.add_input("x", ir.DataType.FLOAT, ["rows", len(weights[0])])
    graph.outputs.extend(
        editor.op("MatMul", states, editor.constant(w, np.float32)) for w in weights
    )
    for output in graph.outputs:
        output.dtype = ir.DataType.FLOAT
    use_mxfp6_kernel(editor, WeightFile(folder))
    editor.finish()
    ir.save(editor.model, folder / "model.onnx")
    return open_session(folder / "model.onnx", None, kernels=kernels.library())


def test_linear_multiplies_by_exactly_the_cards_weights(compiler, tmp_path):
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((80, width)).astype(np.float32) for width in (16, 3, 217)]
    # The largest products, where a 16-bit sum would overflow first.
    weights[0][:, :2] = 7.5, -7.5
    session = linear(weights, tmp_path)
    for rows in (0, 1, 2, 3, 4, 7, 64, 65, 131):
        # Whole numbers with 127 in each block lose nothing as int8.
        states = rng.integers(-127, 128, (rows, 80)).astype(np.float32)
        states[:, ::32], states[:1], states[1:2] = 127, 127, -127
        for weight, product in zip(weights, session.run(None, {"x": states}), strict=True):
            np.testing.assert_allclose(product, states @ round_mxfp6(weight.T).T, atol=1e-2)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(7, 1, 10), (4, 4, 40)])
def test_attention_takes_any_head_size_and_group(compiler, tmp_path, store, heads, kv_heads, size):
    sizes = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=size)
    model = make_checkpoint(tmp_path, "mistral", hidden_size=28, **sizes)
    tokens = random_tokens(64)
    expected = oracle_logprobs(load_oracle(model), tokens)[36:]
    actual = decode_logprobs(open_device(model, store), 1, tokens, 37)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)

    narrow, reference = (
        decode_logprobs(open_device(model, store, tiny_spec(mxint8_kv=True), name), 1, tokens, 37)
        for name in ("sim", "reference")
    )
    # A value on the edge between two steps may round either way, so a few rows differ more.
    assert np.median(abs(narrow - reference)) < np.median(abs(narrow - expected)) / 5


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(ConfigError, match="Install gcc"):
        select_backend(config_of(backend="sim"))
