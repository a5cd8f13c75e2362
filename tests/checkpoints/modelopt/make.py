"""Have ModelOpt write the checkpoints in this folder, each with the weights that it meant.

They are stored because importing ModelOpt is slow, and changes vLLM and transformers.
To write them again, install nvidia-modelopt (0.49.0 made these) and run this file.
"""

from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = dict(vocab_size=32, hidden_size=32, intermediate_size=48, num_hidden_layers=1)


@torch.no_grad()
def make(folder, recipe):
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, num_attention_heads=2, architectures=["LlamaForCausalLM"])
    model = LlamaForCausalLM(config).eval()
    mtq.quantize(model, recipe, lambda model: model(torch.arange(20)[None]))
    linears = {name: part for name, part in model.named_modules() if name.endswith("_proj")}
    shapes = {name: part.weight.shape for name, part in linears.items()}
    if folder.name == "fp8":
        meant = {name: part.weight_quantizer(part.weight) for name, part in linears.items()}
    export_hf_checkpoint(model, dtype=torch.float32, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    if folder.name == "nvfp4":
        meant = {
            name: NVFP4QTensor(shape, torch.float32, stored[f"{name}.weight"]).dequantize(
                scale=stored[f"{name}.weight_scale"],
                double_scale=stored[f"{name}.weight_scale_2"],
                block_sizes={-1: 16},
            )
            for name, shape in shapes.items()
        }
    save_file(
        {f"{name}.weight": weight for name, weight in meant.items()}, folder / "meant.safetensors"
    )
    (folder / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    make(Path(__file__).parent / "nvfp4", mtq.NVFP4_DEFAULT_CFG)
    make(Path(__file__).parent / "fp8", mtq.FP8_DEFAULT_CFG)
