"""The simulator beside transformers in one run, and the cost of a long compiled context."""

import argparse
import os
import statistics
import time

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import numpy as np
import torch
from cpuinfo import get_cpu_info
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

TOKENS_IN, TOKENS_OUT = 128, 64
RANDOM = np.random.default_rng(0)


def seconds(generate, requests, tokens_in=TOKENS_IN, tokens_out=TOKENS_OUT):
    prompts = RANDOM.integers(10, 10_000, (requests, tokens_in)).tolist()
    started = time.perf_counter()
    generate(prompts, tokens_out)
    return time.perf_counter() - started


def plugin(model, context):
    llm = LLM(model, quantization="mxfp6", max_model_len=context, max_num_seqs=16)

    def generate(prompts, count):
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

    return generate


def transformers(model, dtype):
    lm = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(prompts, count):
        ids = torch.tensor(prompts)
        limits = dict(min_new_tokens=count, max_new_tokens=count)
        lm.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    return generate


def decode_step_ms(generate, requests):
    """The 32 steps from 144 tokens of context to 176, with the prefill taken off."""
    return (seconds(generate, requests, 144, 33) - seconds(generate, requests, 144, 1)) / 32 * 1e3


def medians(engines, measure, rounds):
    """The engines take turns, so that a drift in the machine's speed touches all alike."""
    table = [[measure(generate) for generate in engines.values()] for _ in range(rounds)]
    return dict(zip(engines, map(statistics.median, zip(*table, strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    contexts = {context: plugin(args.model, context) for context in (256, 2048)}
    peers = {
        str(dtype): transformers(args.model, dtype) for dtype in (torch.float32, torch.bfloat16)
    }
    for generate in (*contexts.values(), *peers.values()):
        seconds(generate, 2, tokens_out=4)

    print(get_cpu_info()["brand_raw"])
    for count in (1, 16):
        engines = {"vllm-qaic": contexts[256]} | peers
        times = medians(engines, lambda g, n=count: seconds(g, n), args.rounds)
        rates = ", ".join(f"{name} {count * TOKENS_OUT / t:.0f}" for name, t in times.items())
        ratio = min(times[name] for name in peers) / times["vllm-qaic"]
        print(f"{count} request(s), output tokens/s: {rates}; {ratio:.2f}x the faster peer")
        short, long = medians(
            contexts, lambda g, n=count: decode_step_ms(g, n), args.rounds
        ).values()
        print(
            f"  decode step: {short:.1f} ms at context 256, {long:.1f} at 2048; {long / short:.2f}x"
        )


if __name__ == "__main__":
    main()
