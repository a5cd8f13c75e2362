"""The families whose attention is of a kind of its own. See docs/graphs/attention.md."""

from tests.families import Family

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=16)
_YARN |= dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)
# Layer 1 is like layer 0, and hands its keys and values to layers 3 and 4.
_SHARING = dict(layer_types=[_SLIDING, _SLIDING, _FULL, _SLIDING, _SLIDING, _FULL])
_SHARING |= dict(num_hidden_layers=6, num_kv_shared_layers=3, sliding_window=20, head_dim=16)
_SHARING |= dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=320)
_TWO_KINDS = dict(num_hidden_layers=2, layer_types=[_SLIDING, _FULL], sliding_window=20)
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=48)
_LATENT = dict(num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=40, v_head_dim=24)
_LATENT |= dict(qk_rope_head_dim=8, qk_nope_head_dim=16, n_routed_experts=4)
# The indexer selects every token of the check's context, and no more.
_INDEXED = _LATENT | _EXPERTS | dict(index_topk=64, index_head_dim=16, index_n_heads=2)
_INDEXED |= dict(first_k_dense_replace=1, n_group=1, topk_group=1)
_VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
_LLAMA_VISION = _VISION | dict(image_size=28, intermediate_size=128, vision_output_dim=32)
_LLAMA_VISION |= dict(projector_input_dim=32, projector_output_dim=32)

FAMILIES: dict[str, Family] = {
    "ministral3": Family(
        "Ministral 3 (text)",
        "ministral3",
        "queries scaled by position",
        dict(head_dim=16, rope_parameters=_YARN, max_position_embeddings=64),
        wrapper="mistral3",
        wrapper_config=dict(vision_config=_VISION | dict(model_type="pixtral", head_dim=16)),
    ),
    "llama4": Family(
        "Llama 4 (text)",
        "llama4_text",
        "chunked attention, queries scaled by position, experts with scaled inputs",
        dict(head_dim=16, attention_chunk_size=20, floor_scale=12, attn_scale=0.4)
        | dict(num_hidden_layers=2, no_rope_layers=[1, 0], moe_layers=[1])
        | dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size_mlp=96),
        wrapper="llama4",
        wrapper_config=dict(vision_config=_LLAMA_VISION),
    ),
    "gemma4": Family(
        "Gemma 4 E2B, E4B (text)",
        "gemma4_text",
        "shared KV, per-layer inputs, two head sizes",
        _SHARING | dict(global_head_dim=32, use_double_wide_mlp=True, final_logit_softcapping=30.0),
        wrapper="gemma4",
    ),
    "gemma4-moe": Family(
        "Gemma 4 26B, 31B (text)",
        "gemma4_text",
        "values from the keys' projection, KV heads that differ by layer, experts",
        _TWO_KINDS
        | dict(head_dim=16, global_head_dim=48, num_global_key_value_heads=1, attention_k_eq_v=True)
        | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=48)
        | dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
        wrapper="gemma4",
    ),
    "gemma3n": Family(
        "Gemma 3n (text)",
        "gemma3n_text",
        "shared KV, per-layer inputs, AltUp, sparse activations",
        _SHARING | dict(laurel_rank=8, activation_sparsity_pattern=[0.95] * 2 + [0.0] * 4),
    ),
    "bloom": Family("BLOOM", "bloom", "ALiBi", dict(hidden_size=96, num_attention_heads=6)),
    "mpt": Family(
        "MPT",
        "mpt",
        "ALiBi, clipped projections",
        dict(hidden_size=96, num_attention_heads=6, attn_config=dict(clip_qkv=2.0)),
    ),
    "afmoe": Family(
        "AFMoE",
        "afmoe",
        "gated attention, layers with no RoPE",
        _TWO_KINDS | _EXPERTS | dict(head_dim=16, num_experts=4, num_dense_layers=1),
    ),
    "mimo-v2": Family(
        "MiMo-V2",
        "mimo_v2_flash",
        "KV heads that differ by layer, narrower values, sinks",
        _TWO_KINDS | _EXPERTS | dict(head_dim=48, v_head_dim=32, n_routed_experts=4),
    ),
    "longcat": Family(
        "LongCat-Flash",
        "longcat_flash",
        "two latent attentions a layer, experts that do nothing",
        _LATENT
        | dict(num_hidden_layers=4, head_dim=8, moe_topk=2, zero_expert_num=2)
        | dict(expert_ffn_hidden_size=48, routed_scaling_factor=2.0),
    ),
    "deepseek-v32": Family(
        "DeepSeek-V3.2", "deepseek_v32", "contexts of up to `index_topk` tokens", _INDEXED
    ),
    "glm-dsa": Family(
        "GLM-5",
        "glm_moe_dsa",
        "contexts of up to `index_topk` tokens",
        _INDEXED | dict(indexer_types=["full", "full", "shared"]),
    ),
}
