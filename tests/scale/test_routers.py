"""A producer and a consumer behind our router and behind vLLM's."""

import contextlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.families import TOLERANCE, load_oracle, oracle_logprobs, random_tokens
from tests.servers import FORK, metric, serve
from tests.services import free_port, listening, redis_server
from vllm_qaic.cli import main

FLAGS = ["--max-model-len=64", "--max-num-seqs=2", "--enable-prompt-tokens-details"]


def test_prompts_are_handed_over_and_a_killed_producer_loses_none(tiny, byte_tokenizer):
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
