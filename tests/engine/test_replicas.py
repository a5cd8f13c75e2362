"""Replicas on the stand-in card, started by vLLM itself and by Ray."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from vllm.v1.engine import utils

from tests.families import load_oracle, oracle_logprobs, random_tokens
from tests.servers import FORK, serve
from tests.services import ray_cluster

FLAGS = ["--data-parallel-size=2", "--max-model-len=64", "--max-num-seqs=2", "--enable-sleep-mode"]
# Later releases want an address for each node, and with any but 127.0.0.1 Ray leaves loopback.
NODES = 1 if hasattr(utils, "_dp_nodes_master_first") else 2


def assert_spread_over_the_nodes_on_loopback(cluster):
    replicas, addresses = [], set()
    for process in cluster.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "EngineCore" in " ".join(process.cmdline()):
                replicas += [
                    parent.pid for parent in process.parents() if parent.name() == "raylet"
                ]
            sockets = process.net_connections("tcp")
            addresses |= {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets}
    assert len(replicas) == 2 and len(set(replicas)) == NODES
    assert addresses <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize("launcher", ["mp", "ray"])
def test_each_replica_has_its_own_chip_and_one_compile_serves_both(
    launcher, tiny, byte_tokenizer, sdk
):
    model, prompts = tiny("mixtral"), [random_tokens(9, seed) for seed in range(12)]
    sdk.configure(log_runs=True, run_ms=20, exact_state=True)
    environ = sdk.environ | FORK | {"VLLM_SERVER_DEV_MODE": "1"}
    flags = [*FLAGS, f"--tokenizer={byte_tokenizer}", f"--data-parallel-backend={launcher}"]
    with contextlib.ExitStack() as stack:
        if launcher == "ray":
            settings, cluster = stack.enter_context(ray_cluster(NODES, 2 // NODES, environ))
            environ |= settings
            flags += ["--api-server-count=1", f"--data-parallel-size-local={2 // NODES}"]
        else:
            environ["QAIC_VISIBLE_DEVICES"] = "2..3"
        http = stack.enter_context(stack.enter_context(serve(model, flags, environ)).client())
        chips = {0, 1} if launcher == "ray" else {2, 3}
        if launcher == "ray":
            assert_spread_over_the_nodes_on_loopback(psutil.Process(cluster.pid))

        def first_logprob(prompt):
            body = dict(prompt=prompt, max_tokens=8, temperature=0, logprobs=0)
            reply = http.post("/v1/completions", json=body).raise_for_status().json()
            return reply["choices"][0]["logprobs"]["token_logprobs"][0]

        expected = [oracle_logprobs(load_oracle(model), prompt)[-1].max() for prompt in prompts]
        with ThreadPoolExecutor(len(prompts)) as pool:
            assert list(pool.map(first_logprob, prompts)) == pytest.approx(expected, abs=2e-3)
        assert {e["chips"][0] for e in sdk.events() if e["event"] == "run"} == sdk.held() == chips
        assert http.post("/sleep?level=1").is_success and not sdk.held()
        assert http.post("/wake_up").is_success and sdk.held() == chips
        assert first_logprob(prompts[0]) == pytest.approx(expected[0], abs=2e-3)
    assert len(sdk.compiles()) == 1
    # Ray kills its actors. vLLM's own processes get the time to close their programs.
    if launcher == "mp":
        assert [event["event"] for event in sdk.events()[-2:]] == ["deactivate"] * 2
