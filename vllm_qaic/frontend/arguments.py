"""Engine arguments: the defaults that suit a compiled program."""

import functools
import logging
import os
from typing import TYPE_CHECKING

import vllm.envs

from vllm_qaic.backends import select_backend
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.parse import parse_config, with_top_key
from vllm_qaic.config.schema import Purpose
from vllm_qaic.config.tables import MXFP6
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.adapters import spell_out_lora_modules
from vllm_qaic.frontend.media import fill_multimodal_defaults
from vllm_qaic.frontend.parallelism import move_to_settings
from vllm_qaic.frontend.pooling import (
    convert_for_task,
    schedule_whole_texts,
)
from vllm_qaic.frontend.registry import register_architectures
from vllm_qaic.frontend.rope_overrides import complete_rope_overrides
from vllm_qaic.models.architectures import native_config
from vllm_qaic.models.quant_config import scheme_of
from vllm_qaic.models.recurrent import recurrent_layers
from vllm_qaic.planner.shapes import DEFAULT_CHUNK
from vllm_qaic.program.description import describe

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

# Every decode step pays for the whole compiled batch, so vLLM's default of 256 would be slow.
DEFAULT_MAX_NUM_SEQS = 16
# The more texts a step has, the better they can be grouped by length.
DEFAULT_POOLED_SEQS = 256
# vLLM's own differs between releases. Small blocks cost nothing here, and more of a prefix hits.
DEFAULT_BLOCK_SIZE = 16


def fill_defaults(args: "EngineArgs") -> QaicConfig:
    """Fill in the arguments that were left out, and parse the plugin's settings from them.

    Only here can an argument that was left out be told from one set to vLLM's default.
    """
    # vLLM would warn that it does not know our variables, which parse_config checks.
    for name in filter(lambda name: name.startswith("VLLM_QAIC_"), os.environ):
        vllm.envs.environment_variables.setdefault(name, functools.partial(os.getenv, name))
    if args.distributed_executor_backend == "mp":
        logger.info("The executor 'mp' has no effect: one worker drives all of an engine's chips.")
    # With replicas vLLM would choose another, which reads outputs in a thread of its own.
    args.distributed_executor_backend = "uni"
    local = args.data_parallel_size_local
    replicas = args.data_parallel_size if local is None else local
    if replicas > 1:
        args.additional_config = with_top_key(
            args.additional_config, "data_parallel_size_local", replicas
        )
    expert_parallel = bool(args.enable_expert_parallel)
    move_to_settings(args, settings_of(args))
    config = settings_of(args).updated(expert_parallel=expert_parallel)
    spell_out_lora_modules(args, config)
    only_consumes = getattr(args.kv_transfer_config, "kv_role", None) == "kv_consumer"
    if only_consumes and args.enable_prefix_caching is None and not args.kv_cache_memory_bytes:
        # Its prompts come whole, and saving a slot's prefix would cost each request a run.
        args.enable_prefix_caching = False
    convert_for_task(args, config)
    register_architectures()
    # Mistral's repositories hold their own format too, and vLLM would prefer it.
    args.config_format = "hf"
    args.hf_overrides = complete_rope_overrides(args)
    return config


def fill_model_defaults(args: "EngineArgs", model: "ModelConfig", config: QaicConfig) -> None:
    """Fill in the defaults that depend on the model, and pass the settings on to the planner."""
    model.qaic_settings = config
    pools = model.runner_type == "pooling"
    method = (scheme_of(model.hf_config) or {}).get("quant_method")
    if args.quantization not in (None, MXFP6, method):
        error = ConfigError(
            f"quantization={args.quantization!r} does not describe the checkpoint, which is "
            f"{method or 'not quantised'}. Use 'mxfp6', or leave it unset."
        )
        raise with_correction(error, quantization=None if method else MXFP6)
    fill_multimodal_defaults(args, model, config)
    # vLLM would run the replicas of a mixture of experts in lockstep, to share the experts.
    model.model_arch_config.num_experts = 0
    if args.max_num_seqs is None:
        args.max_num_seqs = min(_default_batch(config, pools), args.max_num_batched_tokens or 2**31)
    if pools:
        schedule_whole_texts(args)
        return
    _lower_chunk(args, config, model.max_model_len)
    is_hybrid = recurrent_layers(native_config(model.hf_config))
    if is_hybrid and args.enable_prefix_caching is None and model.is_attention_free:
        # vLLM leaves it off for a model with no attention.
        args.enable_prefix_caching = True
    if args.block_size is None:
        chunk = config.shapes.prefill_seq_len or args.long_prefill_token_threshold or DEFAULT_CHUNK
        # Each cached block of a hybrid comes with a whole recurrent state.
        args.block_size = chunk if is_hybrid else DEFAULT_BLOCK_SIZE


def _lower_chunk(args: "EngineArgs", config: QaicConfig, context: int) -> None:
    """Lower vLLM's prefill chunk to the context. vLLM would refuse it before the planner could."""
    threshold = args.long_prefill_token_threshold or 0
    if (chunk := config.shapes.prefill_seq_len or threshold) > context:
        logger.info("The prefill chunk of %d is lowered to max_model_len=%d.", chunk, context)
    if threshold > context:
        args.long_prefill_token_threshold = context


def settings_of(args: "EngineArgs") -> QaicConfig:
    """Parse the plugin's settings from the engine's arguments and the environment."""
    speculates = args.speculative_config or args.spec_method or args.spec_model
    config = parse_config(
        args.additional_config,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        role="target" if speculates else None,
    )
    purpose = purpose_of(args)
    # An engine that will not start has nothing to compile.
    return (
        config if purpose is Purpose.SERVE else config.updated(purpose=purpose, compile_only=False)
    )


def purpose_of(args: "EngineArgs") -> Purpose:
    """What the config is made for. Only the plugin's own code sets `qaic_purpose`."""
    return getattr(args, "qaic_purpose", Purpose.SERVE)


def _default_batch(config: QaicConfig, pools: bool) -> int:
    if config.program.qpc_path is None:
        return DEFAULT_POOLED_SEQS if pools else DEFAULT_MAX_NUM_SEQS
    spec = describe(config.program.qpc_path, select_backend(config)).spec
    return max(shape.batch_size for shape in spec.shapes) if pools else spec.slots
