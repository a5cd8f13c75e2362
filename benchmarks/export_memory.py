"""Peak memory and disk of building a random bfloat16 checkpoint of a real model's shape."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

SHAPES = {
    "1B": dict(hidden_size=2048, num_hidden_layers=16, num_attention_heads=32),
    "3B": dict(hidden_size=3072, num_hidden_layers=28, num_attention_heads=24),
}
LLAMA_3_2 = dict(
    vocab_size=128256, intermediate_size=8192, num_key_value_heads=8, tie_word_embeddings=True
)


def make(folder, shape):
    """Save a random checkpoint of this shape."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("meta"):
        config = LlamaConfig(**LLAMA_3_2, **SHAPES[shape])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]) / 50)
    model.save_pretrained(folder / "model")


def build(folder, shape):
    """Export and compile the checkpoint, and print the peak memory and the export's size."""
    from tests.devices import build, checkpoint_of, tiny_spec
    from vllm_qaic.store import Store

    model = str(folder / "model")
    started = time.perf_counter()
    build(model, Store(folder), tiny_spec(1024, 4, 128, mxfp6=True))
    checkpoint = checkpoint_of(model)
    size = sum(file.stat().st_size for file in checkpoint.files) / 1e9
    export = sum(file.stat().st_size for file in folder.glob("exports/*/*")) / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{shape}: checkpoint {size:.2f} GB, export {export:.2f} GB ({export / size:.2f} times), "
        f"peak memory {peak:.2f} GB, "
        f"{time.perf_counter() - started:.0f} s"
    )


def main():
    """Run each step in a process of its own, so that the peak is the build's alone."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    shape = parser.parse_args().shape
    with tempfile.TemporaryDirectory() as folder:
        for step in (make, build):
            process = multiprocessing.Process(target=step, args=(Path(folder), shape))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
