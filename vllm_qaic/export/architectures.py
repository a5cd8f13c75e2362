"""The architectures that are known to export correctly, and what a config says of their size."""

import copy
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from vllm_qaic.errors import UnsupportedError

# Each has a row in tests/families.py.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class ModelSize:
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    # Elements, as the graph holds them: a tied head is a second copy of the embedding table.
    matmul_weights: int
    other_weights: int

    @property
    def kv_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size


def check_architecture(config: PreTrainedConfig) -> None:
    if config.model_type not in MODEL_TYPES:
        raise UnsupportedError(
            f"The architecture {config.model_type!r} is not supported. "
            f"These are: {', '.join(MODEL_TYPES)}."
        )
    if getattr(config, "is_causal", True) is False:
        raise UnsupportedError("config.json has is_causal=false, but attention here is causal.")
    if getattr(config, "quantization_config", None):
        raise UnsupportedError("Quantised checkpoints are not supported. Use the unquantised one.")


def measure(config: PreTrainedConfig) -> ModelSize:
    """Count weights on the meta device, so that only config.json is needed."""
    model = _skeleton(config)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    matmul_weights = sum(linear.weight.numel() for linear in linears)
    everything = sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False))
    heads = config.num_attention_heads
    return ModelSize(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        vocab_size=config.vocab_size,
        matmul_weights=matmul_weights,
        other_weights=everything - matmul_weights,
    )


def projections(config: PreTrainedConfig) -> dict[str, tuple[int, int]]:
    """The input and output width of each linear module but the head."""
    model = _skeleton(config)
    return {
        name: (module.in_features, module.out_features)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    }


def _skeleton(config: PreTrainedConfig) -> torch.nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config))


def table_positions(config: PreTrainedConfig, ctx_len: int) -> int:
    """How many positions the RoPE tables hold. Most contexts share a value, and so an export."""
    rope = config.rope_parameters
    trained = config.max_position_embeddings
    if rope["rope_type"] == "dynamic" and ctx_len > trained:
        raise UnsupportedError(
            f"Dynamic RoPE scaling is not supported: set max_model_len to {trained} or less."
        )
    # LongRoPE changes its factors past the original length. As in vLLM, the context decides.
    original = rope.get("original_max_position_embeddings", trained)
    if rope["rope_type"] == "longrope" and ctx_len <= original:
        return original
    return max(trained, ctx_len)
