"""Top-p over 16 rows of 128,256 logits: this plugin's sampler beside vLLM's stock CPU path.

Needs vLLM 0.28.0, and a C++ compiler for the part of the stock path that torch compiles.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from cpuinfo import get_cpu_info
from vllm import SamplingParams
from vllm.v1.sample.ops import topk_topp_sampler

from vllm_qaic.runtime.sampling import Sampler, SamplingState

ROWS = 16
VOCAB = 128_256
# The standard deviation of normally distributed logits.
SPREADS = {"peaked": 6.0, "flat": 0.5}


def median_ms(sample: Callable[[np.ndarray], object], logits: np.ndarray, repeats: int) -> float:
    """The median time of one call, in milliseconds."""
    sample(logits.copy())  # compiles
    seconds = []
    for _ in range(repeats):
        fresh = logits.copy()
        start = time.perf_counter()
        sample(fresh)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e3


def main() -> None:
    """Time both samplers on peaked and on flat logits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    sampler = Sampler(VOCAB, seed=0)
    states = [SamplingState(SamplingParams(top_p=args.top_p), [0]) for _ in range(ROWS)]
    # The CUDA wheel brings a Triton that cannot run on a processor.
    topk_topp_sampler.HAS_TRITON = False
    stock_sampler = topk_topp_sampler.TopKTopPSampler()
    top_p = torch.full((ROWS,), args.top_p)

    def ours(logits: np.ndarray) -> object:
        return sampler.sample(logits, states)

    def stock(logits: np.ndarray) -> object:
        return stock_sampler.forward_cpu(torch.from_numpy(logits), {}, None, top_p)

    print(f"{get_cpu_info()['brand_raw']}; threads: vLLM {torch.get_num_threads()}, ours 1")
    print(f"top-p {args.top_p}, {ROWS} x {VOCAB:,} logits, median of {args.repeats}")
    rng = np.random.default_rng(0)
    for name, spread in SPREADS.items():
        logits = rng.standard_normal((ROWS, VOCAB), np.float32) * spread
        stock_ms, our_ms = (median_ms(sample, logits, args.repeats) for sample in (stock, ours))
        print(f"{name:7} vLLM {stock_ms:7.2f} ms  ours {our_ms:5.2f} ms  {stock_ms / our_ms:.0f}x")


if __name__ == "__main__":
    main()
