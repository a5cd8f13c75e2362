"""Tiny configs of the families that have recurrent or convolution layers."""

from tests.families import Family

_LAYERS = dict(layer_types=["linear_attention", "full_attention", "linear_attention"])
_DELTA_NET = _LAYERS | dict(linear_num_key_heads=2, linear_num_value_heads=4)
_DELTA_NET |= dict(linear_key_head_dim=16, linear_value_head_dim=24)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48)
_QWEN = _DELTA_NET | _EXPERTS | dict(head_dim=32, shared_expert_intermediate_size=40)
_MAMBA_2 = dict(mamba_n_heads=8, mamba_d_state=12, mamba_n_groups=2, mamba_chunk_size=8)
# Mamba's configs overwrite `intermediate_size`, or else take it from config.json as it stands.
_MAMBA = dict(state_size=12, intermediate_size=128)
_CONVOLUTIONS = dict(layer_types=["conv", "full_attention", "conv"])

FAMILIES: dict[str, Family] = {
    "qwen3-next": Family("Qwen3-Next", "qwen3_next", "gated delta net, experts", _QWEN),
    "qwen3.5-moe": Family(
        "Qwen3.5 MoE (text)", "qwen3_5_moe_text", "gated delta net, experts", _QWEN
    ),
    "nemotron-h": Family(
        "Nemotron-H, Nemotron 3",
        "nemotron_h",
        "Mamba 2, layers that are only an MLP or experts",
        dict(hybrid_override_pattern="M-*EM-", num_hidden_layers=6, head_dim=24)
        | dict(mamba_num_heads=6, mamba_head_dim=16, ssm_state_size=12, n_groups=2, chunk_size=8)
        | dict(n_routed_experts=4, moe_intermediate_size=48, moe_latent_size=32)
        | dict(moe_shared_expert_intermediate_size=40),
    ),
    "mamba2": Family(
        "Mamba 2",
        "mamba2",
        "no attention",
        dict(num_heads=8, head_dim=16, state_size=12, n_groups=2, chunk_size=8),
    ),
    "mamba": Family("Mamba", "mamba", "no attention, selective scan", _MAMBA),
    "falcon-mamba": Family(
        "Falcon-Mamba",
        "falcon_mamba",
        "no attention, selective scan",
        # More channels than one task of the simulator takes, and no multiple of its vectors.
        _MAMBA | dict(hidden_size=66, expand=4, intermediate_size=264),
    ),
    "jamba": Family(
        "Jamba",
        "jamba",
        "selective scan, experts",
        dict(attn_layer_period=3, attn_layer_offset=1, num_experts=4, mamba_d_state=12)
        | dict(num_hidden_layers=4),
    ),
    "olmo-hybrid": Family("OLMo Hybrid", "olmo_hybrid", "gated delta net", _DELTA_NET),
    "kimi-linear": Family(
        "Kimi Linear",
        "kimi_linear",
        "a decay for each element of a key, latent attention",
        dict(
            linear_attn_config=dict(
                kda_layers=[1, 3],
                full_attn_layers=[2],
                num_heads=3,
                head_dim=16,
                short_conv_kernel_size=4,
            )
        )
        | dict(num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=8, qk_nope_head_dim=16)
        | dict(v_head_dim=24, num_experts=4, num_experts_per_token=2, moe_intermediate_size=48),
    ),
    "falcon-h1": Family(
        "Falcon-H1",
        "falcon_h1",
        "Mamba 2 beside attention in each layer, multipliers",
        _MAMBA_2
        | dict(mamba_d_ssm=96, mamba_rms_norm=True, head_dim=24, key_multiplier=0.5)
        | dict(ssm_multipliers=[0.5, 0.6, 0.7, 0.8, 0.9], lm_head_multiplier=0.7),
    ),
    "bamba": Family("Bamba", "bamba", "Mamba 2", _MAMBA_2 | dict(attn_layer_indices=[1])),
    "zamba2": Family(
        "Zamba 2",
        "zamba2",
        "Mamba 2, attention whose weights layers share",
        dict(layers_block_type=["mamba", "hybrid", "mamba", "hybrid"], num_hidden_layers=4)
        | dict(mamba_d_state=12, chunk_size=8, adapter_rank=8, num_key_value_heads=4)
        | dict(use_shared_attention_adapter=True, use_mem_rope=True),
    ),
    "lfm2": Family(
        "LFM2", "lfm2", "short convolutions", _CONVOLUTIONS | dict(block_auto_adjust_ff_dim=False)
    ),
    "lfm2-moe": Family(
        "LFM2 MoE",
        "lfm2_moe",
        "short convolutions, experts",
        _CONVOLUTIONS | _EXPERTS | dict(num_dense_layers=1),
    ),
}
