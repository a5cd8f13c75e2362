"""Many clients on few slots, a third of them leaving and some asking nonsense.

Starts a server on loopback with a tiny random model, and exits with 1 if any check fails.
"""

import argparse
import asyncio
import contextlib
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import aiohttp  # noqa: E402
import psutil  # noqa: E402

from tests.server.models import CONTEXT, FLAGS, NAME, SLOTS, make_chat_model  # noqa: E402
from tests.servers import metric, serve  # noqa: E402

STAGES = ("queued", "prefill", "decode")
HANG_SECONDS = 120
MAX_GROWTH_MIB = 32
# Of the clients that stay.
INVALID_SHARE = 0.075
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
STYLES = [
    dict(temperature=0),
    dict(temperature=0.8, top_p=0.9, top_k=50, seed=1),
    dict(min_p=0.05, repetition_penalty=1.2, presence_penalty=0.5, logprobs=3),
    dict(n=2, stop=["th"]),
    dict(echo=True, logprobs=1),
    dict(cache_salt="other", bad_words=["the"], logit_bias={"9": 5}),
    dict(structured_outputs={"json": SCHEMA}),
    dict(structured_outputs={"regex": "[a-f]{3}-[0-9]{4}"}),
]
INVALID = [
    dict(prompt=[5] * (CONTEXT + 1)),
    dict(prompt=[10**7]),
    dict(prompt=""),
    dict(temperature=-1),
    dict(allowed_token_ids=[10**7]),
    dict(prompt_logprobs=-1),
    dict(kv_transfer_params={"do_remote_decode": True}),
    dict(structured_outputs={"regex": "(a"}),
]


def plan(count, rng):
    """Yields (kind, path, body). A kind is served, invalid, or the stage to leave at."""

    def tokens(least, most):
        return [rng.randrange(20, 40_000) for _ in range(rng.randint(least, most))]

    prefixes = [tokens(15, 80) for _ in range(3 * SLOTS)]
    for number in range(count):
        prompt = rng.choice([*prefixes, [], []]) + tokens(1, 30)
        body = dict(model=NAME, prompt=prompt, max_tokens=rng.randint(1, 24))
        if number % 3 == 0:
            stage = rng.choice(STAGES)
            body |= dict(prompt=tokens(150, 190)) if stage == "prefill" else {}
            body |= dict(max_tokens=60, ignore_eos=True, stream=True)
            yield stage, "/v1/completions", body
        elif rng.random() < INVALID_SHARE:
            yield "invalid", "/v1/completions", body | rng.choice(INVALID)
        elif rng.random() < 0.2:
            chat = [{"role": "user", "content": f"Count to {body.pop('prompt')[-1]}."}]
            yield "served", "/v1/chat/completions", body | dict(messages=chat, stream=True)
        else:
            body |= rng.choice(STYLES) | dict(stream=rng.random() < 0.5)
            yield "served", "/v1/completions", body


