"""Each kernel beside the ONNX body that a card gets, which the reference back end runs."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.backends.sim import drive as script
from tests.backends.sim.drive import drive
from tests.devices import build, open_device, tiny_spec
from tests.families import make_checkpoint
from tests.models.quantisers import GROUP, awq, by_projection
from vllm_qaic.backends.protocol import Transfer
from vllm_qaic.backends.sim.kernels.operators import OPERATORS
from vllm_qaic.backends.sim.kernels.vectors.processor import HOST
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.rings import Rings

LONG = dict(max_position_embeddings=576)
ODD = dict(hidden_size=28, num_attention_heads=7, num_key_value_heads=1, head_dim=10)
WIDE = dict(num_attention_heads=4, num_key_value_heads=4, head_dim=40, dtype=torch.float16)
_AWQ = dict(quant_method="awq", group_size=GROUP, bits=4, modules_to_not_convert=["gate"])
MODELS = {
    "odd": ("llama", ODD),
    "wide": ("llama", WIDE),
    "sinks": ("gpt-oss", dict(sliding_window=270)),
    "capped": ("gemma2", dict(sliding_window=20)),
    "alibi": ("bloom", {}),
    "delta": ("qwen3.5", {}),
    "scan": ("mamba", {}),
}
# Each program's model and settings.
EXACT = {
    **{name: (name, {}) for name in MODELS},
    "rings": ("sinks", dict(passes=[Rings.of(270, 64, 2)])),
    "adapters": ("odd", dict(passes=[Adapters(2, 8, ("q_proj", "up_proj", "down_proj"))])),
    "four-bit": ("four-bit", dict(passes=[ExpertForms(0)])),
}
ROUNDED = {
    **{f"mxint8-{name}": (name, dict(mxint8_kv=True)) for name in ("odd", "wide", "alibi")},
    "mxint8-rings": ("sinks", dict(mxint8_kv=True, passes=[Rings.of(270, 64, 2)])),
    "mxfp6": ("wide", dict(mxfp6=True)),
}
PROGRAMS = EXACT | ROUNDED


@pytest.fixture(scope="module")
def program(tmp_path_factory, store):
    """The arguments of `build` and `open_device` for one of PROGRAMS."""

    @functools.cache
    def model(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "four-bit":
            return by_projection(awq, "mixtral", LONG, **_AWQ)(folder)[0]
        return make_checkpoint(folder, MODELS[name][0], **LONG | MODELS[name][1])

    return lambda name: (
        model(PROGRAMS[name][0]),
        store,
        tiny_spec(576, chunk=64, **PROGRAMS[name][1]),
    )


@pytest.fixture(scope="module")
def assert_as_on_a_card(program):
    expected = functools.cache(lambda name: drive(open_device(*program(name), "reference")))

    def check(name, actual):
        if name in EXACT:
            np.testing.assert_allclose(actual, expected(name), atol=2e-3, err_msg=name)
            return
        # A value on the edge between two steps may round either way, so a few rows differ more.
        rounding = np.median(abs(expected(name) - expected(PROGRAMS[name][0])))
        assert np.median(abs(actual - expected(name))) < rounding / 5, name

    return check


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program(name, program, assert_as_on_a_card):
    assert_as_on_a_card(name, drive(open_device(*program(name))))


def test_those_programs_use_every_kernel(program):
    files = (build(*program(name)).folder / "model.onnx" for name in PROGRAMS)
    graphs = (onnx.load(file, load_external_data=False).graph for file in files)
    assert {node.op_type for graph in graphs for node in graph.node} >= set(OPERATORS)


@pytest.mark.skipif(HOST.bits < 512, reason="The tests above have run the narrow tiles.")
def test_with_the_narrow_tiles_of_avx2_and_arm(program, assert_as_on_a_card, tmp_path):
    processor = dict(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+ssse3,+fma,+f16c")
    files = {name: tmp_path / f"{name}.npy" for name in PROGRAMS}
    pairs = [path for name in PROGRAMS for path in (build(*program(name)).folder, files[name])]
    command = [sys.executable, Path(script.__file__), *pairs]
    subprocess.run(command, env=os.environ | processor, check=True)
    for name, file in files.items():
        assert_as_on_a_card(name, np.load(file))


@pytest.mark.parametrize("name", ["wide", "mxint8-wide", "mxint8-odd"])
def test_a_cache_goes_to_the_host_and_back_exactly(name, program):
    device = open_device(*program(name))
    drive(device)

    def download(slot, start):
        states = device.signature.states.items()
        arrays = {n: np.ones((own.shape[1], 37, own.shape[3]), own.dtype) for n, own in states}
        device.run([Transfer(slot, start, arrays, upload=False)])
        return arrays

    first = download(3, 250)
    device.run([Transfer(0, 5, first, upload=True)])
    for own, array in download(0, 5).items():
        assert len(np.unique(array)) > 100
        np.testing.assert_array_equal(array, first[own])


@pytest.mark.parametrize("name", ["rings", "mxint8-rings"])
def test_another_requests_nan_is_never_read(name, program):
    device = open_device(*program(name))
    clean = drive(device)
    nans = {
        own: np.full(state.shape[1:], 0x7FC0 if state.dtype == np.uint16 else np.nan, state.dtype)
        for own, state in device.signature.states.items()
    }
    device.run([Transfer(slot, 0, nans, upload=True) for slot in range(device.spec.slots)])
    np.testing.assert_array_equal(drive(device), clean)
