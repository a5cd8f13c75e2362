"""Check `plan`'s search: python -m benchmarks.sizing promise (or: search, trace, entries)"""

import argparse
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from transformers import AutoTokenizer

from benchmarks import estimates, published
from tests.families import SMOLLM
from tests.servers import FORK, VLLM, serve
from tests.services import free_port
from vllm_qaic.features.kv_transfer import entries as entry_format
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.kv_transfer.stores import SharedMemoryStore

TIMED = dict(VLLM_QAIC_BACKEND="timed", VLLM_QAIC_CARD="ultra") | FORK
COMMAND = [sys.executable, "-m", "vllm_qaic.cli"]
EMBEDDER = "bge-large"
# Each has a model, the tokens in, out and shared, the requests a second, and the two targets.
WORKLOADS = {
    "chat": ("Llama 3.3 70B", 1024, 256, 0, 5, 2000, None),
    "agent": ("Llama 3.1 8B", 7680, 200, 6144, 4, 3000, 80),
    "short": ("Llama 3.1 8B", 256, 128, 0, 20, 400, 50),
    "summary": ("Qwen3 30B-A3B", 2048, 128, 0, 4, 5000, 150),
    "embed": (EMBEDDER, 512, None, 0, 500, 100, None),
}


def prepare(name, folder):
    """Save a workload's model, and give the flags for its traffic and its targets."""
    model, *values = WORKLOADS[name]
    if model == EMBEDDER:
        published.EMBEDDERS[model][0].save_pretrained(folder)
    else:
        estimates.save(model, folder)
    tokenizer = "sentence-transformers/all-MiniLM-L6-v2" if model == EMBEDDER else SMOLLM
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    flags = [
        "input-len",
        "output-len",
        "prefix-len",
        "requests-per-s",
        "max-ttft-ms",
        "max-tpot-ms",
    ]
    return [f"--{flag}={value}" for flag, value in zip(flags, values, strict=True) if value]


@contextlib.contextmanager
def running(setting, folder):
    """Start one replica, or one host's producers and consumers. Gives a URL and the flags."""
    with contextlib.ExitStack() as stack:
        urls = []
        for command in setting["commands"][:2]:
            # One server takes a free port, and unless it has a role, only one replica.
            dropped = "port" if setting["producers"] else "port|data-parallel-size"
            words = shlex.split(re.sub(rf" --({dropped}) \d+", "", command))[3:]
            urls.append(stack.enter_context(serve(folder, words, TIMED)).url)
        if len(urls) > 1:
            port = free_port()
            route = [
                f"--prefill={urls[0]}",
                f"--decode={urls[1]}",
                f"--port={port}",
            ]
            router = stack.enter_context(subprocess.Popen([*COMMAND, "route", *route]))
            stack.callback(router.terminate)
            urls.append(f"http://127.0.0.1:{port}")
        yield urls[-1], words


def load(name, setting, folder, url, minutes):
    """Run `vllm bench serve` at the rate that the estimate is for."""
    model, input_len, output_len, prefix, *_ = WORKLOADS[name]
    rate = setting["estimate"]["requests_per_s"]
    options = f"""--model={folder} --base-url={url} --request-rate={rate} --seed=1
        --num-prompts={round(60 * minutes * rate)} --random-input-len={input_len - prefix}
        --random-prefix-len={prefix} --percentile-metrics=ttft,tpot,e2el --metric-percentiles=90
        --save-result --save-detailed --result-dir={folder} --result-filename=result.json"""
    if model == EMBEDDER:
        options += " --backend=openai-embeddings --endpoint=/v1/embeddings"
    else:
        options += f" --random-output-len={output_len} --ignore-eos --temperature=0"
    subprocess.run([*VLLM, "bench", "serve", *options.split()], check=True, stdout=sys.stderr)
    return json.loads((folder / "result.json").read_text())


