"""Generate text with refined MXFP6 weights and an MXINT8 KV cache, on a card or the simulator."""

import argparse
import os
import statistics
import time

from vllm import LLM, SamplingParams

STORY = (
    "The lighthouse on Gull Rock was built in 1874, after two ships sank in one winter. Its first "
    "keeper, Marta Holm, stayed for thirty-one years. She rowed to the mainland once a month for "
    "oil, flour and letters, and wrote down the weather three times a day. In the great storm of "
    "1891 the lamp's glass broke, and she kept the flame alive all night behind a kitchen door "
    "that she had carried up the stairs. The light became automatic in 1968. Today the tower is a "
    "museum, and scientists use her notebooks to study how the climate of the coast has changed."
)
QUESTIONS = [
    "What is the capital of France?",
    f"{STORY}\n\nWho was the first keeper of the lighthouse?",
    "Write a Python function that adds two numbers.",
    "Name three planets.",
    f"{STORY}\n\nWhat is the tower used for today?",
    "Why is the sky blue?",
    "Give me one tip for sleeping better.",
    f"{STORY}\n\nSummarise this in one sentence.",
]
SLOTS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    # The baseline has only what cards have run before, and none has run this refinement.
    refines = os.environ.get("VLLM_QAIC_PRESET") != "baseline"
    llm = LLM(
        model,
        quantization="mxfp6",
        kv_cache_dtype="mxint8",
        additional_config={"override_qaic_config": {"mxfp6_refine": refines}},
        max_model_len=512,
        max_num_seqs=SLOTS,
        disable_log_stats=False,  # The time to first token comes from these statistics.
    )
    params = SamplingParams(temperature=0, max_tokens=64)
    started = time.perf_counter()
    if llm.get_tokenizer().chat_template:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        results = llm.chat(chats, params, use_tqdm=False)
    else:
        results = llm.generate(QUESTIONS, params, use_tqdm=False)
    seconds = time.perf_counter() - started

    for question, result in zip(QUESTIONS, results, strict=True):
        print(f"\nQ ({len(result.prompt_token_ids)} tokens): {question.splitlines()[-1]}")
        print(f"A: {result.outputs[0].text.strip()}")
    waits = [1000 * result.metrics.first_token_latency for result in results]
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    print(f"\n{len(QUESTIONS)} prompts on {SLOTS} slots")
    print(
        f"Time to first token: {min(waits):.0f} ms least, {statistics.median(waits):.0f} ms median"
    )
    print(f"Output: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s")


if __name__ == "__main__":
    main()
