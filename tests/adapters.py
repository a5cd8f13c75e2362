"""Random PEFT adapters, and peft as the oracle for them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from vllm.lora.request import LoRARequest

from tests.families import load_oracle

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
# The forms in which people publish them.
STYLES = [
    dict(r=8, lora_alpha=16, target_modules=ATTENTION + MLP),
    dict(r=1, lora_alpha=3, target_modules=["q_proj", "v_proj"]),
    dict(r=16, lora_alpha=4, target_modules=MLP, use_rslora=True),
    dict(r=5, lora_alpha=5, target_modules="all-linear", dtype=torch.bfloat16),
    dict(r=4, lora_alpha=8, target_modules=ATTENTION, layers_to_transform=[1], dtype=torch.half),
    dict(
        r=4,
        lora_alpha=8,
        target_modules=ATTENTION + MLP,
        rank_pattern={"o_proj": 11, "layers.0.mlp.up_proj": 2},
        alpha_pattern={r"^model\.layers\.[12]\..*v_proj": 30},
    ),
]


def make_adapter(folder, model, number=1, dtype=torch.float32, std=0.1, **settings):
    """`number` is its id and its seed. With no settings, it chooses the style too."""
    if not settings:
        return make_adapter(folder, model, number, **STYLES[(number - 1) % len(STYLES)])
    adapted = get_peft_model(
        load_oracle(model) if isinstance(model, str) else model, LoraConfig(**settings)
    )
    torch.manual_seed(number)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=std)
    adapted.to(dtype).save_pretrained(folder)
    return LoRARequest(f"adapter {number}", number, str(folder))


def adapted_oracle(model, request):
    base = load_oracle(model)
    return PeftModel.from_pretrained(base, request.lora_path).eval() if request else base
