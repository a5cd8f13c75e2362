"""Classify texts. The default model is DistilBERT, which is not listed and so is tried first."""

import argparse

from vllm import LLM

TEXTS = ["What a wonderful film.", "I want those two hours back."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    llm = LLM(parser.parse_args().model, runner="pooling")

    labels = llm.llm_engine.model_config.hf_config.id2label
    for text, result in zip(TEXTS, llm.classify(TEXTS, use_tqdm=False), strict=True):
        chance, index = max((chance, index) for index, chance in enumerate(result.outputs.probs))
        print(f"{labels[index]} ({chance:.2f}): {text}")


if __name__ == "__main__":
    main()
