"""The fields of config.json's quantization_config that the plugin implements."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.fields import Fields

# How a checkpoint was calibrated, and which of a library's kernels should run it.
_HISTORY = """quant_method method meta dataset tokenizer damp_percent damp_auto_increment mse
    true_sequential static_groups act_group_aware batch_size pad_token_id model_seqlen
    model_name_or_path model_file_base_name block_name_to_quantize cache_block_outputs
    module_name_preceding_first_block max_input_length use_exllama disable_exllama exllama_config
    use_cuda_fp16 do_fuse fuse_max_seq_len modules_to_fuse dequantize provider autoround_version
    iters lr minmax_lr nsamples seqlen amp low_gpu_mem_usage enable_quanted_input scale_dtype
    enable_minmax_tuning enable_norm_bias_tuning gradient_accumulate_steps train_bs
    to_quant_block_names quant_block_list"""
# AutoRound's settings for activations, which keep the back end's format.
_ACTIVATIONS = "act_bits act_data_type act_dynamic act_group_size act_sym"
# Which modules are quantised. The tensors themselves show that.
_MODULES = "lm_head modules_to_not_convert modules_to_convert modules_in_block_to_quantize"
_COMMON = f"{_HISTORY} {_ACTIVATIONS} {_MODULES}"
_PACKED = {"pack_dtype": ["int32"], "data_type": ["int"]}
_GPTQ_FORMATS = ["gptq", "gptq_v2"]
COMPRESSED_FORMATS = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
]
NVFP4_GROUP = 16

SCHEME_FIELDS = {
    "awq": Fields(
        f"{_COMMON} group_size q_group_size sym",
        {
            **dict.fromkeys(("bits", "w_bit"), (4,)),
            **dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)),
            "backend": ["autoawq", "auto"],
            "zero_point": [True],
            "desc_act": [],
            **_PACKED,
        },
    ),
    "gptq": Fields(
        f"{_COMMON} group_size desc_act sym dynamic backend",
        {"bits": [2, 4, 8], "format": _GPTQ_FORMATS, "checkpoint_format": _GPTQ_FORMATS, **_PACKED},
    ),
    "fp8": Fields(
        f"{_COMMON} weight_block_size activation_scheme ignored_layers kv_cache_scheme fmt",
        {"scale_fmt": ["float", "ue8m0"], "expert_dtype": ["fp8"]},
    ),
    # vLLM adds the counts of heads.
    "compressed-tensors": Fields(
        """quant_method config_groups ignore kv_cache_scheme global_compression_ratio version
        quantization_status run_compressed dequantize use_optimized_inference sparsity_config
        total_num_heads total_num_kv_heads""",
        {
            "format": [*COMPRESSED_FORMATS, "mixed-precision"],
            "transform_config": [],
            "moe_sparsity_config": [],
        },
    ),
    "mxfp4": Fields(_COMMON),
    "modelopt": Fields(
        """quant_method producer quant_library config_groups ignore exclude_modules kv_cache_scheme
        kv_cache_quant_algo""",
        {"quant_algo": ["nvfp4", "w4a16_nvfp4", "fp8"], "group_size": [NVFP4_GROUP]},
    ),
    # Each weight's own tensors say how it is packed.
    "bitsandbytes": Fields(
        """quant_method bnb_4bit_compute_dtype bnb_4bit_use_double_quant llm_int8_threshold
        llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight""",
        {
            **dict.fromkeys(("load_in_8bit", "_load_in_8bit"), ()),
            **dict.fromkeys(("load_in_4bit", "_load_in_4bit"), (True,)),
            "bnb_4bit_quant_type": ["nf4", "fp4"],
            "bnb_4bit_quant_storage": ["uint8", "int8", "float16", "bfloat16", "float32"],
        },
    ),
}
# One of compressed-tensors' config_groups, and its weights.
GROUP_FIELDS = Fields(
    "targets weights input_activations output_activations",
    {"format": [*COMPRESSED_FORMATS, "dense"]},
)
WEIGHT_FIELDS = Fields(
    """num_bits type symmetric group_size block_structure actorder scale_dtype zp_dtype observer
    observer_kwargs""",
    {"strategy": ["tensor", "channel", "group", "block", "tensor_group"], "dynamic": []},
)
_SPARSITY_FIELDS = Fields(
    "targets ignore global_sparsity sparsity_structure registry_requires_subclass",
    {"format": ["dense"]},
)


def scheme_of(config: PreTrainedConfig) -> dict[str, Any] | None:
    """The checkpoint's quantization_config, if any. Raises unless the plugin can unpack it."""
    # vLLM looks for these, in this order.
    scheme = (
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
        or getattr(config, "compression_config", None)
    )
    own = getattr(config, "quantization", None)
    if isinstance(own, dict) and {"bits", "group_size"} <= own.keys():
        raise UnsupportedError(
            "The checkpoint is quantised in MLX's format, which is not supported. Serve the model "
            "that it was made from, with quantization='mxfp6'."
        )
    if not scheme:
        return None
    try:
        scheme = _in_one_form(scheme)
        _check(scheme)
    except (TypeError, AttributeError) as error:
        raise CheckpointError(f"The quantization_config is malformed: {error}.") from None
    return scheme


def _in_one_form(scheme: dict[str, Any]) -> dict[str, Any]:
    """Undo vLLM's renaming of methods, and give ModelOpt's two layouts the same fields."""
    method = str(scheme.get("quant_method") or "").removeprefix("gpt_oss_")
    if method.startswith("modelopt") or (scheme.get("producer") or {}).get("name") == "modelopt":
        # hf_quant_config.json has its fields one level down.
        outer = {name: value for name, value in scheme.items() if name != "quantization"}
        return outer | (scheme.get("quantization") or {}) | {"quant_method": "modelopt"}
    return scheme | {"quant_method": method}


def _check(scheme: Mapping[str, Any]) -> None:
    method = scheme["quant_method"]
    if not method:
        raise UnsupportedError("The checkpoint's quantization_config names no quant_method.")
    if method not in SCHEME_FIELDS:
        raise UnsupportedError(
            f"The checkpoint is quantised with {method!r}. "
            f"Supported are {', '.join(SCHEME_FIELDS)}."
        )
    where = f"The {method} quantization_config"
    if method == "bitsandbytes" and scheme.get("load_in_8bit"):
        raise UnsupportedError(f"{where} has load_in_8bit. Only its 4-bit forms are supported.")
    SCHEME_FIELDS[method].check(scheme, where)
    for pattern, changes in (scheme.get("dynamic") or {}).items():
        SCHEME_FIELDS[method].check(changes or {}, f"{where}, for {pattern},")
    _SPARSITY_FIELDS.check(scheme.get("sparsity_config") or {}, f"{where}'s sparsity_config")
    for name, group in (scheme.get("config_groups") or {}).items():
        # A list is the targets of one of the library's preset schemes.
        if not isinstance(group, list):
            GROUP_FIELDS.check(group, f"{where}, in {name},")
            WEIGHT_FIELDS.check(group.get("weights") or {}, f"{where}, in {name}'s weights,")
