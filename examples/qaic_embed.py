"""Embed texts. Pooling and normalisation follow the model's own files."""

import argparse

from vllm import LLM

TEXTS = ["A cat sleeps on the sofa.", "The kitten is taking a nap.", "Interest rates rose again."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    llm = LLM(parser.parse_args().model, runner="pooling")

    vectors = [result.outputs.embedding for result in llm.embed(TEXTS, use_tqdm=False)]
    print(f"\nEach text has {len(vectors[0])} numbers. Their dot products with the first:")
    for text, vector in zip(TEXTS, vectors, strict=True):
        print(f"{sum(a * b for a, b in zip(vectors[0], vector, strict=True)):6.2f}  {text}")


if __name__ == "__main__":
    main()
