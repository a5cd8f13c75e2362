"""What speculation gains, beside a plain engine: python -m benchmarks.features"""

import argparse
import os
import tempfile
import time

import numpy as np
from transformers import LlamaConfig

from benchmarks.engine import MODEL, SamplingParams, start, tokens
from tests.engines import counter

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
UNSEEN = (
    TASKS["prose"],
    "How does a refrigerator work?",
    "Give me advice for my first job interview.",
)
LLAMA_3_8B = dict(
    architectures=["LlamaForCausalLM"],
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)


def timed(action):
    """The seconds that a call takes, and its result."""
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def compare(title, engines, questions, rounds, **sampling):
    """Print each engine's tokens a second against those of the one named plain."""
    params = SamplingParams(**dict(temperature=0, max_tokens=128) | sampling)
    chats = [[{"role": "user", "content": question}] for question in questions]
    rates = {name: [] for name in engines}
    for _ in range(rounds):
        for name, llm in engines.items():
            seconds, results = timed(lambda: llm.chat(chats, params, use_tqdm=False))  # noqa: B023
            rates[name].append(sum(len(r.outputs[0].token_ids) for r in results) / seconds)
    plain = np.array(rates.pop("plain"))
    # Round by round, since the machine's speed drifts.
    ratios = (f"{name} {np.median(rate / plain):.2f}x" for name, rate in rates.items())
    print(f"{title}: plain {np.median(plain):.0f} tokens/s, {', '.join(ratios)}", flush=True)


def compare_on_bad_drafts(engines, rounds):
    """The same at temperature 1.5. The differences are small, so it takes more rounds."""
    for count, length, times in ((1, 128, 5), (16, 48, 3)):
        hot = dict(temperature=1.5, ignore_eos=True, max_tokens=length)
        questions = [TASKS["prose"]] * count
        compare(f"{count} at temperature 1.5", engines, questions, times * rounds, **hot)


def speculation(args):
    """Compare n-gram and draft-model speculation with plain decoding, where it pays and not."""
    methods = {
        "plain": None,
        "ngram": dict(method="ngram", num_speculative_tokens=10),
        "draft model": dict(model=MODEL, num_speculative_tokens=3),
    }
    settings = dict(max_model_len=512, max_num_seqs=16, enable_prefix_caching=False)
    engines = {k: start(TARGET, speculative_config=v, **settings) for k, v in methods.items()}
    for task, question in TASKS.items():
        compare(task, engines, [question], args.rounds)
    compare_on_bad_drafts(engines, args.rounds)


def head(args):
    """Compare the EAGLE-3 head of `benchmarks.train_head` with plain decoding, on new prompts."""
    drafts = dict(method="eagle3", model=args.head, num_speculative_tokens=3)
    settings = dict(max_model_len=512, max_num_seqs=16, enable_prefix_caching=False)
    settings |= dict(disable_log_stats=False)
    engines = {"plain": start(**settings), "eagle3": start(speculative_config=drafts, **settings)}
    # vLLM counts a step that backed off as one with drafts, so this engine gives the length.
    fixed = {"override_qaic_config": {"adaptive_speculation": False}}
    engines["always"] = start(speculative_config=drafts, additional_config=fixed, **settings)
    for question in UNSEEN:
        compare(question, engines, [question], args.rounds)
    accepted, steps = (
        counter(engines["always"], f"spec_decode_num_{name}")
        for name in ("accepted_tokens", "drafts")
    )
    print(f"Accepted length: {1 + accepted / steps:.2f} tokens a step")
    del engines["always"]
    compare_on_bad_drafts(engines, args.rounds)


def timed_head(args):
    """Estimate EAGLE-3 on Llama-3-8B and an Ultra, with 70% of drafts accepted."""
    os.environ.update(VLLM_QAIC_BACKEND="timed", VLLM_QAIC_CARD="ultra")
    params = SamplingParams(temperature=0, max_tokens=512, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        target, drafter = f"{folder}/target", f"{folder}/head"
        LlamaConfig(**LLAMA_3_8B, num_hidden_layers=32).save_pretrained(target)
        LlamaConfig(**LLAMA_3_8B, num_hidden_layers=1, draft_vocab_size=32000).save_pretrained(
            drafter
        )
        drafts = dict(
            speculative_config=dict(method="eagle3", model=drafter, num_speculative_tokens=3),
            additional_config={"override_qaic_config": {"acceptance_rate": 0.7}},
        )
        rates = []
        for more in ({}, drafts):
            chips = dict(tensor_parallel_size=4, max_num_seqs=1, skip_tokenizer_init=True)
            llm = start(target, **chips, **more)
            seconds = sum(
                timed(lambda: llm.generate([tokens(128)], params, use_tqdm=False))[0]  # noqa: B023
                for _ in range(args.rounds)
            )
            rates.append(args.rounds * params.max_tokens / seconds)
            llm.llm_engine.engine_core.shutdown()
    print(f"Estimated: plain {rates[0]:.0f} tokens/s, eagle3 {rates[1] / rates[0]:.2f}x")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speculation, head, timed_head)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--head", help="the folder that benchmarks.train_head wrote")
    args = parser.parse_args()
    parts[args.part](args)