class Load:
    """The clients' requests, with counts of what was sent and what went wrong."""

    def __init__(self, server, count, seed):
        self.server = server
        self.rng = random.Random(seed)
        self.pending = iter(list(plan(count, self.rng)))
        self.sent = Counter()
        self.faults = Counter()
        self.memory = []
        # The latest time to a first token, from which a client guesses when its prefill runs.
        self.wait = 0.1

    async def run(self, clients, seconds):
        """Send all the requests from so many clients. Raises a TimeoutError after `seconds`."""
        timeout = aiohttp.ClientTimeout(total=HANG_SECONDS)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with (
            aiohttp.ClientSession(self.server.url, connector=connector, timeout=timeout) as http,
            asyncio.timeout(seconds),
        ):
            await asyncio.gather(*(self.client(http) for _ in range(clients)))

    async def client(self, http):
        """Send requests one after another until none is left, and sample the server's memory."""
        for kind, path, body in self.pending:
            try:
                await self.send(http, kind, path, body)
            except (TimeoutError, aiohttp.ClientError) as error:
                self.faults[f"{kind}: {error!r}"] += 1
            self.sent[kind] += 1
            if self.sent.total() % 20 == 0:
                self.memory.append(resident_mib(self.server))

    async def send(self, http, kind, path, body):
        """Send one request and check its answer, or leave at the stage that `kind` names."""
        started = time.monotonic()
        async with http.post(path, json=body) as answer:
            if answer.status != (400 if kind == "invalid" else 200):
                self.faults[f"{kind}: {answer.status} {await answer.text()}"] += 1
            elif kind in STAGES:
                share = self.rng.uniform(*((0, 0.5) if kind == "queued" else (0.9, 1.1)))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if kind == "decode" else share * self.wait):
                        await answer.content.readline()
                        self.wait = time.monotonic() - started
                answer.close()
            elif kind == "served":
                text = await answer.text()
                cut_short = body["stream"] and not text.endswith("[DONE]\n\n")
                if cut_short or 'data: {"error"' in text:
                    self.faults[f"{kind}: {text[-200:]}"] += 1


def resident_mib(server):
    """The resident memory of all the server's processes."""
    parent = psutil.Process(server.process.pid)
    return sum(p.memory_info().rss for p in [parent, *parent.children(recursive=True)]) / 2**20


def probe(http):
    """The greedy completion of a fixed prompt."""
    body = dict(model=NAME, prompt="The river runs past the mill. " * 6, temperature=0)
    return http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]


def still_held(http):
    """What the worker and the scheduler hold, once they have had time to let go."""
    deadline = time.monotonic() + 10
    while True:
        answer = http.post("/collective_rpc", json={"method": "occupancy"}).raise_for_status()
        held = answer.json()["results"][0] | {
            name: metric(http, name) for name in ("num_requests_waiting", "kv_cache_usage_perc")
        }
        if not any(held.values()) or time.monotonic() > deadline:
            return held
        time.sleep(0.2)


def soak(server, args, drops_file):
    """Yields each check's figures, and whether it passed."""
    load = Load(server, args.requests, args.seed)
    with server.client(HANG_SECONDS) as http:
        before = probe(http)
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            asyncio.run(load.run(args.clients, args.seconds))
        done = load.sent.total()
        seconds = time.monotonic() - started
        yield f"{done} requests in {seconds:.0f} s: {dict(load.sent)}", done == args.requests
        yield f"errors and hangs: {dict(load.faults) or 'none'}", not load.faults
        held = still_held(http)
        yield f"held at the end: {held}", not any(held.values())
        drops = Counter(drops_file.read_text().split())
        yield f"drops that the scheduler saw: {dict(drops)}", set(drops) == set(STAGES)
        # Caches fill and grammars compile in the first quarter.
        warm, *later = load.memory[len(load.memory) // 4 :] or [0]
        peak = max([*later, resident_mib(server)])
        yield f"memory: {warm:.0f} MiB warm, at most {peak:.0f} after", peak - warm < MAX_GROWTH_MIB
        yield "the greedy probe gives the same text", probe(http) == before


def main():
    """Start the server, run the soak, and print each check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=900, help="fail if it takes longer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="keep the server's log in this file")
    args = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        model = make_chat_model(Path(folder, "model"))
        drops_file = Path(folder, "drops")
        drops_file.touch()
        flags = [*FLAGS, "--scheduler-cls=benchmarks.soak_scheduler.NotingScheduler"]
        environ = dict(
            PYTHONPATH=str(ROOT),
            SOAK_DROPS_FILE=str(drops_file),
            VLLM_CACHE_ROOT=folder,
            # This opens /collective_rpc.
            VLLM_SERVER_DEV_MODE="1",
        )
        with serve(model, flags, environ, log=args.log) as server:
            for figures, ok in soak(server, args, drops_file):
                print("ok  " if ok else "FAIL", figures, flush=True)
                passed &= ok
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