def replayed(name, result, folder, flags):
    """The estimate for the very arrivals that the load test has sent."""
    _, input_len, output_len, prefix, *_ = WORKLOADS[name]
    row = dict(input_len=input_len, output_len=output_len, hash_ids=[*range(prefix // 512)])
    lines = (json.dumps(row | dict(time_s=start)) for start in result["start_times"])
    (folder / "trace.jsonl").write_text("\n".join(lines))
    return estimates.report(folder, f"--trace={folder / 'trace.jsonl'}", *flags)["estimate"]


def promise(args, root):
    """Serve each workload's best setting on `timed`, all at once since they mostly wait."""
    names = args.workloads
    folders = [root / name for name in names]
    settings = [
        estimates.report(folder, *prepare(name, folder))["search"]["settings"][0]
        for name, folder in zip(names, folders, strict=True)
    ]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(names)) as pool:
        urls, flags = zip(
            *pool.map(stack.enter_context, map(running, settings, folders)), strict=True
        )
        results = [*pool.map(load, names, settings, folders, urls, [args.minutes] * len(names))]
    for name, setting, folder, own, result in zip(
        names, settings, folders, flags, results, strict=True
    ):
        print(f"{name}: {setting['cards']} cards, {result['completed']} requests")
        print(setting["command"])
        is_plain = "start_times" in result and not setting["producers"]
        same = replayed(name, result, folder, own) if is_plain else {}
        for key in ("p90_ttft_ms", "p90_tpot_ms"):
            if expected := setting["estimate"][key]:
                got = result.get(key) or result["p90_e2el_ms"]
                more = f"; {got / same[key]:.2f}x that for the same arrivals" if same else ""
                print(f"  {key}: {got:.1f} against {expected:.1f}, {got / expected:.2f}x{more}")


def _timed_command(folder, *flags):
    started = time.monotonic()
    command = [*COMMAND, "plan", folder, "--card=ultra", *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        print(process.stdout.read())
        peak = os.wait4(process.pid, 0)[2].ru_maxrss
    print(f"{time.monotonic() - started:.0f} s, {peak / 2**10:.0f} MiB")


def search(args, root):
    """Time the whole command for each workload."""
    for name in args.workloads:
        _timed_command(root / name, *prepare(name, root / name))


def trace(args, root):
    """Time the whole command for a million rows in Azure's form."""
    random = np.random.default_rng(0)
    gaps = random.exponential(2e6, 10**6).cumsum().astype("timedelta64[us]")
    lengths = (
        random.lognormal(np.log(n), 0.6, 10**6).clip(1, 3 * n).astype(int) for n in (400, 100)
    )
    rows = zip(np.datetime64("2024-05-10") + gaps, *lengths, strict=True)
    with (root / "trace.csv").open("w") as file:
        print("TIMESTAMP,ContextTokens,GeneratedTokens", file=file)
        file.writelines(",".join(map(str, row)) + "\n" for row in rows)
    _timed_command(root, f"--trace={root / 'trace.csv'}", *estimates.save("Llama 3.1 8B", root))


def entries(args, root):
    """The rates at which one thread writes an entry of 128 MiB to shared memory, and reads it."""
    arrays = {str(n): np.ones((8, 1024, 128), np.float16) for n in range(64)}
    key = "ab" * 32
    settings = KVTransferSettings(True, True, "127.0.0.1", free_port(), 10**9)
    with contextlib.closing(SharedMemoryStore(settings)) as store:
        for name, action in {
            "write": lambda: store.put(key, entry_format.encode(key, arrays, 60)),
            "read": lambda: entry_format.decode(key, store.get(key)),
        }.items():
            seconds = np.median(timeit.repeat(action, number=1, repeat=7))
            print(f"{name}: {2**27 / seconds / 1e9:.2f} GB/s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (promise, search, trace, entries)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS], choices=WORKLOADS)
    parser.add_argument("--minutes", type=float, default=10, help="of each load test")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](arguments, Path(scratch))
