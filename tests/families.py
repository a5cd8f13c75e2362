"""Tiny random checkpoints, and transformers as the oracle for them."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
TOLERANCE = 2e-3

_TINY = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=112,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)


def _rope(kind, **more):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=10000.0, **more))


_SHORT = dict(original_max_position_embeddings=32)
# name: (model type, what differs from _TINY)
FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True, head_dim=48),
    ),
    "llama-3": (
        "llama",
        _rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
    ),
    "mistral": ("mistral", dict(sliding_window=20)),
    "qwen2": (
        "qwen2",
        dict(use_sliding_window=True, sliding_window=20, max_window_layers=1)
        | _rope("yarn", factor=4.0, **_SHORT),
    ),
    "qwen3": ("qwen3", dict(head_dim=32)),
}


def make_checkpoint(folder, family="llama", seed=0, dtype=torch.float32, shard="1GB", **changes):
    """Weights are large and every one is random, so that any mistake moves the logits."""
    model_type, differences = FAMILIES[family]
    config = AutoConfig.for_model(model_type, **_TINY | differences | changes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return str(folder)


def load_oracle(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    ).eval()


@torch.no_grad()
def oracle_logprobs(oracle, tokens):
    """[tokens, vocabulary]: row i is the distribution after token i."""
    return oracle(torch.tensor([list(tokens)])).logits[0].log_softmax(-1).numpy()


def random_tokens(length, seed=0, vocab=VOCAB):
    return np.random.default_rng([seed, length]).integers(3, vocab, length).tolist()
