"""The fast test's scheduler, on jobs that do next to nothing."""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SCHEDULER = Path(__file__).parents[1] / "ci_scripts" / "fasttest.py"
RECORDS = """
import json, os, pathlib, time, pytest
pytestmark = pytest.mark.devices({})
def test():
    start = time.monotonic()
    time.sleep(0.3)
    record = {{k: v for k, v in os.environ.items() if "QAIC" in k or "FASTTEST" in k}}
    record.update(start=start, end=time.monotonic())
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(record))
"""
# Like a server, the child has a process group of its own.
LEAVES_A_CHILD = """
import pathlib, subprocess, time
def test():
    child = subprocess.Popen(["sleep", "300"], process_group=0)
    pathlib.Path(__file__).with_suffix(".new").write_text(str(child.pid))
    pathlib.Path(__file__).with_suffix(".new").rename(pathlib.Path(__file__).with_suffix(".pid"))
    time.sleep({})
"""


def start(folder, jobs, *flags, **environ):
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = devices\n")
    (folder / "logs").mkdir()
    for name, source in jobs.items():
        (folder / f"test_{name}.py").write_text(source)
    inherited = {k: v for k, v in os.environ.items() if "QAIC" not in k and k != "DEVICE_IDS"}
    settings = dict(
        VLLM_QAIC_BACKEND="sim",
        TMPDIR=str(folder / "logs"),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTEST_PLUGINS="pytest_timeout",
    )
    return subprocess.Popen(
        [sys.executable, SCHEDULER, "--jobs-dir", folder, *flags],
        env=inherited | settings | environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(*arguments, **environ):
    process = start(*arguments, **environ)
    output, _ = process.communicate()
    return process.returncode, output


def child_lives(folder):
    try:
        child = psutil.Process(int((folder / "test_parent.pid").read_text()))
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_jobs_never_share_a_device_or_a_port(tmp_path):
    needs = dict(a=1, b=2, c=1, d=1, wide=3)
    jobs = {name: RECORDS.format(count) for name, count in needs.items()}
    flags = "--device-ids=4,7", "--port=9100", "--host=localhost", "--other"
    code, output = run(tmp_path, jobs, *flags, DEVICE_IDS="0")
    assert code == 0, output
    assert "SKIP test_wide: it needs 3 devices, and the pool has 2" in output
    assert "Ignoring unknown arguments: --other" in output
    assert re.search(r"\[scheduler\] 4/4 job\(s\) passed\n.*Total time: \d+ s\n$", output)
    assert not list((tmp_path / "logs").glob("qaic-fasttest-*"))

    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    assert [record["FASTTEST_PORT"] for record in records] == ["9100", "9101", "9102", "9103"]
    assert {record["FASTTEST_HOST"] for record in records} == {"localhost"}
    assert all(int(record["VLLM_QAIC_MAX_CPU_THREADS"]) >= 1 for record in records)
    held = [set(record["QAIC_VISIBLE_DEVICES"].split(",")) for record in records]
    assert list(map(len, held)) == [1, 2, 1, 1] and set.union(*held) == {"4", "7"}
    for (a, of_a), (b, of_b) in itertools.combinations(zip(records, held, strict=True), 2):
        assert not of_a & of_b or a["end"] < b["start"] or b["end"] < a["start"]


def test_failures_keep_their_logs_and_stop_no_other_job(tmp_path):
    jobs = dict(
        fails="def test(): assert False, 'wrong answer'",
        broken="import no_such_module",
        empty="",
        parent=LEAVES_A_CHILD.format(0),
        skips="import pytest\ndef test(): pytest.skip('not here')",
    )
    code, output = run(tmp_path, jobs, DEVICE_IDS="2,3")
    assert code == 1
    assert "devices [2, 3]" in output
    assert "1/4 job(s) passed" in output and "1 job(s) skipped" in output
    logs = dict(re.findall(r"FAIL test_(\w+) .*log: (.*)", output))
    assert set(logs) == {"fails", "broken", "empty"}
    assert "wrong answer" in Path(logs["fails"]).read_text()
    assert "no_such_module" in Path(logs["broken"]).read_text()
    assert not child_lives(tmp_path)


def test_only_the_named_jobs_run(tmp_path):
    jobs = dict(a=RECORDS.format(1), b="import no_such_module")
    code, output = run(tmp_path, jobs, "--jobs", "test_a")
    assert code == 0 and "1/1 job(s) passed" in output


def test_a_name_that_is_no_job_is_refused(tmp_path):
    code, output = run(tmp_path, dict(a=RECORDS.format(1)), "--jobs", "test_a", "test_b")
    assert code == 1 and "There is no job test_b" in output and "START" not in output


def test_a_job_that_overruns_is_ended_with_its_children(tmp_path):
    code, output = run(tmp_path, dict(parent=LEAVES_A_CHILD.format(300)), "--timeout=4")
    assert code == 1 and "0/1 job(s) passed" in output
    assert Path(re.search(r"TIMEOUT test_parent .*log: (.*)", output)[1]).exists()
    assert not child_lives(tmp_path)


def test_ending_the_scheduler_ends_its_jobs(tmp_path):
    with start(tmp_path, dict(parent=LEAVES_A_CHILD.format(300))) as process:
        while not (tmp_path / "test_parent.pid").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
        output, _ = process.communicate()
    assert process.returncode == 143 and "STOPPED test_parent" in output
    assert not child_lives(tmp_path)


@pytest.mark.parametrize("jobs", [{}, dict(wide=RECORDS.format(2))])
def test_running_nothing_is_a_failure(tmp_path, jobs):
    code, output = run(tmp_path, jobs, "--device-ids=0")
    assert code == 1
    assert ("0/0 job(s) passed" if jobs else "Cannot collect any job") in output


@pytest.mark.parametrize("free_cores", [16, 0])
def test_with_an_sdk_the_pool_is_the_idle_chips(tmp_path, free_cores):
    sdk = tmp_path / "sdk"
    for name in ("versions", "tools"):
        (sdk / name).mkdir(parents=True)
    (sdk / "versions" / "apps.xml").write_text("<v><base_version>1.22</base_version></v>")
    report = "".join(
        f"QID {qid}\nStatus:{status}\nNsp Total:16\nNsp Free:{free}\n"
        for qid, (status, free) in enumerate([("Ready", 8), ("Error", 16), ("Ready", free_cores)])
    )
    (sdk / "tools" / "qaic-util").write_text(f"#!{sys.executable}\nprint({report!r})")
    (sdk / "tools" / "qaic-util").chmod(0o755)
    environ = dict(VLLM_QAIC_BACKEND="auto", VLLM_QAIC_SDK_DIR=str(sdk))
    code, output = run(tmp_path, dict(a=RECORDS.format(1)), **environ)
    if free_cores:
        assert code == 0 and "Chips [2]" in output
        assert json.loads((tmp_path / "test_a.json").read_text())["QAIC_VISIBLE_DEVICES"] == "2"
    else:
        assert code == 1 and "No chip is idle" in output and "START" not in output
