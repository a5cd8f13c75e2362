"""The stand-in refuses what an SDK would, or the tests that run over it would prove little."""

import importlib
import json
import platform
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.stand_in import install
from tests.stand_in.bindings import decode_mxint8, encode_mxint8

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
total (float[seq_len, 4] x, float[2, 4] sum) => (float[n, 4] logits, float[2, 4] sum_RetainedState)
{
    axes = Constant<value_ints = [0]>()
    added = ReduceSum(x, axes)
    sum_RetainedState = Add(sum, added)
    logits = Neg(x)
}
"""
FLAT = [{"seq_len": "3"}, {"seq_len": "1"}]
NAMED = [{"name": f"S{index}", "symbols": symbols} for index, symbols in enumerate(FLAT)]
BOTH_ENDS = [{"IOName": name, "Precision": "float16"} for name in ("sum", "sum_RetainedState")]


def compile_graph(sdk, *flags, graph=GRAPH, specializations=NAMED, custom_io=BOTH_ENDS):
    onnx.save(onnx.parser.parse_model(graph), sdk.root / "model.onnx")
    (sdk.root / "s.json").write_text(json.dumps({"specializations": specializations}))
    (sdk.root / "io.yaml").write_text(json.dumps(custom_io))
    command = [*(sdk.root / "exec").iterdir(), "-aic-hw", "-m=model.onnx", "-retained-state"]
    command += ["-network-specialization-config=s.json", "-custom-IO-list-file=io.yaml"]
    command += ["-aic-binary-dir=qpc", *flags]
    return subprocess.run(command, cwd=sdk.root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def qpc(tmp_path_factory):
    sdk = install(tmp_path_factory.mktemp("sdk"))
    result = compile_graph(sdk, "-aic-num-cores=8", "-split-retained-state-io")
    assert result.returncode == 0, result.stderr
    return str(sdk.root / "qpc")


@pytest.fixture
def card(request, tmp_path, qpc):
    with install(tmp_path, getattr(request, "param", "1.22.0")).activate() as sdk:
        sys.path += [str(tmp_path / "dev/lib" / platform.machine()), str(tmp_path / "dev/python")]
        rt = importlib.import_module("qaicrt")
        context = rt.Context(rt.QIDList([1]))

        def load(**settings):
            properties = rt.QAicProgramProperties()
            for name, value in settings.items():
                setattr(properties, name, value)
            program = rt.Program(context, None, rt.Qpc(qpc), properties)
            assert program.load().name == "QS_SUCCESS"
            return program

        def start(**settings):
            program = load(**settings)
            assert program.activate().name == "QS_SUCCESS"
            return program, rt.ExecObj(context, program)

        def run(execution):
            assert queue.enqueue(execution).name == "QS_SUCCESS"
            return execution.waitForCompletion().name

        queue = rt.Queue(context, 1)
        yield SimpleNamespace(
            sdk=sdk, rt=rt, context=context, queue=queue, load=load, start=start, run=run
        )


def buffers(rows=1, logits_rows=1):
    return [(0, np.ones((rows, 4), np.float32)), (2, np.zeros((logits_rows, 4), np.float32))]


@pytest.mark.parametrize(
    ("version", "flags", "files", "reason"),
    [
        ("1.22.0", ["-mxint8"], {}, "Unknown option"),
        ("1.22.0", ["-compile-only"], {}, "Unknown option"),
        ("1.21.2", [], {"specializations": FLAT}, "-compile-only"),
        ("1.22.0", ["-aic-num-cores=17"], {}, "above the chip's"),
        ("1.22.0", [], {"specializations": FLAT}, "name and symbols"),
        ("1.21.6", [], {}, "type_error.302"),
        ("1.21.6", [], {"specializations": [{"seq_len": 1}]}, "must be string"),
        ("1.21.6", [], {"specializations": [{"other": "1"}]}, "undefined"),
        ("1.22.0", [], {"custom_io": BOTH_ENDS[:1]}, "one precision"),
        ("1.22.0", [], {"graph": GRAPH.replace("Neg", "Tan")}, "Unsupported operators: Tan"),
    ],
)
def test_the_compiler_refuses(tmp_path, version, flags, files, reason):
    result = compile_graph(install(tmp_path, version), *flags, **files)
    assert result.returncode == 255
    assert reason in result.stderr


def test_a_failed_compile_leaves_a_folder_that_blocks_the_next(tmp_path):
    sdk = install(tmp_path)
    with sdk.fault("compile_fails"):
        assert compile_graph(sdk).returncode == 255
    assert "already exists" in compile_graph(sdk).stderr
    assert len(sdk.compiles()) == 2


def test_the_descriptor_lists_each_specialisation(card, qpc):
    api = importlib.import_module("QAicApi_pb2")
    descriptor = api.IoDesc.FromString(bytes(card.rt.Qpc(qpc).getIoDescriptor()[1]))
    assert descriptor.selected_set.bindings[1].type == api.FLOAT_16_TYPE
    assert [entry.shapes[2].dims for entry in descriptor.allowed_shapes] == [[3, 4], [1, 4]]
    assert descriptor.selected_set.bindings[2].dims not in ([3, 4], [1, 4])


def test_state_is_shared_and_slices_last_one_run(card):
    program, first = card.start()
    second = card.rt.ExecObj(card.context, program)
    spec = {"Name": "sum.*", "ElemSize": 2, "DimSpecs": [{"start": "row"}, {"start": 0}]}
    _, handle = program.createSlicingSpecHandle(json.dumps({"BufferSpecs": [spec]}))
    first.setDataWithSlices([(1, np.full((1, 4), 10, np.float16))], handle, [("row", 1)])
    first.setData(buffers(3, 3))
    assert card.run(first) == card.run(first) == "QS_SUCCESS"
    row = np.zeros((1, 4), np.float16)
    second.setDataWithSlices([(3, row)], handle, [("row", 1)])
    second.setData(buffers())
    assert card.run(second) == "QS_SUCCESS"
    assert row.tolist() == [[10 + 3 + 3 + 1] * 4]


@pytest.mark.parametrize("card", ["1.21.6"], indirect=True)
def test_an_older_runtime_only_copies(card):
    with pytest.raises(AttributeError):
        card.load(dataPathTimeoutMs=1)
    _, execution = card.start(SubmitRetryTimeoutMs=1000)
    with pytest.raises(TypeError):
        execution.setData(buffers())
    data = [card.rt.QBuffer(np.ones(4, np.float32).tobytes()), card.rt.QBuffer(b"")] * 2
    execution.setData(data, card.rt.BufferDimensionsVecRef([(4, (1, 4)), (2, (0,))] * 2))
    assert card.run(execution) == "QS_SUCCESS"
    assert np.frombuffer(bytes(execution.getData()[1][2]), np.float32).tolist() == [-1] * 4


def test_bad_buffers_fail(card):
    _, execution = card.start()
    for x in (np.ones((1, 4), np.float64), np.ones((1, 8), np.float32)[:, ::2]):
        assert execution.setData([(0, x), buffers()[1]]).name == "QS_INVAL"


def test_shapes_that_match_nothing_fail_only_at_completion(card, capfd):
    _, execution = card.start()
    assert execution.setData(buffers(3, 1)).name == "QS_SUCCESS"
    assert card.rt.QStatus[card.run(execution)].value == 300
    assert "No matching specialization found" in capfd.readouterr().err


def test_only_a_partial_binding_may_be_empty(card, qpc):
    api = importlib.import_module("QAicApi_pb2")
    descriptor = api.IoDesc.FromString(bytes(card.rt.Qpc(qpc).getIoDescriptor()[1]))
    partial = [binding.is_partial_buf_allowed for binding in descriptor.selected_set.bindings]
    assert partial == [False, True, False, True]
    _, execution = card.start()
    assert execution.setData([(0, np.empty(0, np.float32)), buffers()[1]]).name == "QS_INVAL"
    empty = [card.rt.QBuffer(b"")] * 4, card.rt.BufferDimensionsVecRef([(4, (0,))] * 4)
    assert execution.setData(*empty).name == "QS_INVAL"
    assert execution.setData([*buffers(), (1, np.empty(0, np.float16))]).name == "QS_SUCCESS"
    assert card.run(execution) == "QS_SUCCESS"


def test_calls_out_of_order_fail(card):
    with pytest.raises(RuntimeError, match="not active"):
        card.rt.ExecObj(card.context, card.load())
    with pytest.raises(RuntimeError, match="compiled for 1"):
        card.load(devMapping="0:1")
    program, execution = card.start()
    execution.setData(buffers())
    card.queue.enqueue(execution)
    assert card.queue.enqueue(execution).name == execution.setData(buffers()).name == "QS_BUSY"
    execution.waitForCompletion()
    assert program.deactivate().name == "QS_SUCCESS"
    assert card.sdk.held() == set()
    assert program.activate().name == "QS_SUCCESS"
    assert card.queue.enqueue(execution).name == "QS_INVAL"


def test_programs_share_a_chip_while_cores_remain(card):
    programs = [card.load() for _ in range(3)]
    assert [p.activate().name for p in programs] == ["QS_SUCCESS", "QS_SUCCESS", "QS_BUSY"]
    assert card.sdk.held() == {1}
    query = [card.sdk.root / "tools/qaic-util", "-q", "-d", "1"]
    assert "\tNsp Free:0\n" in subprocess.check_output(query, text=True)


def test_the_tool_reports_peer_to_peer(tmp_path):
    sdk, query = install(tmp_path), [tmp_path / "tools/qaic-util", "-r", "-v"]
    assert subprocess.check_output(query, text=True).count("P2P+") == 4
    sdk.configure(p2p=False)
    report = subprocess.check_output(query, text=True)
    assert report.count("P2P-") == 4 and "P2P+" not in report


def test_faults_strike_runs(card):
    card.sdk.configure(compute=False, log_runs=True)
    _, execution = card.start(dataPathTimeoutMs=10)
    execution.setData(buffers())
    with card.sdk.fault("timeout"):
        assert card.run(execution) == "QS_TIMEDOUT"
    with card.sdk.fault("device_lost", after_runs=1):
        assert [card.run(execution) for _ in range(2)] == ["QS_SUCCESS", "QS_DEV_ERROR"]
        assert card.rt.Util().getResourceInfo(1)[0].name == "QS_DEV_ERROR"
    assert [event["event"] for event in card.sdk.events()] == ["load", "activate", "run"]


def test_mxint8_follows_the_microscaling_rules():
    packed = encode_mxint8(np.array([3, 1, -0.1, 0.02, 0.01], np.float32))
    assert packed.view(np.uint8)[32] == 127 + 1
    assert packed[:5].tolist() == [96, 32, -3, 1, 0]
    assert decode_mxint8(packed)[:5].tolist() == [3, 1, -0.09375, 0.03125, 0]
