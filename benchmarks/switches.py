"""What `paged_kv` and `mixed_batches` are estimated to gain, on the timed back end.

The engine is real. The clock is the device's alone, so nothing waits and the host counts as free.
"""

import os
import random
import tempfile
from types import SimpleNamespace
from unittest import mock

os.environ.update(VLLM_QAIC_BACKEND="timed", VLLM_ENABLE_V1_MULTIPROCESSING="0")

from benchmarks.estimates import save


class Clock:
    """Moves only when the device sleeps."""

    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


def simulate(folder, card, prompts, output_len, clients, switch=None, **settings):
    """Each client sends its next prompt as its last ends. Gives tokens/s, and the most at once."""
    from vllm import LLM, SamplingParams

    os.environ["VLLM_QAIC_CARD"] = card
    overrides = {"override_qaic_config": {switch: True} if switch else {}}
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        quantization="mxfp6",
        additional_config=overrides,
        **settings,
    )
    engine = llm.llm_engine
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
    clock = Clock()
    unsent = list(enumerate(prompts))
    most = 0
    time = SimpleNamespace(monotonic=lambda: clock.now, sleep=clock.sleep)
    with mock.patch("vllm_qaic.backends.timed.device.time", time):
        while unsent or engine.has_unfinished_requests():
            while unsent and engine.get_num_unfinished_requests() < clients:
                number, prompt = unsent.pop()
                engine.add_request(str(number), {"prompt_token_ids": prompt}, params)
            engine.step()
            most = max(most, llm.collective_rpc("occupancy")[0]["slots"])
    engine.engine_core.shutdown()
    return len(prompts) * output_len / clock.now, most


def random_prompts(count, shortest, longest):
    rng = random.Random(0)
    return [rng.choices(range(10_000), k=rng.randint(shortest, longest)) for _ in range(count)]


def main(folder):
    save("Llama 3.1 8B", folder)
    traffic = (folder, "pro", random_prompts(96, 500, 4000), 256, 32)
    # Five slots are all that fit.
    slots = simulate(*traffic, max_model_len=32768, max_num_seqs=5)
    paged = simulate(*traffic, "paged_kv", max_model_len=32768, max_num_seqs=32)
    print(f"slots: {slots[0]:.1f} tokens/s, {slots[1]} at once")
    print(f"paged_kv: {paged[0]:.1f} tokens/s, {paged[1]} at once, {paged[0] / slots[0]:.2f}x")

    traffic = (folder, "ultra", random_prompts(96, 1024, 1024), 128, 16)
    settings = dict(max_model_len=2048, tensor_parallel_size=4, kv_cache_dtype="mxint8")
    apart, mixed = (simulate(*traffic, switch, **settings)[0] for switch in (None, "mixed_batches"))
    print(f"apart: {apart:.1f} tokens/s; mixed_batches: {mixed:.1f}, {mixed / apart:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
