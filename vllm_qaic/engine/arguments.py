"""Engine arguments: the defaults that suit a compiled program, and those that are refused."""

import dataclasses
from typing import Any

from vllm_qaic.errors import UnsupportedError

# Every decode step pays for the whole compiled batch, so vLLM's default of 256 would be slow.
DEFAULT_MAX_NUM_SEQS = 16

# Each of these must stay at vLLM's default, or be off.
REFUSED = {
    "enable_prefix_caching": "prefix caching",
    "async_scheduling": "async scheduling",
    "speculative_config": "speculative decoding",
    "spec_method": "speculative decoding",
    "spec_model": "speculative decoding",
    "enable_lora": "LoRA",
    "kv_transfer_config": "KV connectors",
    "kv_offloading_size": "KV offloading",
    "enable_sleep_mode": "sleep mode",
    "tensor_parallel_size": "tensor parallelism",
    "pipeline_parallel_size": "pipeline parallelism",
    "data_parallel_size": "data parallelism",
    "prefill_context_parallel_size": "context parallelism",
    "decode_context_parallel_size": "context parallelism",
    "enable_prompt_embeds": "prompt embeddings",
    "logits_processors": "custom logits processors",
    "return_sampling_mask": "sampling masks",
    "enable_return_routed_experts": "routed experts in the output",
    "cpu_offload_gb": "weight offloading",
    "kv_cache_dtype_skip_layers": "a KV format for each layer",
    "model_class_overrides": "vLLM model classes",
}
_LOAD_FORMATS = ("auto", "hf", "safetensors")


def refuse_unsupported(args: Any) -> None:
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        if field.name in REFUSED and value and value != field.default:
            raise UnsupportedError(
                f"vllm-qaic does not support {REFUSED[field.name]}: leave {field.name} unset."
            )
    if args.load_format not in _LOAD_FORMATS:
        raise UnsupportedError(
            f"load_format={args.load_format!r} is not supported: weights are read from "
            "safetensors. Leave load_format unset."
        )


def fill_defaults(args: Any) -> None:
    """Only here can an argument that was left out be told from one set to vLLM's default."""
    if args.max_num_seqs is None:
        args.max_num_seqs = min(DEFAULT_MAX_NUM_SEQS, args.max_num_batched_tokens or 2**31)
    args.enable_prefix_caching = False
    args.async_scheduling = False
