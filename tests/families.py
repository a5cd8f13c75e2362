"""Tiny random checkpoints, and transformers as the oracle for them."""

import copy
import functools
import importlib
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_qaic.graph.microscaling import round_mxfp6

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
TOLERANCE = 2e-3
# For a card's all-fp16 graph, whose RoPE tables and other constants are rounded too.
FP16_TOLERANCE = 3e-2

TINY = dict(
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
_YARN = _rope("yarn", factor=4.0, **_SHORT)
_WINDOW = dict(sliding_window=20)
_ALTERNATING = _WINDOW | dict(
    layer_types=["sliding_attention", "full_attention"] * 2, num_hidden_layers=4
)
_HYBRID = dict(layer_types=["linear_attention", "full_attention", "linear_attention"])
_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
_QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48)
_LATENT = dict(num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=16)
_LATENT |= dict(v_head_dim=24, first_k_dense_replace=1, moe_intermediate_size=48)
_LATENT |= dict(n_routed_experts=8, num_experts_per_tok=3, n_group=4, topk_group=2)
_LATENT |= _rope("yarn", factor=4.0, mscale=0.707, mscale_all_dim=0.707, **_SHORT)
_LONGROPE = _SHORT | _rope(
    "longrope", short_factor=[1.0] * 8, long_factor=[1.0 + n for n in range(8)], **_SHORT
)


class Family(NamedTuple):
    """A row of docs/models.md."""

    title: str
    model_type: str
    # What the check covers that is particular to the family.
    covers: str = ""
    # What differs from TINY.
    config: dict = {}  # noqa: RUF012
    real_weights: str = ""
    # The multimodal type that it is published in, and that type's config but for `text_config`.
    wrapper: str = ""
    wrapper_config: dict = {}  # noqa: RUF012


