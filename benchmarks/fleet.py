"""Resident models and warm starts: python -m benchmarks.fleet proxy (or: soak, start)

The first two serve three tiny models on one chip of the tests' stand-in SDK.
"""

import argparse
import contextlib
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests import stand_in
from tests.families import SMOLLM, make_checkpoint
from tests.fleet.rag import COMMAND, request, server_of, write_models
from tests.servers import serve
from tests.tokenizer import byte_tokenizer_in

ALIASES = ("chat", "embed", "rerank")


@contextlib.contextmanager
def three_models(root):
    sdk = stand_in.install(root / "sdk", chips=1)
    sdk.configure(run_ms=2)
    tokenizer = byte_tokenizer_in(root / "tokenizer")
    file = write_models(root, tokenizer, make_checkpoint(root / "llama"))
    with serve(file, ["--disable-uvicorn-access-log"], sdk.environ, command=COMMAND) as server:
        yield server


def proxy(args, root):
    """One client sends each request in turn to the proxy, and straight to its model's socket."""
    with three_models(root) as server, httpx.Client(base_url=server.url, trust_env=False) as front:
        cases = [(n, alias, *request(alias)) for n, alias in enumerate(ALIASES)]
        long = request("chat")[1] | dict(user="x" * 2**16)
        for number, name, route, body in [*cases, (0, "chat, 64 KiB", "/v1/completions", long)]:
            own = server_of(server, number).net_connections("unix")
            path = next(c.laddr for c in own if str(c.laddr).endswith(f"/{number}"))
            times = defaultdict(list)
            with httpx.Client(
                base_url="http://m", transport=httpx.HTTPTransport(uds=path)
            ) as direct:
                for client in [front, direct] * 400:
                    started = time.perf_counter()
                    client.post(route, json=body).raise_for_status()
                    times[client].append(1000 * (time.perf_counter() - started))
            through, straight = map(statistics.median, times.values())
            print(f"{name}: {through:.2f} ms against {straight:.2f}, +{through - straight:.2f} ms")


def soak(args, root):
    """Two clients for each model. The embedder's server is killed, and later its engine."""
    done = threading.Event()

    def client(alias):
        seen = Counter()
        with server.client() as http:
            while not done.wait(0.02):
                route, body = request(alias, f"Question {seen.total()}")
                seen[alias, http.post(route, json=body).status_code] += 1
        return seen

    def memory():
        own = psutil.Process(server.process.pid)
        family = (own, *own.children(recursive=True))
        return [sum(p.memory_full_info().pss for p in part) >> 20 for part in (family, [own])]

    with three_models(root) as server, ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, alias) for alias in ALIASES * 2]
        try:
            for tenth in range(1, 11):
                time.sleep(6 * args.minutes)
                with contextlib.suppress(psutil.NoSuchProcess):
                    print("{}0%: {} MiB in all, {} in the proxy".format(tenth, *memory()))
                if tenth == 3:
                    server_of(server, 1).kill()
                if tenth == 6:
                    children = server_of(server, 1).children()
                    next(p for p in children if "EngineCore" in " ".join(p.cmdline())).kill()
        finally:
            done.set()
        print(sorted(sum((own.result() for own in clients), Counter()).items()))


def start(args, root):
    """From the command to a passing /health, with vLLM's own way to start an engine and ours."""
    ways = {"spawn": {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}, "default": {}}
    times = defaultdict(list)
    for way in ["default", *ways, *ways, *ways]:
        started = time.monotonic()
        with serve(SMOLLM, ["--max-model-len=2048"], ways[way]):
            times[way].append(time.monotonic() - started)
    spawn, default = (statistics.median(times[way][-3:]) for way in ways)
    print(f"{default:.1f} s against {spawn:.1f} s: {1 - default / spawn:.0%} less")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (proxy, soak, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](arguments, Path(scratch))
