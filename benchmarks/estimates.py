"""Estimates for well-known models, and `plan` beside `vllm bench serve` on the timed back end.

Run from the checkout: python -m benchmarks.estimates table (or: graphs, timed)
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

import psutil
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.families import SMOLLM
from tests.servers import VLLM, serve
from vllm_qaic.cli import main as command
from vllm_qaic.graph.microscaling import MXFP6_BYTES
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.tools.sizing.program_cost import ProgramCost

SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
LLAMA_3 = dict(vocab_size=128256, max_position_embeddings=131072)
# Each model's type, chips, sizes, and other fields that differ from transformers' defaults.
MODELS = {
    "Llama 3.1 8B": ("llama", 4, (32, 4096, 14336, 32, 8), LLAMA_3),
    "Gemma 3 27B": (
        "gemma3_text",
        4,
        (62, 5376, 21504, 32, 16),
        dict(head_dim=128, sliding_window=1024),
    ),
    "Qwen3 30B-A3B": ("qwen3_moe", 4, (48, 2048, 6144, 32, 4), dict(head_dim=128)),
    "Qwen3 32B": ("qwen3", 4, (64, 5120, 25600, 64, 8), {}),
    "Llama 3.3 70B": ("llama", 8, (80, 8192, 28672, 64, 8), LLAMA_3),
    "gpt-oss-120b": ("gpt_oss", 8, (36, 2880, 2880, 64, 8), {}),
}
FORMATS = ["--quantization=mxfp6", "--kv-cache-dtype=mxint8", "--max-model-len=2048"]


def save(name, folder):
    """Write the model's config, and give its engine flags."""
    kind, chips, sizes, others = MODELS[name]
    fields = dict(zip(SIZES.split(), sizes, strict=True)) | others
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]
    AutoConfig.for_model(kind, architectures=architectures, **fields).save_pretrained(folder)
    return [*FORMATS, f"--tensor-parallel-size={chips}"]


def report(folder, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["plan", str(folder), "--json", "--card=ultra", *flags])
    return json.loads(printed.getvalue())


def plan(folder, flags, input_len, output_len, concurrency):
    traffic = [
        f"--input-len={input_len}",
        f"--output-len={output_len}",
        f"--concurrency={concurrency}",
    ]
    return report(folder, *traffic, *flags)["estimate"]


def table(folder):
    for name in MODELS:
        flags = save(name, folder)
        started = time.monotonic()
        one = plan(folder, flags, 1024, 256, 1)
        seconds = time.monotonic() - started
        many = plan(folder, flags, 1024, 256, 16)
        print(
            f"| {name} | {MODELS[name][1]} | {one['ttft_ms'] / 1000:.2f} s "
            f"| {one['tpot_ms']:.0f} ms "
            f"| {many['tpot_ms']:.0f} ms | {many['output_tokens_per_s']:.0f} | "
            f"{many['throughput_bound']} | (planned in {seconds:.0f} s)",
            flush=True,
        )


def graphs(folder):
    """What the passes for experts, windows and many chips give."""
    save("Qwen3 30B-A3B", folder)
    one = plan(folder, ["--quantization=mxfp6", "--max-num-seqs=8"], 1024, 256, 1)
    print(f"Qwen3 30B-A3B, 8 slots, one request: {one['tpot_ms']:.1f} ms a token")
    save("gpt-oss-120b", folder)
    spec = ProgramSpec(4096, 8, (), passes=(ExpertForms(None),))
    work = ProgramCost(AutoConfig.from_pretrained(folder)).work(Shape(1, 1), 4096, spec)
    print(f"gpt-oss-120b reads {work.matmul_weights * MXFP6_BYTES / 1e9:.2f} GB a token")
    save("Gemma 3 27B", folder)
    held = report(folder, "--max-model-len=32768", "--max-num-seqs=1")["bytes_per_chip"]["kv_cache"]
    print(f"Gemma 3 27B at 32k: {4 * held / 2**30:.2f} GiB a sequence")
    for name, chips in (("Llama 3.3 70B", 16), ("Qwen3 30B-A3B", 8)):
        save(name, folder)
        print(f"{name} on {chips} chips fits: {report(folder, f'-tp={chips}')['fits']}")


def timed(folder):
    flags = save("Llama 3.3 70B", folder)
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    expected = plan(folder, flags, 256, 32, 4)
    environ = dict(VLLM_QAIC_BACKEND="timed", VLLM_QAIC_CARD="ultra")
    with serve(folder, flags, environ) as server:
        options = """--random-input-len=256 --random-output-len=32 --max-concurrency=4
            --num-prompts=12 --ignore-eos --save-result --result-filename=result.json"""
        where = [f"--model={folder}", f"--base-url={server.url}", f"--result-dir={folder}"]
        subprocess.run(
            [*VLLM, "bench", "serve", *where, *options.split()], check=True, capture_output=True
        )
        main = psutil.Process(server.process.pid)
        memory = sum(p.memory_full_info().pss for p in (main, *main.children(recursive=True)))
    measured = json.loads((folder / "result.json").read_text())
    for ours, theirs in (
        ("ttft_ms", "mean_ttft_ms"),
        ("tpot_ms", "mean_tpot_ms"),
        ("output_tokens_per_s", "output_throughput"),
    ):
        ratio = measured[theirs] / expected[ours]
        print(f"{ours}: plan {expected[ours]:.1f}, bench {measured[theirs]:.1f}, {ratio:.3f}x")
    print(f"The server's processes hold {memory / 2**30:.2f} GiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("table", "graphs", "timed"))
    benchmark = {"table": table, "graphs": graphs, "timed": timed}[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as scratch:
        benchmark(Path(scratch))
