"""The Linear kernels beside NumPy, at the edges of their tiles, and how a kernel fails."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from vllm_qaic.backends.sim.compiler import compile_encoder
from vllm_qaic.backends.sim.loading import open_program
from vllm_qaic.backends.sim.names import VERSION_KEY
from vllm_qaic.errors import ConfigError, DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.graph.stored_weights import pack_nibbles

ROWS = (0, 1, 2, 3, 4, 5, 7, 16, 72, 73, 150)
RANDOM = np.random.default_rng(0)


def session_for(add_nodes, depth, folder, mxfp6=False, threads=3):
    """`add_nodes(editor, x)` gives the outputs."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="linear")
    editor = Editor(ir.Model(graph, ir_version=8), "test")
    states = editor.add_input("x", ir.DataType.FLOAT, ["rows", depth])
    graph.outputs.extend(add_nodes(editor, states))
    for output in graph.outputs:
        output.dtype = ir.DataType.FLOAT
    compile_encoder(editor.model, SimpleNamespace(formats=SimpleNamespace(mxfp6=mxfp6)), folder)
    return open_program(folder, threads)


def matmuls(weights):
    return lambda editor, x: [editor.op("MatMul", x, editor.constant(w, w.dtype)) for w in weights]


def lossless(rows, depth):
    """Whole numbers with 127 in each block lose nothing as int8."""
    states = RANDOM.integers(-127, 128, (rows, depth)).astype(np.float32)
    states[:, ::32], states[:1], states[1:2] = 127, 127, -127
    return states


@pytest.mark.parametrize("form", ["mxfp6", "float16"])
def test_it_multiplies_by_exactly_the_cards_weights(form, tmp_path):
    dtype = np.float16 if form == "float16" else np.float32
    weights = [RANDOM.standard_normal((83, width)).astype(dtype) for width in (32, 3, 217)]
    # The largest products, where a 16-bit sum would overflow first. Then zeros, and tiny numbers.
    weights[0][:, :4] = 3.99, -3.99, 0, 1e-7
    weights[0][:32, 4] = 1e-30
    session = session_for(matmuls(weights), 83, tmp_path, form == "mxfp6")
    for rows in ROWS:
        states = lossless(rows, 83)
        states[2:3] = 0
        for weight, product in zip(weights, session.run({"x": states}).values(), strict=True):
            exact = round_mxfp6(weight.T).T if form == "mxfp6" else weight.astype(np.float64)
            np.testing.assert_allclose(product, states @ exact, atol=5e-3, rtol=1e-5)


@pytest.mark.parametrize(("depth", "block"), [(48, 16), (384, 128), (1024, 512)])
@pytest.mark.parametrize("reordered", [False, True])
def test_four_bit_weights(depth, block, reordered, tmp_path):
    width, blocks = 41, depth // block
    codes, zeros = RANDOM.integers(0, 16, (width, depth)), RANDOM.integers(0, 16, (width, blocks))
    scales = RANDOM.normal(0, 0.1, (width, blocks))
    groups = np.arange(depth) // block
    groups = RANDOM.permutation(groups) if reordered else groups

    def add_nodes(editor, x):
        parts = [
            editor.constant(pack_nibbles(codes).reshape(width, blocks, -1), np.uint8),
            editor.constant(scales.ravel(), np.float32),
            editor.constant(pack_nibbles(zeros).ravel(), np.uint8),
            *([editor.constant(groups, np.int32)] if reordered else []),
        ]
        return [editor.op("com.microsoft::MatMulNBits", x, *parts)]

    session = session_for(add_nodes, depth, tmp_path)
    weight = ((codes - zeros[:, groups]) * scales[:, groups]).T
    for rows in ROWS:
        states = RANDOM.standard_normal((rows, depth)).astype(np.float32)
        (product,) = session.run({"x": states}).values()
        # It must be finer than a card, which rounds each input to fp16.
        on_a_card = abs((states.astype(np.float16) - states) @ weight).max(initial=0)
        np.testing.assert_allclose(product, states @ weight, atol=on_a_card)


@pytest.mark.parametrize("mxfp6", [False, True])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("rows", [1, 9])
def test_an_overflow_shows_in_its_own_row_only(mxfp6, bad, rows, tmp_path):
    weight = RANDOM.normal(0, 1e-3, (64, 40)).astype(np.float16)
    states = lossless(rows, 64)
    states[-1, 50] = bad
    (product,) = session_for(matmuls([weight]), 64, tmp_path, mxfp6).run({"x": states}).values()
    assert np.isfinite(product[:-1]).all() and not np.isfinite(product[-1]).any()


def test_a_failure_in_a_kernel_is_an_exception(tmp_path):
    bank = RANDOM.standard_normal((3, 32, 20)).astype(np.float32)

    def add_nodes(editor, x):
        chosen = editor.add_input("chosen", ir.DataType.INT64, ["choices"])
        return [editor.op(f"test::{names.EXPERTS}", x, editor.constant(bank, np.float32), chosen)]

    session = session_for(add_nodes, 32, tmp_path)
    states = lossless(4, 32)
    for chosen, words in (([0, 1, 3, 0], "absent"), ([0, -1, 0, 0], "absent"), ([0], "no expert")):
        with pytest.raises(DeviceError, match=words):
            session.run({"x": states, "chosen": np.array(chosen)})
    chosen = np.array([2, 0, 2, 2])
    (product,) = session.run({"x": states, "chosen": chosen}).values()
    np.testing.assert_allclose(product, np.einsum("rk,rkn->rn", states, bank[chosen]), atol=1e-3)


def test_a_later_releases_program_is_refused(tmp_path):
    session_for(matmuls([np.ones((8, 8), np.float32)]), 8, tmp_path)
    model = ir.load(tmp_path / names.GRAPH_FILE)
    model.metadata_props[VERSION_KEY] = "99"
    ir.save(model, tmp_path / names.GRAPH_FILE)
    with pytest.raises(ConfigError, match="later release"):
        open_program(tmp_path, 1)
