import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.shared import FLAGS, MODEL
from tests.servers import metric, serve

CLIENTS = 100
QUITTERS = 20


@pytest.fixture(scope="module")
def client(address, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "server.log"
    # A first compile for a card is slow, and the scheduler limits the job's time.
    starting = serve(MODEL, FLAGS, log=log, timeout=float("inf"), **address)
    with starting as server, server.client() as client:
        yield client


def request(prompt, **settings):
    return dict(model=MODEL, prompt=prompt, temperature=0, **settings)


def assert_each_client_gets_its_own_answer(client):
    def ask(code):
        body = request(f"Code {code}, code {code}, code {code}, code", max_tokens=3)
        [choice] = client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        return choice["text"].strip()

    codes = [f"{number:02}" for number in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        assert list(pool.map(ask, codes)) == codes


def test_many_clients(client):
    assert_each_client_gets_its_own_answer(client)


def test_clients_that_leave_free_their_slots(client):
    length = 480

    def leave(number):
        body = request(f"Story {number}:", max_tokens=length, ignore_eos=True, stream=True)
        with client.stream("POST", "/v1/completions", json=body) as response:
            event = next(response.raise_for_status().iter_lines())
        return json.loads(event.removeprefix("data: "))["choices"][0]["finish_reason"]

    before = metric(client, "generation_tokens_total")
    with ThreadPoolExecutor(QUITTERS) as pool:
        assert list(pool.map(leave, range(QUITTERS))) == [None] * QUITTERS
    assert_each_client_gets_its_own_answer(client)
    deadline = time.monotonic() + 60
    while metric(client, "num_requests_running"):
        assert time.monotonic() < deadline, "Requests still run with no client."
        time.sleep(0.2)
    assert metric(client, "generation_tokens_total") - before < QUITTERS * length / 2
    assert client.get("/health").is_success


def test_a_streamed_chat_equals_a_whole_one(client):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    body = dict(model=MODEL, messages=chat, temperature=0, max_tokens=12)
    whole = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    stream = client.post("/v1/chat/completions", json=body | {"stream": True}).raise_for_status()
    *events, last = (line.removeprefix("data: ") for line in stream.iter_lines() if line)
    text = "".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events)
    assert last == "[DONE]"
    assert "Paris" in text and text == whole["choices"][0]["message"]["content"]
