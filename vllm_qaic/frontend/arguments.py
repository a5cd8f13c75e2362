"""Engine arguments: the defaults that suit a compiled program, and those that are refused."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vllm.envs

from vllm_qaic.backends import select_backend
from vllm_qaic.batching.buckets import DEFAULT_CHUNK
from vllm_qaic.compat import older_transfer_fields
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.parse import parse_config, with_top_key
from vllm_qaic.config.tables import MXFP6
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.export.quant_config import scheme_of
from vllm_qaic.frontend.argument_tables import (
    CHOICES,
    HONOURED,
    NO_EFFECT,
    PROFILER_OPTIONS,
    REFUSED,
)
from vllm_qaic.frontend.defaults import is_default
from vllm_qaic.frontend.parallelism import check_model_divides, move_to_settings
from vllm_qaic.frontend.registry import register_architectures
from vllm_qaic.frontend.rope_overrides import complete_rope_overrides
from vllm_qaic.kv_transfer.settings import read_settings
from vllm_qaic.lora.plan import spell_out_lora_modules
from vllm_qaic.model_files import MODEL_FILES, PROCESSOR_FILES, check_for_transformers
from vllm_qaic.models.architectures import native_config
from vllm_qaic.models.recurrent import recurrent_layers
from vllm_qaic.multimodal.plan import fill_multimodal_defaults
from vllm_qaic.pooling.plan import DEFAULT_POOLED_SEQS, convert_for_task, schedule_whole_texts
from vllm_qaic.program.description import describe
from vllm_qaic.spec_decode.plan import check_speculation

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ProfilerConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

# Every decode step pays for the whole compiled batch, so vLLM's default of 256 would be slow.
DEFAULT_MAX_NUM_SEQS = 16
# vLLM's own differs between releases. Small blocks cost nothing here, and more of a prefix hits.
DEFAULT_BLOCK_SIZE = 16


def refuse_unsupported(args: "EngineArgs") -> None:
    """Raise for any engine argument that would not be honoured, and log those with no effect."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    # Not the fields of `args`: what a caller's own subclass adds is the caller's affair.
    for field in dataclasses.fields(AsyncEngineArgs):
        name = field.name
        if name in HONOURED or not hasattr(args, name):
            continue
        value = getattr(args, name)
        if name in CHOICES:
            if value not in CHOICES[name]:
                raise UnsupportedError(
                    f"{name}={value!r} is not supported. Use one of {CHOICES[name]}."
                )
        elif is_default(field, value):
            continue
        elif name in NO_EFFECT:
            logger.info("%s has no effect: %s.", name, NO_EFFECT[name])
        elif name in REFUSED:
            if value:
                raise UnsupportedError(
                    f"vllm-qaic does not support {REFUSED[name]}: leave {name} unset."
                )
        elif value != _command_line_defaults().get(name):
            raise UnsupportedError(
                f"{name} is newer than this vllm-qaic, which might ignore it: leave it unset."
            )
    _check_profiler(args.profiler_config)
    check_speculation(args)
    if getattr(args.kv_transfer_config, "kv_connector", None):
        read_settings(args.kv_transfer_config, older_transfer_fields(args.kv_transfer_config))
    if str(args.model).startswith(("/", "./", "../", "~")) and not Path(args.model).is_dir():
        raise CheckpointError(f"The model {args.model} is not a folder that exists.")
    # vLLM reads these as it makes its config. Those on the hub are checked after that.
    for folder in filter(None, {args.model, args.hf_config_path}):
        if Path(folder).is_dir():
            check_for_transformers(str(folder), (*MODEL_FILES, *PROCESSOR_FILES))


@functools.cache
def _command_line_defaults() -> dict[str, Any]:
    """The arguments that a command line with no flags gives. They may differ from the class's."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return vars(AsyncEngineArgs.from_cli_args(parser.parse_args([])))


def _check_profiler(given: "ProfilerConfig | dict[str, Any]") -> None:
    from vllm.config import ProfilerConfig

    options = given if isinstance(given, dict) else vars(given)
    kind = options.get("profiler")
    folder = options.get("torch_profiler_dir", "")
    if kind not in (None, "torch"):
        raise UnsupportedError(f"profiler_config.profiler={kind!r} is not supported. Use 'torch'.")
    if "://" in folder:
        raise UnsupportedError("profiler_config.torch_profiler_dir must be a local folder.")
    plain = vars(ProfilerConfig(profiler=kind, torch_profiler_dir=folder))
    for name, value in options.items():
        if name not in PROFILER_OPTIONS and value and value != plain.get(name):
            raise UnsupportedError(
                f"vllm-qaic traces every step from start to stop, in one form: "
                f"leave profiler_config.{name} unset."
            )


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
    config = dataclasses.replace(settings_of(args), expert_parallel=expert_parallel)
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
        raise ConfigError(
            f"quantization={args.quantization!r} does not describe the checkpoint, which is "
            f"{method or 'not quantised'}. Use 'mxfp6', or leave it unset."
        )
    check_model_divides(model, config)
    fill_multimodal_defaults(args, model, config)
    # vLLM would run the replicas of a mixture of experts in lockstep, to share the experts.
    model.model_arch_config.num_experts = 0
    if args.max_num_seqs is None:
        args.max_num_seqs = min(_default_batch(config, pools), args.max_num_batched_tokens or 2**31)
    if pools:
        schedule_whole_texts(args)
        return
    _lower_chunk(args, config, model.max_model_len)
    if args.block_size is None:
        chunk = config.prefill_seq_len or args.long_prefill_token_threshold or DEFAULT_CHUNK
        # Each cached block of a hybrid comes with a whole recurrent state.
        is_hybrid = recurrent_layers(native_config(model.hf_config))
        args.block_size = chunk if is_hybrid else DEFAULT_BLOCK_SIZE


def _lower_chunk(args: "EngineArgs", config: QaicConfig, context: int) -> None:
    """Lower vLLM's prefill chunk to the context. vLLM would refuse it before the planner could."""
    threshold = args.long_prefill_token_threshold or 0
    if (chunk := config.prefill_seq_len or threshold) > context:
        logger.info("The prefill chunk of %d is lowered to max_model_len=%d.", chunk, context)
    if threshold > context:
        args.long_prefill_token_threshold = context


def settings_of(args: "EngineArgs") -> QaicConfig:
    """Parse the plugin's settings from the engine's arguments and the environment."""
    speculates = args.speculative_config or args.spec_method or args.spec_model
    return parse_config(
        args.additional_config,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        role="target" if speculates else None,
    )


def _default_batch(config: QaicConfig, pools: bool) -> int:
    if config.qpc_path is None:
        return DEFAULT_POOLED_SEQS if pools else DEFAULT_MAX_NUM_SEQS
    shapes = describe(config.qpc_path, select_backend(config)).spec.shapes
    return max(shape.batch_size for shape in shapes)