FAMILIES = {
    "llama": Family("Llama 2", "llama", real_weights="SmolLM2-135M"),
    "llama-tied-biased": Family(
        "Llama, other forms",
        "llama",
        "tied head, biases, linear RoPE scaling",
        dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True, head_dim=48)
        | _rope("linear", factor=2.0),
    ),
    "llama-3": Family(
        "Llama 3 to 3.3",
        "llama",
        "Llama-3 RoPE scaling",
        _rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
    ),
    "mistral": Family("Mistral", "mistral", "sliding window", _WINDOW),
    "qwen2": Family(
        "Qwen2",
        "qwen2",
        "YaRN, windows in later layers",
        dict(use_sliding_window=True, max_window_layers=1) | _WINDOW | _YARN,
    ),
    "qwen3": Family("Qwen3", "qwen3", "QK norm", dict(head_dim=32)),
    "gemma": Family("Gemma", "gemma", "", dict(head_dim=16)),
    "gemma2": Family(
        "Gemma 2",
        "gemma2",
        "soft caps, alternating windows",
        dict(head_dim=16, query_pre_attn_scalar=8, attn_logit_softcapping=5.0) | _ALTERNATING,
    ),
    "gemma3": Family(
        "Gemma 3 (text)",
        "gemma3_text",
        "RoPE for each type of layer",
        dict(head_dim=16, query_pre_attn_scalar=24) | _ALTERNATING,
    ),
    "phi": Family("Phi", "phi", "partial rotary"),
    "phi3": Family("Phi-3", "phi3", "LongRoPE", _LONGROPE),
    "granite": Family(
        "Granite",
        "granite",
        "multipliers",
        dict(attention_multiplier=0.4, residual_multiplier=0.7, logits_scaling=2.0),
    ),
    "olmo2": Family("OLMo 2", "olmo2", "QK norm"),
    "smollm3": Family("SmolLM3", "smollm3", "layers with no RoPE", dict(no_rope_layer_interval=2)),
    "starcoder2": Family("StarCoder2", "starcoder2", "sliding window", _WINDOW),
    "gpt-bigcode": Family("GPT-BigCode", "gpt_bigcode", "one KV head", dict(num_key_value_heads=1)),
    "gpt2": Family(
        "GPT-2", "gpt2", "learnt positions", dict(scale_attn_by_inverse_layer_idx=True), "GPT-2"
    ),
    "gptj": Family("GPT-J", "gptj", "interleaved partial rotary", dict(rotary_dim=8)),
    "gpt-neox": Family("GPT-NeoX", "gpt_neox", "partial rotary"),
    "opt": Family("OPT", "opt", "learnt positions", dict(ffn_dim=112, word_embed_proj_dim=32)),
    "falcon": Family("Falcon 7B", "falcon", "one KV head"),
    "falcon-40b": Family(
        "Falcon 40B", "falcon", "grouped heads", dict(new_decoder_architecture=True, num_kv_heads=2)
    ),
    "mixtral": Family("Mixtral", "mixtral", "experts", _EXPERTS),
    "qwen2-moe": Family(
        "Qwen2-MoE",
        "qwen2_moe",
        "a shared expert",
        _QWEN_EXPERTS | dict(shared_expert_intermediate_size=40),
    ),
    "qwen3-moe": Family(
        "Qwen3-MoE",
        "qwen3_moe",
        "dense layers among the experts",
        _QWEN_EXPERTS | dict(mlp_only_layers=[1], norm_topk_prob=True),
    ),
    "granite-moe": Family("Granite MoE", "granitemoe", "experts", _EXPERTS),
    "gpt-oss": Family(
        "GPT-OSS",
        "gpt_oss",
        "attention sinks, experts with biases",
        _EXPERTS | _ALTERNATING | _YARN | dict(head_dim=16, intermediate_size=96),
    ),
    "deepseek-v2": Family(
        "DeepSeek-V2",
        "deepseek_v2",
        "latent attention, complex RoPE, groups of experts",
        _LATENT | dict(q_lora_rank=None, topk_method="group_limited_greedy"),
    ),
    "deepseek-v3": Family(
        "DeepSeek-V3, Kimi K2",
        "deepseek_v3",
        "latent attention, low-rank queries, biased routing",
        _LATENT | dict(q_lora_rank=40),
    ),
    "qwen3.5": Family(
        "Qwen3.5 (text)",
        "qwen3_5_text",
        "gated delta net",
        _HYBRID
        | dict(head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4)
        | dict(linear_key_head_dim=16, linear_value_head_dim=24),
    ),
    "granite-4-h": Family(
        "Granite 4.0-H",
        "granitemoehybrid",
        "Mamba 2, experts",
        _HYBRID
        | _EXPERTS
        | dict(mamba_n_heads=8, mamba_d_head=16, mamba_d_state=16, mamba_n_groups=2)
        | dict(mamba_chunk_size=8, shared_intermediate_size=48, attention_multiplier=0.25),
    ),
}
POOLING_FAMILIES = {
    "bert": Family(
        "BERT",
        "bert",
        "token types",
        real_weights="all-MiniLM-L6-v2, ms-marco-MiniLM-L6-v2, bert-base-NER",
    ),
    "roberta": Family("RoBERTa", "roberta", "offset positions", dict(type_vocab_size=1)),
    "xlm-roberta": Family("XLM-RoBERTa", "xlm-roberta", "offset positions"),
    "mpnet": Family("MPNet", "mpnet", "relative positions", real_weights="all-mpnet-base-v2"),
    "mistral": Family("Mistral (E5)", "mistral", "sliding window", _WINDOW),
    "qwen3": Family("Qwen3-Embedding, Qwen3-Reranker", "qwen3", "", dict(head_dim=32)),
    "modernbert": Family(
        "ModernBERT",
        "modernbert",
        "windows both ways",
        dict(local_attention=12, global_attn_every_n_layers=2, cls_token_id=1, sep_token_id=2),
    ),
    "deberta-v2": Family(
        "DeBERTa-v2 and v3",
        "deberta-v2",
        "disentangled attention, positions in buckets",
        dict(relative_attention=True, position_buckets=16, pos_att_type=["p2c", "c2p"])
        | dict(position_biased_input=False, share_att_key=True, norm_rel_ebd="layer_norm")
        | dict(pooler_hidden_size=64),
    ),
    "nomic-bert": Family(
        "NomicBERT",
        "nomic_bert",
        "RoPE",
        # vLLM reads the fields of the model's remote code.
        dict(activation_function="swiglu", n_embd=64, n_head=4, n_layer=3, n_inner=112)
        | dict(mlp_fc1_bias=False, mlp_fc2_bias=False, qkv_proj_bias=False)
        | dict(rotary_emb_scale_base=None, rotary_emb_interleaved=False, layer_norm_epsilon=1e-12),
    ),
    "embedding-gemma": Family(
        "EmbeddingGemma",
        "gemma3_text",
        "a decoder that attends both ways",
        dict(head_dim=16, use_bidirectional_attention=True) | _ALTERNATING,
    ),
}
AUTO_CLASSES = {
    "generate": AutoModelForCausalLM,
    "embed": AutoModel,
    "classify": AutoModelForSequenceClassification,
    "token_classify": AutoModelForTokenClassification,
}


