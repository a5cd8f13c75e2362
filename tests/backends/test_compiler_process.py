"""The compiler's process: its time limit, its end with the engine, and its exit code."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest

from tests.devices import build, card
from vllm_qaic.backends.card import processes
from vllm_qaic.backends.card.processes import in_own_process
from vllm_qaic.backends.card.sdk import Sdk
from vllm_qaic.errors import CompileError, CompileTimeoutError, DeviceError


def compilers(sdk):
    """The stand-in's compiler, and the process in which it hangs."""
    found = [p for p in psutil.Process().children(recursive=True) if p.status() != "zombie"]
    own = [p for p in found if any(str(sdk.root) in word for word in p.cmdline())]
    return [*own, *(child for p in own for child in p.children())]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def is_gone(process):
    try:
        return process.status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_a_compile_that_hangs_shows_progress_and_is_stopped(tiny, store, sdk, logged, monkeypatch):
    monkeypatch.setattr(processes, "_SECONDS_BETWEEN_LINES", 0.5)
    with sdk.fault("compile_hangs"), pytest.raises(CompileTimeoutError) as error:
        build(tiny("llama"), store, backend=card(sdk, compile_timeout_s=2.5))
    assert "compile_timeout_s" in str(error.value) and '"preset": "baseline"' in str(error.value)
    assert any("Compiling for 0 min" in line for line in logged())
    assert not compilers(sdk)


@pytest.mark.parametrize("nested", [False, True])
def test_the_compiler_dies_with_its_engine(nested, tiny, store, sdk):
    build(tiny("llama"), store)
    work = (build, tiny("llama"), store, None, card(sdk))
    target, *arguments = (in_own_process, *work) if nested else work
    engine = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    with sdk.fault("compile_hangs"):
        engine.start()
        running = wait_for(lambda: len(found := compilers(sdk)) > 1 and found)
        os.kill(engine.pid, signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, running)))
        engine.join()


def test_a_good_program_counts_though_the_compiler_ends_with_1(tiny, store, sdk):
    sdk.configure(exit_code=2)
    with pytest.raises(CompileError, match="code 2"):
        build(tiny("llama"), store, backend=card(sdk))
    sdk.configure(exit_code=1)
    script = ["sh", "-c", 'echo partial > "$0"; exit 1', str(binary := sdk.root / "programqpc.bin")]
    with pytest.raises(CompileError, match="code 1"):
        processes.run_compiler(script, Sdk.find(sdk.root), sdk.root / "log", binary, 60)
    assert build(tiny("llama"), store, backend=card(sdk)).compiled


def test_a_crash_in_the_runtime_is_an_error():
    with pytest.raises(DeviceError, match="crashed"):
        in_own_process(os._exit, 1)
