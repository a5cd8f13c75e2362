"""The host's share of decoding, over the tests' stand-in SDK with a device that only takes time.

Run from the checkout: python -m benchmarks.host
"""

import json
import os
import statistics
import tempfile
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

from vllm import LLM, SamplingParams

from tests import stand_in
from tests.families import make_checkpoint, random_tokens

ROWS = 16
VOCABULARY = 128_256
RUN_MS = 12
STEPS = 200
GREEDY = dict(temperature=0)
TOP_P = dict(top_p=0.9)
KEYS = dict(aic_include_sampler=True, sample_without_top_k=True)
ON_DEVICE = dict(additional_config={"override_qaic_config": KEYS})
ENGINES = {
    "default": {},
    "async_scheduling=False": dict(async_scheduling=False),
    "on the device": ON_DEVICE,
}


def measure(llm, sdk, traces, settings):
    """Decode a full batch, and describe the runner's time a step and how busy the device was."""
    prompts = [{"prompt_token_ids": random_tokens(8, seed)} for seed in range(ROWS)]
    params = SamplingParams(max_tokens=STEPS, ignore_eos=True, **settings)
    before = len(sdk.events())
    llm.start_profile()
    llm.generate(prompts, params, use_tqdm=False)
    llm.stop_profile()
    runs = [run for run in sdk.events()[before:] if run["shapes"]["input_ids"] == [ROWS, 1]][5:]
    busy = sum(run["end"] - run["start"] for run in runs) / (runs[-1]["end"] - runs[0]["start"])

    (file,) = traces.glob("*.json")
    spans = [event for event in json.loads(file.read_text())["traceEvents"] if "dur" in event]
    file.unlink()
    parts = {span["name"] for span in spans} - {"run"}
    host = {p: statistics.median(s["dur"] for s in spans if s["name"] == p) / 1000 for p in parts}
    shares = ", ".join(f"{part} {time:.2f}" for part, time in sorted(host.items()))
    return f"runner {sum(host.values()):.2f} ms a step ({shares}), device busy {busy:.1%}"


def main():
    """Measure each engine with each way of sampling."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = make_checkpoint(folder / "model", vocab_size=VOCABULARY, num_hidden_layers=2)
        sdk = stand_in.install(folder / "sdk")
        sdk.configure(run_ms=RUN_MS, compute=False, log_runs=True)
        os.environ.update(sdk.environ, VLLM_CACHE_ROOT=str(folder / "cache"))
        for name, arguments in ENGINES.items():
            llm = LLM(
                model,
                skip_tokenizer_init=True,
                max_model_len=256,
                hf_overrides=dict(max_position_embeddings=256),
                profiler_config=dict(profiler="torch", torch_profiler_dir=str(folder / "traces")),
                **arguments,
            )
            for settings in (GREEDY, TOP_P):
                result = measure(llm, sdk, folder / "traces", settings)
                print(f"{name}, {settings}: {result}")
            llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
