"""Engine arguments: the defaults that suit a compiled program, and those that are refused."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import vllm.envs

from vllm_qaic.backends import select_backend
from vllm_qaic.config.parse import parse_config, with_top_key
from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.program.description import describe

# Every decode step pays for the whole compiled batch, so vLLM's default of 256 would be slow.
DEFAULT_MAX_NUM_SEQS = 16

# Each of these must stay at vLLM's default, or be off.
REFUSED = {
    "async_scheduling": "async scheduling",
    "speculative_config": "speculative decoding",
    "spec_method": "speculative decoding",
    "spec_model": "speculative decoding",
    "enable_lora": "LoRA",
    "kv_transfer_config": "KV connectors",
    "kv_offloading_size": "KV offloading",
    "enable_sleep_mode": "sleep mode",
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
    "attention_backend": "vLLM's attention back ends",
    "offload_group_size": "weight offloading",
}
_CHOICES = {
    "load_format": ("auto", "hf", "safetensors"),
    "config_format": ("auto", "hf"),
    "quantization": (None, "mxfp6"),
}


def refuse_unsupported(args: Any) -> None:
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        if field.name in REFUSED and value and value != field.default:
            raise UnsupportedError(
                f"vllm-qaic does not support {REFUSED[field.name]}: leave {field.name} unset."
            )
    for name, choices in _CHOICES.items():
        if getattr(args, name) not in choices:
            raise UnsupportedError(
                f"{name}={getattr(args, name)!r} is not supported. Use one of {choices}."
            )
    if str(args.model).startswith(("/", "./", "../", "~")) and not Path(args.model).is_dir():
        raise CheckpointError(f"The model {args.model} is not a folder that exists.")


def fill_defaults(args: Any) -> None:
    """Only here can an argument that was left out be told from one set to vLLM's default."""
    # vLLM would warn that it does not know our variables, which parse_config checks.
    for name in filter(lambda name: name.startswith("VLLM_QAIC_"), os.environ):
        vllm.envs.environment_variables.setdefault(name, functools.partial(os.getenv, name))
    if args.tensor_parallel_size > 1:
        # The compiler divides the model among the chips, and one worker drives them all.
        args.additional_config = with_top_key(
            args.additional_config, "tensor_parallel_size", args.tensor_parallel_size
        )
        args.tensor_parallel_size = 1
    if args.max_num_seqs is None:
        args.max_num_seqs = min(_default_batch(args), args.max_num_batched_tokens or 2**31)
    # Mistral's repositories hold their own format too, and vLLM would prefer it.
    args.config_format = "hf"
    args.async_scheduling = False


def _default_batch(args: Any) -> int:
    config = parse_config(args.additional_config, quantization=None, kv_cache_dtype="auto")
    if config.qpc_path is None:
        return DEFAULT_MAX_NUM_SEQS
    shapes = describe(config.qpc_path, select_backend(config)).spec.shapes
    return max(shape.batch_size for shape in shapes)
