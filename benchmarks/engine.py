"""The simulator beside itself: start-up, prefix hits, and how time and memory grow with the job."""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import numpy as np
import psutil
from vllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = np.random.default_rng(0)


def start(model=MODEL, **arguments):
    """Start an engine, by default with MXFP6 weights and an MXINT8 KV cache."""
    settings = dict(quantization="mxfp6", kv_cache_dtype="mxint8", max_model_len=2048)
    return LLM(model, **settings | arguments)


def tokens(count):
    """A prompt of random token ids."""
    return RANDOM.integers(10, 10_000, count).tolist()


def seconds(llm, prompts, count):
    """The time to generate `count` tokens greedily for each prompt."""
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    started = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return time.perf_counter() - started


def start_up(rounds):
    """Time the worker's build and load of its program, with an empty cache and with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        before = os.environ.copy()
        os.environ["VLLM_CACHE_ROOT"] = cache
        for state in ("cold", "warm"):
            llm = start()
            ours = llm.collective_rpc("load_seconds")[0]
            print(f"{state} start: {ours:.1f} s of ours")
            llm.llm_engine.engine_core.shutdown()
        os.environ.clear()
        os.environ.update(before)


def prefix(rounds):
    """Time the first token after a prefix hit, in a slot or the pool, and the cost of misses."""
    on, off = (
        start(max_num_seqs=2, enable_prefix_caching=c, **more)
        for c, more in ((True, dict(kv_cache_memory_bytes=2**30)), (False, {}))
    )
    times = {"off": [], "slot": [], "pool": [], "misses on": [], "misses off": []}
    for _ in range(rounds):
        system = tokens(1000)
        times["off"].append(seconds(off, [system + tokens(10)], 1))
        seconds(on, [system + tokens(10)], 1)
        times["slot"].append(seconds(on, [system + tokens(10)], 1))
        # Two requests at once take both slots, which pushes the prefix out to the pool.
        seconds(on, [tokens(20), tokens(20)], 8)
        times["pool"].append(seconds(on, [system + tokens(10)], 1))
        for name, llm in (("misses on", on), ("misses off", off)):
            times[name].append(seconds(llm, [tokens(128) for _ in range(4)], 64))
    median = {name: statistics.median(values) for name, values in times.items()}
    print(json.dumps({name: f"{1000 * value:.0f} ms" for name, value in median.items()}))
    for source in ("slot", "pool"):
        print(f"First token on a hit in a {source}: {median['off'] / median[source]:.1f}x sooner")
    print(f"Throughput with no hits: {median['misses off'] / median['misses on']:.3f}x")


def scaling(rounds):
    """Show the time and memory for ten times the tokens, and for ten times the requests."""
    llm = start(enable_prefix_caching=False)

    def report(name, requests, length, count):
        taken = seconds(llm, [tokens(length) for _ in range(requests)], count)
        resident = sum(child.memory_info().rss for child in psutil.Process().children(True))
        print(f"{name}: {taken:.2f} s, {resident / 2**20:.0f} MiB")

    seconds(llm, [tokens(128)], 4)
    report("180 tokens in, 20 out", 1, 180, 20)
    report("1800 tokens in, 200 out", 1, 1800, 200)
    report("8 requests", 8, 32, 16)
    report("80 requests", 80, 32, 16)


def memory(rounds):
    """Weigh the peak memory beyond vLLM's import against the weights and the KV in use.

    Run it twice, since the first run may have to compile.
    """
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    imported = psutil.Process().memory_info().rss
    refine = {"override_qaic_config": {"mxfp6_refine": True}}
    llm = start(max_model_len=1280, max_num_seqs=16, additional_config=refine)
    print(f"Started: {(psutil.Process().memory_info().rss - imported) / 2**20:.0f} MiB")
    planned = llm.llm_engine.vllm_config.qaic_plan.main.memory
    for requests in (1, 16):
        # The first prompt stays cached, so the second case has one fewer of its own.
        seconds(llm, [tokens(1024) for _ in range(requests - (requests > 1))], 16)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - imported
        needed = planned.weights + planned.kv(1024 + 16, requests)
        print(f"{requests} x 1040 tokens: {peak / 2**20:.0f} MiB, {peak / needed:.2f}x")


def main():
    """Run the part that the command line names."""
    parts = {part.__name__: part for part in (start_up, prefix, scaling, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    parts[args.part](args.rounds)


if __name__ == "__main__":
    main()
