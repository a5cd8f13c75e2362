"""A run reads each adapter that it uses once, and no other."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from tests.devices import backend_for, tiny_spec
from tests.families import tiny_config
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

RANK = 8
SPEC = tiny_spec(passes=[Adapters(3, RANK, ("q_proj", "down_proj"))])


@pytest.fixture(scope="module")
def model():
    config = tiny_config("llama", num_hidden_layers=1)
    model = trace_without_weights(config)
    SPEC.apply(model)
    return model


@pytest.mark.parametrize("ids", [[0], [3], [0, 0, 0, 0], [2, 2, 0, 2], [3, 1], [3, 1, 2, 1]])
def test_the_gathers_name_each_adapter_once(model, ids):
    graph = model.graph.clone()
    call = next(node for node in graph if node.op_type == names.LOW_RANK)
    routing = ir.convenience.extract(graph, [call.inputs[4]], call.inputs[5:7])
    session = onnxruntime.InferenceSession(
        ir.to_proto(ir.Model(routing, ir_version=model.ir_version)).SerializeToString()
    )
    gathered, read_at = session.run(None, {names.LORA_IDS: np.array(ids)[:, None]})
    assert len(gathered) == min(len(ids), 3)
    is_read = (read_at != names.INVALID).any(axis=(1, 2))
    assert gathered[is_read, 0].tolist() == sorted(set(ids) - {0})


def test_the_timed_back_end_charges_for_the_adapters_in_use(model, tmp_path, monkeypatch):
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr("vllm_qaic.backends.timed.device.time", clock)
    backend = backend_for("timed", SPEC)
    backend.compile(model, SPEC, tmp_path)
    device = backend.load(tmp_path, SPEC)
    for ids in ([0, 0, 0, 0], [0, 2, 0, 0], [2, 2, 2, 2], [1, 2, 3, 3]):
        rows = [Row(n, 0, [5], True, extras={names.LORA_IDS: i}) for n, i in enumerate(ids)]
        device.run(pack_rows(rows, SPEC)[0])
    none, one, shared, three = slept
    assert one > none
    assert (shared - none, three - none) == pytest.approx((one - none, 3 * (one - none)))
