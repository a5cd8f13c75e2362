"""The simulator beside other CPU engines, in turns on the same cores: python -m benchmarks.peers"""

import argparse
import contextlib
import itertools
import json
import timeit
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from cpuinfo import get_cpu_info
from scipy.special import log_softmax
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.contestant import EngineProcess
from benchmarks.peers.engines import ENGINES
from benchmarks.peers.environments import model_for
from benchmarks.peers.report import OURS, plot, tables
from vllm_qaic.features.refine.rule import added_weights
from vllm_qaic.graph.microscaling import MXFP6_BYTES
from vllm_qaic.models.measure import measure

ROOT = Path(__file__).resolve().parents[2]
SAMPLING = {"greedy": 1.0, "top-p": 0.9}
KL_TOKENS = 128
RANDOM = np.random.default_rng(0)


def prompts(requests, length):
    """Random prompts. They are new each time, so that no engine gains from a prefix cache."""
    return RANDOM.integers(10, 10_000, (requests, length)).tolist()


def time_in_turns(processes, requests, work, top_p, rounds):
    """Time one case in each engine: its rate, its first token, and each later token."""
    tokens_in, tokens_out = map(int, work.split("/"))
    figures = {name: defaultdict(list) for name in processes}
    for _, (name, engine) in itertools.product(range(rounds), processes.items()):
        batch = prompts(requests, tokens_in)
        first, last, whole = engine.ask(prompts=batch, count=tokens_out, top_p=top_p)
        figures[name]["rate"].append(requests * tokens_out / whole)
        figures[name]["first"].append(first)
        figures[name]["each"].append((last - first) / (tokens_out - 1))
    return figures


def divergences(processes, model, file):
    """The mean KL divergence from float32 transformers, over some of the licence's text."""
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(model).encode(text)[400 : 400 + KL_TOKENS]
    lm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    exact = lm(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    for engine in processes.values():
        engine.ask(tokens=tokens, file=str(file))
        yield float((np.exp(exact) * (exact - log_softmax(np.load(file), -1))).sum(-1).mean())


def bandwidth():
    """The bytes a second at which this host reads its memory."""
    data = torch.ones(2**28)
    return data.nbytes / min(timeit.repeat(data.sum, number=1, repeat=5))


def compare(model, args):
    """Start every engine for one model, and measure its speed, memory and accuracy."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in dict.fromkeys([OURS, *args.peers]):
            script = [
                Path(__file__).with_name("engines.py"),
                name,
                model_for(name, model, args.folder),
            ]
            engine = EngineProcess(name, script, args.folder)
            processes[name] = engine
            stack.callback(engine.close)
            for requests, top_p in itertools.product(args.requests, SAMPLING.values()):
                engine.ask(prompts=prompts(requests, 8), count=4, top_p=top_p)
        cases = {}
        for work, requests, kind in itertools.product(args.work, args.requests, args.sampling):
            case = f"{requests} x {work}, {kind}"
            if case not in args.skip:
                rounds = args.rounds if requests == 1 else args.batch_rounds
                cases[case] = time_in_turns(processes, requests, work, SAMPLING[kind], rounds)
                print(case, json.dumps(cases[case]), flush=True)
        engines = {
            name: dict(description=engine.description, peak_mib=engine.peak_mib())
            for name, engine in processes.items()
        }
        found = divergences(processes, model, args.folder / "logprobs.npy")
        for facts, kl in zip(engines.values(), found, strict=True):
            facts["kl"] = kl
    speed = bandwidth()
    info = measure(AutoConfig.from_pretrained(model))
    weights = info.size.matmul_weights + added_weights(info)
    return dict(cases=cases, engines=engines, bandwidth=speed, bound=speed / weights / MXFP6_BYTES)


def main():
    """Compare the engines at each model size, and save the tables and a plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["135M", "360M"], help="of SmolLM2")
    parser.add_argument("--work", nargs="+", default=["128/64", "1024/64"], help="tokens in/out")
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16], choices=range(1, 17))
    parser.add_argument("--sampling", nargs="+", default=SAMPLING, choices=SAMPLING)
    parser.add_argument("--peers", nargs="*", default=ENGINES, choices=ENGINES)
    parser.add_argument("--skip", nargs="+", default=[], help="cases, as '16 x 1024/64, top-p'")
    parser.add_argument("--rounds", type=int, default=3, help="of a case with one request")
    parser.add_argument("--batch-rounds", type=int, default=1, help="of a case with more")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv-peers")
    args = parser.parse_args()
    args.folder = args.folder.resolve()
    args.folder.mkdir(parents=True, exist_ok=True)
    for size in args.sizes:
        results = compare(f"HuggingFaceTB/SmolLM2-{size}-Instruct", args)
        text = f"SmolLM2-{size} on {get_cpu_info()['brand_raw']}\n\n{tables(results)}"
        print(text)
        (args.folder / f"{size}.md").write_text(text)
        (args.folder / f"{size}.json").write_text(json.dumps(results))
        plot(results, args.folder / f"{size}.svg")


if __name__ == "__main__":
    main()