# Modules of tests/models, each with a FAMILIES of its own.
_MORE_ROWS = ("plain_kinds", "attention_kinds", "recurrent_kinds")


@functools.cache
def decoder_families():
    """Every decoder's row, by name."""
    rows = dict(FAMILIES)
    for module in _MORE_ROWS:
        rows |= importlib.import_module(f"tests.models.{module}").FAMILIES
    return rows


def config_class(model_type):
    """Not AutoConfig, into which an engine puts some classes of vLLM's own."""
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])


def tiny_config(family, task="generate", **changes):
    if isinstance(family, str):
        family = (decoder_families() if task == "generate" else POOLING_FAMILIES)[family]
    # A config class may change the lists and dicts that it is given.
    config = config_class(family.model_type)(**copy.deepcopy(TINY | family.config | changes))
    if not family.wrapper:
        return config
    outer = dict(tie_word_embeddings=config.tie_word_embeddings) | family.wrapper_config
    return config_class(family.wrapper)(text_config=config.to_dict(), **copy.deepcopy(outer))


def _auto_class(config, task):
    is_wrapper = task == "generate" and hasattr(config, "text_config")
    return AutoModelForImageTextToText if is_wrapper else AUTO_CLASSES[task]


def randomise(model, seed=0):
    """Weights are large and every one is random, so that any mistake moves the logits."""
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        scales = name.endswith("weight") and any(word in name.lower() for word in ("norm", "ln_"))
        torch.nn.init.normal_(weight, mean=float(scales), std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            torch.nn.init.normal_(buffer, std=0.2)
    return model


def make_checkpoint(
    folder, family="llama", seed=0, dtype=torch.float32, shard="1GB", task="generate", **changes
):
    config = tiny_config(family, task, **changes)
    model = _auto_class(config, task).from_config(config)
    randomise(model, seed).to(dtype).save_pretrained(folder, max_shard_size=shard)
    return str(folder)


def load_oracle(model, task="generate"):
    saved, _ = PreTrainedConfig.get_config_dict(model)
    config = config_class(saved["model_type"]).from_pretrained(model)
    options = dict(config=config, dtype=torch.float32, attn_implementation="eager")
    return _auto_class(config, task).from_pretrained(model, **options).eval()


def round_linears(*models):
    """Give each linear layer of these the MXFP6 weights that a card has."""
    for model in models:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = torch.from_numpy(round_mxfp6(module.weight.data.numpy()))
    return models[0]


@torch.no_grad()
def oracle_logprobs(oracle, tokens):
    """[tokens, vocabulary]: row i is the distribution after token i."""
    return oracle(torch.tensor([list(tokens)])).logits[0].log_softmax(-1).numpy()


def random_tokens(length, seed=0, vocab=VOCAB):
    return np.random.default_rng([seed, length]).integers(3, vocab, length).tolist()
