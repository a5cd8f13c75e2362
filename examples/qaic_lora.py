"""Serve LoRA adapters beside their base model, in one batch and with no compile for any of them.

With no arguments it first trains two small adapters, which needs `pip install peft`.
"""

import argparse
import multiprocessing
import tempfile

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

PROMPT = "My favourite animal is the"
LESSONS = {"penguin": " penguin of Antarctica.", "camel": " camel of the desert."}


def train(model: str, folder: str) -> None:
    """Train an adapter on each of LESSONS, and save it under its name in `folder`."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for name, ending in LESSONS.items():
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        adapted = get_peft_model(base, LoraConfig(r=4, target_modules=["v_proj", "down_proj"]))
        optimiser = torch.optim.Adam(adapted.parameters(), lr=2e-3)
        tokens = tokenizer(PROMPT + ending, return_tensors="pt").input_ids
        for _ in range(12):
            adapted(tokens, labels=tokens).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        adapted.save_pretrained(f"{folder}/{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="*", help="folders, or names on the hub")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        paths = {path: path for path in args.adapters}
        if not paths:
            # vLLM forks its engine, which is safest from a process that has not run torch.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(train, (args.model, folder))
            paths = {name: f"{folder}/{name}" for name in LESSONS}
        llm = LLM(
            args.model,
            quantization="mxfp6",
            kv_cache_dtype="mxint8",
            max_model_len=512,
            max_num_seqs=4,
            enable_lora=True,
            max_loras=2,
        )
        loras = [LoRARequest(name, id_, path) for id_, (name, path) in enumerate(paths.items(), 1)]
        results = llm.generate(
            [args.prompt] * (1 + len(loras)),
            SamplingParams(temperature=0, max_tokens=16, stop="."),
            lora_request=[None, *loras],
            use_tqdm=False,
        )
    for name, result in zip(["base model", *paths], results, strict=True):
        print(f"{name}: {args.prompt}{result.outputs[0].text}")


if __name__ == "__main__":
    main()
