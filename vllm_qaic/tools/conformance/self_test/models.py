"""Tiny random models, one for each kind of layer that a card's compiler must take."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from vllm_qaic.checkpoints.checkpoint import Checkpoint
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.models.measure import measure
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT

VOCAB = 512
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": DEFAULT_CONTEXT,
}
_OWN_SIZES: dict[str, dict[str, object]] = {
    "llama": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}


def random_model(model_type: str) -> PreTrainedModel:
    """A two-layer transformers model of this family, with seeded random weights."""
    config = AutoConfig.for_model(model_type, **_SIZES | _OWN_SIZES[model_type])
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        # A norm stays near its neutral value, which is 0 in some families and 1 in others.
        centre = weight.data if "norm" in name else 0
        # Large enough that any mistake moves the logits, and exact in fp16.
        weight.data = (torch.randn(weight.shape, generator=generator) * 0.1 + centre).half().float()
    return model.eval()


def open_saved(folder: Path) -> tuple[Checkpoint, ModelInfo]:
    """Such a model, once it is saved."""
    config = AutoConfig.from_pretrained(folder)
    return Checkpoint.find(str(folder), config), measure(config)
