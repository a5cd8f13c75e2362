"""Rank passages for a query with a cross-encoder."""

import argparse

from vllm import LLM

QUERY = "How many people live in Berlin?"
PASSAGES = ["Berlin is known for its museums.", "Berlin has 3.7 million inhabitants.", "Cats purr."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    llm = LLM(parser.parse_args().model, runner="pooling")

    scores = [result.outputs.score for result in llm.score(QUERY, PASSAGES, use_tqdm=False)]
    print(f"\n{QUERY}")
    for rank, (score, passage) in enumerate(sorted(zip(scores, PASSAGES, strict=True))[::-1], 1):
        print(f"{rank}. {passage} ({score:.2f})")


if __name__ == "__main__":
    main()
