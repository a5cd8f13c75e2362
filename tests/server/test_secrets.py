"""A server with a key, a token and a store does no work without the key, and leaves nothing."""

import json
import re

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.server.models import FLAGS, NAME
from tests.servers import FORK, serve
from tests.services import free_port
from vllm_qaic.features.kv_transfer.stores import SHARED_MEMORY

KEY = {"Authorization": "Bearer s3cret-key"}
ROOT = "/team"
OPEN = {"/health", "/ping", "/metrics", "/load", "/version", "/docs", "/openapi.json"}


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def guarded(model, port):
    transfer = dict(kv_connector="QaicConnector", kv_role="kv_both", kv_port=port)
    flags = [*FLAGS, "--api-key", "s3cret-other", "s3cret-key", "--hf-token=s3cret-token"]
    flags += [f"--root-path={ROOT}", f"--kv-transfer-config={json.dumps(transfer)}"]
    environ = FORK | dict(VLLM_SERVER_DEV_MODE="1", VLLM_LOGGING_LEVEL="DEBUG")
    with serve(model, flags, environ | dict(VLLM_API_KEY="s3cret-unused")) as server:
        yield server


@pytest.fixture
def http(guarded):
    with guarded.client() as client:
        yield client


@pytest.mark.parametrize("root", ["", ROOT])
def test_every_route_but_a_few_wants_the_key(http, root):
    paths = http.get("/openapi.json").json()["paths"]
    routes = {(method, path) for path in paths.keys() - OPEN for method in paths[path]}
    assert {("post", "/invocations"), ("post", "/tokenize"), ("post", "/sleep")} < routes
    routes |= {
        ("post", path) for path in ("/pooling", "/score", "/rerank", "/adapters", "/metrics")
    }
    for method, path in routes:
        for wrong in ({}, {"Authorization": "Bearer s3cret-unused"}):
            assert http.request(method, root + path, headers=wrong).status_code == 401, path
    for path in OPEN:
        assert http.get(root + path).status_code == 200, path
    for path in ("/invocations", "/tokenize"):
        assert http.post(root + path, json=dict(model=NAME, prompt="Hi"), headers=KEY).is_success


def test_a_websocket_wants_the_key(guarded):
    def status(headers):
        url = httpx.URL(guarded.url).copy_with(scheme="ws", path="/health")
        with pytest.raises(InvalidStatus) as refusal:
            connect(str(url), additional_headers=headers, proxy=None)
        return refusal.value.response.status_code

    # With the key, it gets as far as finding that the route takes no WebSocket.
    assert (status({}), status(KEY)) == (401, 403)


def test_server_info_holds_no_secret(http):
    reply = http.get("/server_info?config_format=json", headers=KEY)
    assert reply.json()["vllm_config"]["model_config"]["served_model_name"] == NAME
    assert "s3cret" not in reply.text


def test_a_clean_stop_leaves_no_error_no_secret_and_no_prompt(guarded, http, port):
    """It stops the server, so it comes last."""
    http.post("/v1/completions", json=dict(prompt=[5, 6, 7]), headers=KEY).raise_for_status()
    assert list(SHARED_MEMORY.glob(f"vllm-qaic-*-{port}"))
    before = len(guarded.log.read_text())
    guarded.process.terminate()
    assert guarded.process.wait(60) == 0
    log = guarded.log.read_text()
    assert not re.search("ERROR|Traceback", log[before:]), log[before:]
    assert "non-default args" in log and "s3cret" not in log
    assert not list(SHARED_MEMORY.glob(f"vllm-qaic-*-{port}"))
