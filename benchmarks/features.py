"""What speculation gains and LoRA costs, beside a plain engine: python -m benchmarks.features"""

import argparse
import statistics
import tempfile
import time

from benchmarks.engine import MODEL, SamplingParams, start, tokens
from tests.adapters import make_adapter

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = (
    "The lighthouse on Gull Rock was built in 1874, after two ships sank in one winter. Its first "
    "keeper, Marta Holm, stayed for thirty-one years. She rowed to the mainland once a month for "
    "oil, flour and letters, and wrote down the wether three times a day. In the great storm of "
    "1891 the lamp's glass broke, and she kept the flame alive all nigth behind a kitchen door "
    "that she had carried up the stairs. The light became automatic in 1968. Today the tower is a "
    "museum, and scientists use her notebooks to study how the climate of the coast has changed."
)
TASKS = {
    "editing": f"Correct the spelling in this text, and write all of it again:\n\n{TEXT}",
    "prose": "Write a short story about a fox who finds a key.",
}


def timed(action):
    """The seconds that a call takes, and its result."""
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def speculation(rounds):
    """Compare n-gram and draft-model speculation with plain decoding, on two tasks."""
    methods = {
        "plain": None,
        "ngram": dict(method="ngram", num_speculative_tokens=10),
        "draft model": dict(model=MODEL, num_speculative_tokens=3),
    }
    settings = dict(max_model_len=512, max_num_seqs=4, enable_prefix_caching=False)
    engines = {k: start(TARGET, speculative_config=v, **settings) for k, v in methods.items()}
    params = SamplingParams(temperature=0, max_tokens=128)
    for task, question in TASKS.items():
        rates = {name: [] for name in engines}
        chat = [{"role": "user", "content": question}]
        for _ in range(rounds):
            for name, llm in engines.items():
                seconds, (result,) = timed(lambda: llm.chat(chat, params, use_tqdm=False))  # noqa: B023
                rates[name].append(len(result.outputs[0].token_ids) / seconds)
        plain = statistics.median(rates.pop("plain"))
        ratios = (f"{name} {statistics.median(rate) / plain:.2f}x" for name, rate in rates.items())
        print(f"{task}: plain {plain:.0f} tokens/s, {', '.join(ratios)}")


def lora(rounds):
    """Time the loading of an adapter, and a batch over four adapters beside the base model."""
    engines = start(), start(enable_lora=True, max_loras=4)
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)

    def batch(llm, loras):
        prompts = [{"prompt_token_ids": tokens(128)} for _ in range(16)]
        return timed(lambda: llm.generate(prompts, params, lora_request=loras, use_tqdm=False))[0]

    with tempfile.TemporaryDirectory() as folder:
        style = dict(r=16, target_modules="all-linear", std=0.01)
        loras = [make_adapter(f"{folder}/{n}", MODEL, n, **style) for n in range(1, 5)]
        loads = [timed(lambda new=new: engines[1].llm_engine.add_lora(new))[0] for new in loras]
        print(f"Loading a new adapter: {1000 * statistics.median(loads):.0f} ms")
        ratios = [batch(engines[0], None) / batch(engines[1], loras * 4) for _ in range(rounds)]
    print(f"16 requests over 4 adapters: {statistics.median(ratios):.0%} of the base throughput")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speculation, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    parts[args.part](args.rounds)
