"""Speculate with no draft model, on a task whose answer quotes its prompt."""

import argparse
import time

from vllm import LLM, SamplingParams

TEXT = (
    "The lighthouse on Gull Rock was built in 1874, after two ships sank in one winter. Its first "
    "keeper, Marta Holm, stayed for thirty-one years. She rowed to the mainland once a month."
)
PROMPT = f"Text: {TEXT}\n\nThe same text again: The lighthouse"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model

    for method in ("ngram", "suffix"):
        llm = LLM(
            model,
            quantization="mxfp6",
            kv_cache_dtype="mxint8",
            max_model_len=512,
            max_num_seqs=4,
            speculative_config={"method": method, "num_speculative_tokens": 4},
            disable_log_stats=False,
        )
        started = time.perf_counter()
        params = SamplingParams(temperature=0, max_tokens=44)
        output = llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]
        rate = len(output.token_ids) / (time.perf_counter() - started)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
        print(f"\n{method}:{output.text}")
        print(f"{accepted} of {len(output.token_ids)} tokens were drafts; {rate:.0f} tokens/s")
        # The next engine may need the same chip.
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
