"""1,000 sentences of mixed length, beside sentence-transformers in the same run."""

import argparse
import os
import re
import statistics
import timeit
from pathlib import Path

import numpy as np

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")


def sentences(count):
    """Cut sentences of 3 to 150 words, with a median of 18, from the licence's text."""
    words = re.findall(r"\w\S*", (Path(__file__).parent.parent / "LICENSE").read_text())
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(18), 0.7, count).clip(3, 150).astype(int)
    starts = rng.integers(0, len(words) - 150, count)
    return [" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True)]


def main():
    """Time both libraries in turns, and compare their vectors."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    texts = sentences(1000)

    from sentence_transformers import SentenceTransformer
    from vllm import LLM

    llm = LLM(args.model)
    peer = SentenceTransformer(args.model, device="cpu")
    runs = {
        "vllm-qaic": lambda: [r.outputs.embedding for r in llm.embed(texts, use_tqdm=False)],
        "sentence-transformers": lambda: peer.encode(texts),
    }
    difference = np.abs(np.subtract(*(run() for run in runs.values()))).max()
    rounds = [[timeit.timeit(run, number=1) for run in runs.values()] for _ in range(args.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"vllm-qaic {ours:.2f} s, sentence-transformers {theirs:.2f} s: {theirs / ours:.2f}x")
    print(f"Largest difference: {difference:.1e}")


if __name__ == "__main__":
    main()
