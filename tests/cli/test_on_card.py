"""The command on the card back end, over the stand-in SDK."""

import ctypes
import os
import shlex
from contextlib import closing
from unittest import mock

import pytest

from tests.cli.test_compile import TINY
from tests.cli.test_doctor import named, only_probes
from tests.stand_in import install
from vllm_qaic.config import parse_config
from vllm_qaic.tools.conformance.self_test.bench import Bench, Mismatch
from vllm_qaic.tools.conformance.self_test.gil import waiting_releases_the_gil


@pytest.fixture
def sdk(sdk):
    with mock.patch.dict(os.environ, sdk.environ):
        yield sdk


def test_a_chip_that_is_not_ready_is_named(command, sdk):
    with sdk.fault("not_ready"):
        result = command("doctor", "--json")
    assert result.code == 1
    assert "group `qaic`" in named(result.json["checks"], "fail")["QID 0"]


def test_self_test_passes_on_the_stand_in(command, sdk):
    result = command("doctor", "--self-test", "--json")
    assert result.code == 0, result.out
    assert set(named(result.json["self_test"], "skipped")) <= {"waiting releases the GIL"}
    assert {"QID 0", "QID 1", "qaicrt"} <= set(named(result.json["checks"], "pass"))
    passed = named(result.json["self_test"], "pass")
    assert "the rule that cards have shown" in passed["MXFP6 rounds by a known rule"]
    assert passed["a default engine's shapes run"].startswith("in 10 shapes")
    assert "refuses 13" in passed["more than 10 shapes run, or are refused"]


def test_self_test_tells_each_way_in_which_a_card_differs(command, sdk, monkeypatch):
    sdk.configure(mxfp6_rule="ocp", retains="one chip", slices="refused")
    only_probes(monkeypatch, "retain", "MXFP6", "to another slot", "at load")
    probes = command("doctor", "--self-test", "--json").json["self_test"]
    assert "by OCP's rule" in named(probes, "pass")["MXFP6 rounds by a known rule"]
    assert "state is retained" in named(probes, "pass")
    assert set(named(probes, "fail")) == {
        "slices move to another slot",
        "MXINT8 slices move to another slot",
        "an engine's check at load passes",
        "several chips retain state",
    }
    assert not sdk.held()


def test_the_gil_probe_tells_a_wait_that_holds_it(sdk, tmp_path, monkeypatch):
    sdk.configure(compute=False, run_ms=5)
    config = parse_config(None, quantization=None, kv_cache_dtype="auto")
    with closing(Bench(tmp_path / "bench", config)) as bench:
        assert "another thread ran" in waiting_releases_the_gil(bench)

        runtime, sleep_with_the_gil = bench.backend.sdk.runtime(), ctypes.PyDLL(None).usleep
        wait, enqueue = runtime.ExecObj.waitForCompletion, runtime.Queue.enqueue

        def enqueue_and_finish(queue, execution):
            enqueue(queue, execution)
            return wait(execution)

        def hold(execution):
            sleep_with_the_gil(2000)
            return runtime.QStatus.QS_SUCCESS

        monkeypatch.setattr(runtime.Queue, "enqueue", enqueue_and_finish)
        monkeypatch.setattr(runtime.ExecObj, "waitForCompletion", hold)
        with pytest.raises(Mismatch, match="no other thread ran"):
            waiting_releases_the_gil(bench)
    assert not sdk.held()


def test_a_host_with_no_card_builds_for_one(command, tiny, tmp_path):
    model, output = tiny("llama"), tmp_path / "my program"
    with mock.patch.dict(os.environ, install(tmp_path / "sdk", chips=0).environ):
        result = command("compile", model, *TINY, "-tp", 2, "-o", output)
    assert result.code == 0, result.err
    assert (output / "programqpc.bin").is_file()
    assert shlex.split(result.out.partition("To serve it:")[2]) == [
        *("vllm", "serve", str(output), "--host", "127.0.0.1"),
    ]
