"""Three resident models on one chip of the stand-in, replicas on `timed`, and a real Prometheus."""

import contextlib
import json
import re
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests import stand_in
from tests.families import load_oracle, oracle_logprobs, tiny_config
from tests.fleet.rag import COMMAND, request, server_of, write_models
from tests.overflowing import BAD, overflowing
from tests.servers import metric, serve
from tests.services import free_port, listening
from vllm_qaic.cli import main

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/helm/monitoring"
TIMED = dict(VLLM_QAIC_BACKEND="timed", VLLM_QAIC_CARD="ultra")


def eventually(find, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


@contextlib.contextmanager
def repeating(*calls):
    """Each call repeats in a thread for the length of the block, and may not fail."""
    done = threading.Event()

    def repeat(call):
        while not done.wait(0.05):
            call()

    with ThreadPoolExecutor(len(calls)) as pool:
        threads = [pool.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            done.set()
    for thread in threads:
        thread.result()


def ask(http, alias):
    route, body = request(alias)
    return http.post(route, json=body)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    sdk = stand_in.install(tmp_path_factory.mktemp("sdk"), chips=1)
    sdk.configure(exact_state=True)
    return sdk


@pytest.fixture(scope="module")
def rag(card, shared_folder, byte_tokenizer, tmp_path_factory):
    """It serves what `compile` has made of the file, with the checkpoints gone."""
    source, output = (tmp_path_factory.mktemp(name) for name in ("source", "compiled"))
    file = write_models(source, byte_tokenizer, overflowing(shared_folder))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in card.environ.items():
            patch.setenv(name, value)
        assert main(["compile", str(file), "--card=pro", "-o", str(output)]) == 0
    shutil.rmtree(source)
    with serve(output / "models.yaml", (), card.environ, command=COMMAND) as server:
        yield server


@pytest.fixture(scope="module")
def replica(byte_tokenizer, tmp_path_factory):
    """replica(port) serves a model on `timed`. Most of a short prompt's chunk is padding."""
    model = shutil.copytree(byte_tokenizer, tmp_path_factory.mktemp("timed") / "model")
    sizes = dict(hidden_size=2048, intermediate_size=16384, max_position_embeddings=1024)
    config = tiny_config("llama", "generate", architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(model)
    flags = ("--max-num-seqs=2", "--served-model-name=chat")
    return lambda port=0: serve(model, flags, TIMED, port=port)


def test_three_models_share_a_chip(rag, card, shared_folder, monkeypatch, capsys):
    cores = [word for words in card.compiles() for word in words if "num-cores" in word]
    assert cores == [f"-aic-num-cores={count}" for count in (10, 3, 3)]
    body = dict(model="chat", prompt=[5, 6, 7], max_tokens=1, temperature=0, logprobs=0)
    with rag.client() as http:
        (actual,) = http.post("/v1/completions", json=body).json()["choices"]
    expected = oracle_logprobs(load_oracle(overflowing(shared_folder)), [5, 6, 7])[-1].max()
    assert actual["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=2e-3)
    monkeypatch.setattr(sys, "argv", ["", f"--base-url={rag.url}/v1"])
    runpy.run_path(str(ROOT / "examples/openai_rag_client.py"), run_name="__main__")
    assert re.match(r"Source: \w.*\.\nAnswer: ", capsys.readouterr().out)


@contextlib.contextmanager
def prometheus(folder, servers):
    """It has the chart's alerts, with windows of seconds and no wait. Yields its client."""
    rules = (MONITORING / "alerts.yaml").read_text()
    subprocess.run(["promtool", "check", "rules", MONITORING / "alerts.yaml"], check=True)
    (folder / "alerts.yaml").write_text(
        re.sub(r"for: \w+", "for: 0s", rules.replace("[5m]", "[6s]"))
    )
    targets = [server.url.removeprefix("http://") for server in servers]
    job = dict(job_name="qaic", static_configs=[dict(targets=targets)])
    config = dict(rule_files=["alerts.yaml"], scrape_configs=[job])
    config["global"] = dict(scrape_interval="1s", evaluation_interval="1s")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = ["prometheus", f"--web.listen-address=127.0.0.1:{port}", "--storage.tsdb.path=data"]
    with (
        listening([*command, "--config.file=prometheus.yml"], port, cwd=folder),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        eventually(lambda: http.get("/-/ready").is_success)
        yield http


def test_every_panel_has_data_and_every_alert_can_fire(rag, card, replica, tmp_path):
    def values(query):
        reply = api.get("/api/v1/query", params=dict(query=query)).raise_for_status()
        return [own for own in reply.json()["data"]["result"] if own["value"][1] != "NaN"]

    def fired():
        return {own["metric"]["alertname"] for own in values("last_over_time(ALERTS[1h])")}

    def fires(*names):
        expected.update(f"Qaic{name}" for name in names)
        eventually(lambda: fired() >= expected)

    expected = set()
    with contextlib.ExitStack() as stack:
        timed = stack.enter_context(replica())
        api = stack.enter_context(prometheus(tmp_path, [rag, timed]))
        http, loaded = (stack.enter_context(own.client()) for own in (rag, timed))
        eventually(lambda: len(values("count_over_time(up[1m]) > 1")) == 2)
        assert not fired()
        short = dict(prompt=["Hello"] * 8, max_tokens=3)
        with repeating(
            *[lambda: loaded.post("/v1/completions", json=short).raise_for_status()] * 3
        ):
            fires("SlotsFull", "WastedPadding")
            for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
                # Only an SDK has these two.
                server = rag if panel["title"] in ("Chip temperature", "Card power") else timed
                for target in panel["targets"]:
                    query = target["expr"].replace("$instance", server.url.removeprefix("http://"))
                    assert values(
                        query.replace("$model", ".*").replace("$__rate_interval", "9s")
                    ), query
        assert metric(loaded, "device_busy_seconds_total", "qaic") > 0
        assert {own["value"][1] for own in values("qaic:chip_temperature_celsius")} == {"40.5"}
        assert not http.post("/v1/completions", json=dict(model="chat", prompt=[BAD])).is_success
        fires("LogitsNotFinite")

        # A killed server leaves its engine, which must not keep the port.
        engines = psutil.Process(timed.process.pid).children()
        timed.process.kill()
        timed.process.wait()
        assert any(own.is_running() for own in engines)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", httpx.URL(timed.url).port))

        with repeating(*(lambda a=a: ask(http, a).raise_for_status() for a in ("chat", "rerank"))):
            server_of(rag, 1).kill()
            assert eventually(lambda: ask(http, "embed").status_code == 503)
            fires("ServerLost", "ModelDown")
            eventually(lambda: ask(http, "embed").is_success)
        assert http.get("/health").is_success and fired() == expected
        with card.fault("not_ready"):
            fires("ChipLost")
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    assert expected == {rule["alert"] for rule in rules}


def test_streams_survive_a_rolling_restart_behind_the_router(replica):
    def stream(tokens=20):
        body = dict(
            prompt="Hello", max_tokens=tokens, stream=True, stream_options=dict(include_usage=True)
        )
        *_, usage, end = (
            http.post("/v1/completions", json=body).raise_for_status().text.split("\n\n")[:-1]
        )
        assert end == "data: [DONE]" and f'"completion_tokens":{tokens}' in usage

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        servers = [*pool.map(lambda _: stack.enter_context(replica()), range(2))]
        port = free_port()
        route = [*COMMAND, "route", f"--port={port}", "--decode", *(own.url for own in servers)]
        router = stack.enter_context(listening(route, port))
        url = f"http://127.0.0.1:{port}"
        http = stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))

        def stop_under_a_stream(process, server):
            with server.client() as own:
                before = metric(own, "generation_tokens_total")
                streams = [pool.submit(stream, 900) for _ in range(2)]
                eventually(lambda: metric(own, "generation_tokens_total") > before + 100)
                process.terminate()
                assert not all(own.done() for own in streams)
            assert process.wait(60) in (0, -15)
            for own in streams:
                own.result()

        old, other = servers
        stop_under_a_stream(old.process, old)
        with repeating(stream):
            new = stack.enter_context(replica(httpx.URL(old.url).port))
            other.process.terminate()
            other.process.wait(60)
        stop_under_a_stream(router, new)
        assert not re.search("ERROR|Traceback", old.log.read_text() + other.log.read_text())
