"""Replicas, disaggregation, sleep and switching: python -m benchmarks.scale PART

The first two run over the tests' stand-in SDK, with devices that only take time.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.engine import MODEL, seconds, start, tokens
from tests import stand_in
from tests.families import make_checkpoint, random_tokens
from tests.servers import FORK, serve
from tests.services import free_port, listening

RUN_MS = 25
CONTEXT = 2048
SEEDS = itertools.count()


def timed_card(folder):
    """Make a tiny model, and the environment for a stand-in SDK whose runs only take time."""
    from transformers import AutoTokenizer

    model = make_checkpoint(folder / "model", max_position_embeddings=CONTEXT, vocab_size=49152)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    sdk = stand_in.install(folder / "sdk")
    sdk.configure(run_ms=RUN_MS, compute=False)
    return model, sdk.environ | FORK


def traffic(url, clients, rounds, tokens_in, tokens_out):
    """Stream completions from many clients.

    Returns the seconds, and each gap between two tokens.
    """
    gaps = []

    async def client(session, number):
        await asyncio.sleep(number * RUN_MS / 1000)
        for _ in range(rounds):
            body = dict(prompt=random_tokens(tokens_in, next(SEEDS)), max_tokens=tokens_out)
            body |= dict(temperature=0, ignore_eos=True, stream=True, logprobs=0)
            async with session.post(
                f"{url}/v1/completions", json=body, raise_for_status=True
            ) as reply:
                times = [time.perf_counter() async for line in reply.content if b"choices" in line]
            # A server that lags sends several tokens at once, which would hide the gaps.
            assert rounds == 1 or len(times) > tokens_out / 2
            gaps.extend(np.diff(times))

    async def run():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session, number) for number in range(clients)))

    started = time.perf_counter()
    asyncio.run(run())
    return time.perf_counter() - started, gaps


def finished(server):
    """The requests that each replica has answered."""
    with server.client() as http:
        families = text_string_to_metric_families(http.get("/metrics").text)
    counts = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "vllm:request_success_total":
            counts[sample.labels["engine"]] += int(sample.value)
    return counts


def replicas(folder):
    """Compare the throughput of two data-parallel replicas with that of one."""
    model, environ = timed_card(folder)
    took = []
    for count in (1, 2):
        flags = [f"--data-parallel-size={count}", "--api-server-count=1", "--max-num-seqs=4"]
        with serve(model, flags, environ) as server:
            traffic(server.url, 8, 1, 16, 4)
            before = finished(server)
            # Many rounds: with few, one request that is left over at the end decides the ratio.
            took.append(traffic(server.url, 16, 10, 16, 64)[0])
            shares = finished(server) - before
        print(f"{count} replica(s): {took[-1]:.1f} s, with {list(shares.values())} requests")
    print(f"Two give {took[0] / took[1]:.2f}x the throughput of one")


def disaggregation(folder):
    """Compare the p99 gap between tokens in one engine, and with prefill in a second."""
    model, environ = timed_card(folder)

    def p99(url):
        traffic(url, 2, 1, 16, 4)
        return 1000 * np.percentile(traffic(url, 8, 2, 1500, 96)[1], 99)

    with serve(model, [], environ) as server:
        alone = p99(server.url)
    with contextlib.ExitStack() as stack:
        urls = []
        channel = free_port()
        port = free_port()
        for role in ("kv_producer", "kv_consumer"):
            transfer = json.dumps(dict(kv_connector="QaicConnector", kv_role=role, kv_port=channel))
            urls.append(
                stack.enter_context(serve(model, ["--kv-transfer-config", transfer], environ)).url
            )
        router = [sys.executable, "-m", "vllm_qaic.cli", "route", f"--port={port}"]
        router += ["--prefill", urls[0], "--decode", urls[1]]
        stack.enter_context(listening(router, port))
        apart = p99(f"http://127.0.0.1:{port}")
    print(f"p99 gap: {alone:.0f} ms in one engine, {apart:.0f} ms apart: {alone / apart:.1f}x")


def sleep(folder):
    """Show the memory that each level of sleep frees, and the time to a token after waking."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm_qaic.worker.worker import QaicWorkerAoT

    def resident():
        return psutil.Process().memory_info().rss / 2**20

    # A first engine fills the cache and loads the libraries, which are not the model's memory.
    first = start()
    seconds(first, [tokens(8)], 2)
    first.sleep()
    stock = QaicWorkerAoT.load_model
    without = []
    QaicWorkerAoT.load_model = lambda worker: (without.append(resident()), stock(worker))
    llm = start(enable_sleep_mode=True)
    for level in (1, 2):
        seconds(llm, [tokens(256) for _ in range(16)], 8)
        awake = resident()
        llm.sleep(level)
        freed = awake - resident()
        started = time.perf_counter()
        llm.wake_up()
        seconds(llm, [tokens(8)], 1)
        print(
            f"Level {level}: {freed:.0f} of {awake - without[0]:.0f} MiB freed; "
            f"a first token {time.perf_counter() - started:.2f} s after the call to wake"
        )


def switch(folder):
    """Time switches among three models, and look for leaks of memory, processes and files."""
    names = {
        "chat": MODEL,
        "gpt2": "openai-community/gpt2",
        "embed": "sentence-transformers/all-MiniLM-L6-v2",
    }
    models = {alias: dict(model=name, max_model_len=256) for alias, name in names.items()}
    file = folder / "models.json"
    file.write_text(json.dumps({"models": models}))
    with (
        serve(file, command=[sys.executable, "-m", "vllm_qaic.cli"]) as server,
        server.client() as http,
    ):
        proxy = psutil.Process(server.process.pid)
        replies = []
        held = []
        for alias in itertools.islice(itertools.cycle(models), 1, 22):
            replies.append(
                http.post("/v1/models/switch", json={"model": alias}).raise_for_status().json()
            )
            if alias == "chat":
                held.append((len(proxy.children(recursive=True)), proxy.num_fds()))
    median = statistics.median(reply["duration_ms"] for reply in replies) / 1000
    left = [reply["memory_after_unload_mb"] for reply in replies]
    print(f"{len(replies)} switches, median {median:.1f} s")
    print(f"With no model: {left[0]} MiB at first, {left[-1]} MiB at last")
    print(f"Processes and open files: {held[0]} at first, {held[-1]} at last")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (replicas, disaggregation, sleep, switch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
