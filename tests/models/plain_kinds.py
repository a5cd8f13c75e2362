"""Families that need no kind of layer beyond those in tests/families.py."""

from tests.families import FAMILIES as FIRST
from tests.families import Family

_TWO = dict(num_hidden_layers=2)
_PLAIN = _TWO | dict(head_dim=16)
_WINDOWS = dict(sliding_window=20, layer_types=["sliding_attention", "full_attention"])
_DENSE_FIRST = dict(mlp_layer_types=["dense", "sparse"])
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2)
_LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
_NARROW = dict(moe_intermediate_size=48)
_ROUTED = _NARROW | dict(n_routed_experts=8, num_experts_per_tok=3, n_group=4, topk_group=2)
_LATENT = _TWO | FIRST["deepseek-v3"].config
_SHORT = dict(rope_theta=1e4, factor=4.0, original_max_position_embeddings=32)
_LLAMA_3 = dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0) | _SHORT
_YARN = dict(rope_type="yarn") | _SHORT
_ROPE_BY_LAYER = dict(
    full_attention=_YARN, sliding_attention=dict(rope_type="default", rope_theta=5e3)
)
_MULTIPLIERS = dict(attention_multiplier=0.4, residual_multiplier=0.7, logits_scaling=2.0)

_ROWS = (
    Family("Apertus", "apertus", "xIELU", _TWO | dict(rope_parameters=_LLAMA_3)),
    Family("Arcee AFM", "arcee", "squared ReLU, YaRN", _PLAIN | dict(rope_parameters=_YARN)),
    Family("A.X K1", "axk1", "latent attention", _LATENT | _DENSE_FIRST),
    Family("Command R", "cohere", "QK norm", _TWO | dict(use_qk_norm=True)),
    Family("Command R7B, Command A", "cohere2", "layers with no RoPE", _TWO | _WINDOWS),
    Family(
        "Command with experts",
        "cohere2_moe",
        "averaged shared experts",
        _PLAIN
        | _WINDOWS
        | _EXPERTS
        | _DENSE_FIRST
        | dict(num_shared_experts=2, expert_selection_fn="sigmoid")
        | dict(prefix_dense_intermediate_size=48),
    ),
    Family(
        "Code World Model",
        "cwm",
        "alternating windows",
        _PLAIN | _WINDOWS | dict(rope_parameters=_LLAMA_3),
    ),
    Family(
        "DBRX",
        "dbrx",
        "clipped QKV, experts in flat weights",
        dict(d_model=64, n_heads=4, n_layers=2, num_hidden_layers=2, max_seq_len=128)
        | dict(attn_config=dict(kv_n_heads=2, clip_qkv=2.0, rope_theta=1e4))
        | dict(ffn_config=dict(ffn_hidden_size=48, moe_num_experts=4, moe_top_k=2)),
    ),
    Family("ERNIE 4.5", "ernie4_5", "interleaved rotary", _PLAIN),
    Family(
        "ERNIE 4.5 MoE",
        "ernie4_5_moe",
        "biased routing",
        _TWO | _NARROW | dict(moe_k=2, moe_num_experts=4),
    ),
    Family("EXAONE 3", "exaone", "", _PLAIN),
    Family("EXAONE 4", "exaone4", "layers with no RoPE", _TWO | _WINDOWS),
    Family(
        "K-EXAONE",
        "exaone_moe",
        "windows, experts",
        _TWO | _WINDOWS | _DENSE_FIRST | _EXPERTS | _NARROW,
    ),
    Family("FlexOlmo", "flex_olmo", "experts", _TWO | _EXPERTS),
    Family("GLM-4", "glm", "interleaved partial rotary", _PLAIN),
    Family("GLM-4-0414", "glm4", "norms after each block", _PLAIN),
    Family(
        "GLM-4.5 to 4.7",
        "glm4_moe",
        "partial rotary, QK norm, biased routing",
        _TWO | _ROUTED | dict(head_dim=32, use_qk_norm=True, attention_bias=True),
    ),
    Family("GLM-4.7-Flash", "glm4_moe_lite", "latent attention", _LATENT | _DENSE_FIRST),
    Family("GPT-SW3", "gpt-sw3", "learnt positions", _TWO),
    Family(
        "Granite MoE, shared",
        "granitemoeshared",
        "a shared expert",
        _TWO | _LOCAL_EXPERTS | _MULTIPLIERS | dict(shared_intermediate_size=48),
    ),
    Family(
        "HRM-Text",
        "hrm_text",
        "layers that run several times",
        dict(num_hidden_layers=1, head_dim=16, H_cycles=2, L_cycles=1, L_bp_cycles=[1]),
    ),
    Family(
        "Hunyuan",
        "hunyuan_v1_dense",
        "RoPE with NTK alpha",
        _PLAIN
        | dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, alpha=50.0, factor=1.0)),
    ),
    Family("Hunyuan-A13B", "hunyuan_v1_moe", "experts", _PLAIN | dict(num_experts=4, moe_topk=2)),
    Family("Hy3", "hy_v3", "biased routing", _PLAIN | _DENSE_FIRST | _EXPERTS | _NARROW),
    Family("HyperCLOVA X", "hyperclovax", "multipliers", _PLAIN | _MULTIPLIERS),
    Family("InternLM3", "internlm3", "", _PLAIN),
    Family("IQuest-Coder", "iquestcoder", "", _PLAIN),
    Family("Jais 2", "jais2", "squared ReLU", _PLAIN),
    Family(
        "Laguna",
        "laguna",
        "gated attention, heads for each layer",
        _PLAIN
        | _WINDOWS
        | _DENSE_FIRST
        | _EXPERTS
        | _NARROW
        | dict(shared_expert_intermediate_size=40, num_attention_heads_per_layer=[6, 4]),
    ),
    Family(
        "Mellum 2",
        "mellum",
        "RoPE for each type of layer, experts",
        _PLAIN
        | _WINDOWS
        | _LOCAL_EXPERTS
        | _NARROW
        | dict(rope_parameters=_ROPE_BY_LAYER, use_sliding_window=True),
    ),
    Family(
        "MiniCPM3",
        "minicpm3",
        "latent attention",
        _TWO
        | dict(num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=40, dim_model_base=32)
        | dict(qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=24),
    ),
    Family(
        "MiniMax-M2",
        "minimax_m2",
        "partial rotary, biased routing",
        _PLAIN | _LOCAL_EXPERTS | dict(rotary_dim=8, partial_rotary_factor=0.5),
    ),
    Family("Nemotron, Minitron", "nemotron", "squared ReLU", _PLAIN),
    Family("OLMo", "olmo", "clipped QKV", _TWO | dict(clip_qkv=2.0)),
    Family(
        "OLMo 3",
        "olmo3",
        "RoPE for each type of layer",
        _TWO | _WINDOWS | dict(rope_parameters=_ROPE_BY_LAYER),
    ),
    Family("OLMoE", "olmoe", "experts", _TWO | _EXPERTS),
    Family("Param 2", "param2moe", "biased routing", _PLAIN | _ROUTED),
    Family("Sarvam 105B", "sarvam_mla", "latent attention", _LATENT | dict(q_lora_rank=None)),
    Family("Sarvam 30B", "sarvam_moe", "biased routing", _PLAIN | _ROUTED),
    Family("Seed-OSS", "seed_oss", "", _PLAIN),
    Family(
        "StableLM",
        "stablelm",
        "a norm for each head, parallel blocks",
        _TWO | dict(qk_layernorm=True, use_parallel_residual=True, use_qkv_bias=True),
    ),
    Family(
        "VaultGemma",
        "vaultgemma",
        "soft caps",
        _PLAIN | _WINDOWS | dict(query_pre_attn_scalar=8, attn_logit_softcapping=5.0),
    ),
)
FAMILIES = {family.model_type: family for family in _ROWS}
