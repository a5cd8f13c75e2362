"""Speculate with a draft model. On a card, the two programs share the cores of one chip."""

import argparse

from vllm import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Write a Python function that adds two numbers."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    llm = LLM(
        args.model,
        quantization="mxfp6",
        kv_cache_dtype="mxint8",
        max_model_len=512,
        max_num_seqs=4,
        speculative_config={"model": args.draft, "num_speculative_tokens": 3},
        additional_config={
            # The target takes the other cores.
            "draft_override_qaic_config": {"num_cores": 6},
            # By default the engine drafts only where that pays.
            "override_qaic_config": {"adaptive_speculation": False},
        },
        disable_log_stats=False,
    )
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48), use_tqdm=False)
    for question, result in zip(QUESTIONS, results, strict=True):
        print(f"\nQ: {question}\nA: {result.outputs[0].text.strip()}")
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
    drafted = metrics["vllm:spec_decode_num_draft_tokens"].value
    print(f"\nThe target accepted {accepted} of {drafted} drafts.")


if __name__ == "__main__":
    main()
