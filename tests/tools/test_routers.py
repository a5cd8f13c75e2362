"""A producer and a consumer behind our router and behind vLLM's."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import pytest
from aiohttp import test_utils, web

from tests.families import TOLERANCE, load_oracle, oracle_logprobs, random_tokens
from tests.servers import FORK, metric, serve
from tests.services import free_port, listening, redis_server
from vllm_qaic.cli import main
from vllm_qaic.tools.proxy.relay import client_of
from vllm_qaic.tools.proxy.router import Router

FLAGS = ["--max-model-len=64", "--max-num-seqs=2", "--enable-prompt-tokens-details"]


def test_prompts_are_transferred_and_a_killed_producer_loses_none(tiny, byte_tokenizer):
    model, oracle = tiny("llama"), load_oracle(tiny("llama"))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        store, _ = stack.enter_context(redis_server())

        def start(role):
            transfer = dict(kv_connector="QaicConnector", kv_role=role)
            transfer["kv_connector_extra_config"] = dict(store=store, wait_seconds=8)
            flags = [f"--tokenizer={byte_tokenizer}", "--kv-transfer-config", json.dumps(transfer)]
            return stack.enter_context(serve(model, FLAGS + flags, FORK))

        def router(*command):
            port, ends = free_port(), ["--prefill", producer.url, "--decode", consumer.url]
            own = ["--host=127.0.0.1", f"--port={port}"]
            stack.enter_context(listening([sys.executable, "-m", *command, *ends, *own], port))
            url = f"http://127.0.0.1:{port}"
            return stack.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))

        def tokens_taken(http, seed):
            prompt = random_tokens(20, seed)
            body = dict(model=model, prompt=prompt, max_tokens=4, temperature=0, logprobs=0)
            reply = http.post("/v1/completions", json=body).raise_for_status().json()
            first = reply["choices"][0]["logprobs"]["token_logprobs"][0]
            assert first == pytest.approx(oracle_logprobs(oracle, prompt)[-1].max(), abs=TOLERANCE)
            return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

        producer, consumer = pool.map(start, ("kv_producer", "kv_consumer"))
        metrics = ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        theirs = router("vllm_router.launch_router", "--vllm-pd-disaggregation", *metrics)
        ours = router("vllm_qaic.cli", "route")
        assert tokens_taken(ours, 100) == 19
        # vLLM's router reports the producer's count, so the consumer is asked for its own.
        tokens_taken(theirs, 101)
        assert metric(ours, "external_prefix_cache_hits_total") == 2 * 19

        body = dict(prompt="Hello", max_tokens=3, min_tokens=3, n=2, stream=True)
        assert ours.post("/v1/completions", json=body).text.endswith("data: [DONE]\n\n")
        assert ours.get("/v1/models").json()["data"][0]["id"] == model
        for bad in (b"[", b"[]", b'{"prompt": "a", "max_tokens": 999}'):
            headers = {"Content-Type": "application/json"}
            assert ours.post("/v1/completions", content=bad, headers=headers).status_code == 400

        answers = [pool.submit(tokens_taken, ours, seed) for seed in range(24)]
        answers[3].result()
        os.killpg(producer.process.pid, signal.SIGKILL)
        assert {answer.result() for answer in answers} == {0, 19}


def test_a_url_with_a_path_is_refused(capsys):
    assert main(["route", "--prefill=http://127.0.0.1:1/v1", "--decode=http://127.0.0.1:2"]) == 2
    assert "--prefill must be a URL" in capsys.readouterr().err


def test_each_server_is_asked_by_its_own_name_and_only_for_what_it_can_use():
    asked = []

    async def answer(request):
        asked.append(request.host)
        return web.json_response({})

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            hosts, clients = [], []
            for _ in range(2):
                (app := web.Application()).router.add_post("/v1/completions", answer)
                server = await stack.enter_async_context(test_utils.TestServer(app))
                hosts.append(f"{server.host}:{server.port}")
                client = client_of(f"http://{hosts[-1]}", aiohttp.TCPConnector())
                clients.append([await stack.enter_async_context(client)])
            front = test_utils.TestClient(test_utils.TestServer(Router(*clients, 5).app()))
            await stack.enter_async_context(front)
            for fields in ({}, {"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}):
                assert (await front.post("/v1/completions", json=fields)).ok
            return hosts

    producer, consumer = asyncio.run(run())
    assert asked == [producer, consumer, consumer, consumer]
