"""However a server ends, its clients are told, and it leaves no process and holds no chip."""

import contextlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.server.models import FLAGS, NAME, SLOTS
from tests.servers import FORK, metric, serve

PATIENCE = 60
LONG = dict(model=NAME, prompt="Hello", max_tokens=240, ignore_eos=True)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def outcome(http, stream):
    """A client that is left hanging times out, which fails the test."""
    try:
        answer = http.post("/v1/completions", json=LONG | {"stream": stream})
    except (httpx.NetworkError, httpx.RemoteProtocolError):
        return "cut off"
    if answer.is_server_error or '"error"' in answer.text:
        return "error"
    # vLLM sends no chunk for a request that is aborted before its first token.
    aborted = '"abort"' in answer.text or answer.text == "data: [DONE]\n\n"
    return "aborted" if aborted else answer.text


@contextlib.contextmanager
def busy(server, sdk):
    """Yields the server's processes, and the outcomes to come of running and queued requests."""
    sdk.configure(run_ms=500)
    parent = psutil.Process(server.process.pid)
    with server.client(PATIENCE) as http, ThreadPoolExecutor(SLOTS + 2) as pool:
        clients = [pool.submit(outcome, http, bool(n % 2)) for n in range(SLOTS + 2)]
        wait_until(lambda: metric(http, "num_requests_waiting") == 2)
        assert sdk.held()
        yield [parent, *parent.children(recursive=True)], clients


def test_sigterm_cuts_off_what_outlasts_the_drain_and_leaves_no_process_and_no_chip_held(
    server, card
):
    with busy(server, card) as (processes, clients):
        before = len(server.log.read_text())
        server.process.terminate()
        assert server.process.wait(PATIENCE) in (0, -15)
    assert {client.result() for client in clients} <= {"error", "aborted", "cut off"}
    wait_until(lambda: all(map(is_gone, processes)))
    assert card.held() == set()
    # A killed process would lose its chips too, but would not have closed its program.
    assert card.events()[-1]["event"] == "deactivate"
    log = server.log.read_text()[before:]
    assert not re.search("ERROR|Traceback", log), log


def test_when_the_worker_dies_clients_get_errors_and_health_fails(model, sdk):
    with serve(model, FLAGS, sdk.environ | FORK) as server, server.client(PATIENCE) as http:
        with busy(server, sdk) as (processes, clients):
            [worker] = [p for p in processes if "EngineCore" in " ".join(p.cmdline())]
            worker.kill()
        assert {client.result() for client in clients} == {"error"}
        # vLLM answers 503 until it has stopped listening.
        with contextlib.suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            assert http.get("/health").status_code == 503
        wait_until(lambda: all(map(is_gone, processes)))
        assert sdk.held() == set()


def test_a_slow_wake_up_is_no_fault_and_a_run_that_times_out_ends_the_server(model, sdk):
    limits = ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_QAIC_ASYNC_SCHEDULING_EXEC_TIMEOUT")
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ["PYTHONPATH"]])
    environ = sdk.environ | FORK | dict.fromkeys(limits, "3")
    environ |= dict(VLLM_SERVER_DEV_MODE="1", PYTHONPATH=path)
    flags = [*FLAGS, "--enable-sleep-mode", "--worker-cls=tests.server.workers.SlowToWake"]
    with (
        serve(model, flags, environ) as server,
        server.client(2 * PATIENCE) as http,
        ThreadPoolExecutor() as pool,
    ):
        http.post("/sleep").raise_for_status()
        waking = pool.submit(http.post, "/wake_up")
        while not waking.done():
            assert http.get("/health").is_success
            time.sleep(0.5)
        waking.result().raise_for_status()

        def first_failure(method, route):
            """Calls follow each other at once, so one is in flight when the run times out."""
            while (reply := http.request(method, route)).is_success:
                pass
            return reply.status_code

        with sdk.fault("timeout"):
            health = pool.submit(first_failure, "GET", "/health")
            other_call = pool.submit(first_failure, "GET", "/is_sleeping")
            assert outcome(http, stream=False) == "error"
            assert (health.result(), other_call.result()) == (503, 500)
            server.process.wait(PATIENCE)
        assert "timed out" in server.log.read_text()
