"""Turn vLLM's config into the planner's Settings and ModelInfo."""

from typing import TYPE_CHECKING, Literal

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.config.schema import Purpose
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.features.spec_decode.methods import Draft, method_named
from vllm_qaic.frontend.adapters import read_lora
from vllm_qaic.frontend.kv_transfer import read_transfer
from vllm_qaic.frontend.media import read_media
from vllm_qaic.frontend.pooling import read_pooling, refuse_to_pool_images
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.head_config import read_head
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.models.measure import measure
from vllm_qaic.models.older_fields import check_older_fields
from vllm_qaic.models.vision_types import vision_type
from vllm_qaic.planner.settings import (
    DRAFT,
    ENCODER,
    MAIN,
    CacheSettings,
    ContextRule,
    Precompiled,
    Settings,
    SpeculationSettings,
)
from vllm_qaic.program.description import describe, program_within

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_CONTEXT_RULES = {None: ContextRule.UNSET, -1: ContextRule.LONGEST}


def read_keys(vllm_config: "VllmConfig") -> QaicConfig:
    """The plugin's own settings for the engine's main program."""
    model = vllm_config.model_config
    # They are parsed already, unless a program has made the config without EngineArgs.
    config = getattr(model, "qaic_settings", None) or parse_config(
        vllm_config.additional_config,
        quantization=model.quantization,
        kv_cache_dtype=vllm_config.cache_config.cache_dtype,
        role="target" if vllm_config.speculative_config else None,
    )
    parallel = vllm_config.parallel_config
    is_extra_server = parallel._api_process_count > 1 and parallel._api_process_rank >= 0
    if is_extra_server or not parallel.data_parallel_size_local:
        return config.updated(purpose=Purpose.FRONTEND)
    return config


def read_engine(vllm_config: "VllmConfig", backend: Backend | None) -> tuple[Settings, ModelInfo]:
    """Read all that the planner decides by. A program in qpc_path needs a `backend` to open it."""
    config = read_keys(vllm_config)
    model = vllm_config.model_config
    scheduler = vllm_config.scheduler_config
    cache = vllm_config.cache_config
    transfer = vllm_config.kv_transfer_config
    task = _task(model)
    pooling = None
    if task == "pool":
        check_older_fields(model.hf_config)
        info = measure(model.hf_config, "embed")
        pooling = read_pooling(model, config.pooling, info.size.hidden_size)
    else:
        info = _measure_decoder(model)
    if task == "encode" and not info.takes_speech:
        refuse_to_pool_images(model, config)
    speculation = _read_speculation(vllm_config)
    settings = Settings(
        config,
        task,
        model.max_model_len,
        _CONTEXT_RULES.get(model.original_max_model_len, ContextRule.GIVEN),
        scheduler.max_num_seqs,
        scheduler.long_prefill_token_threshold,
        scheduler.max_num_batched_tokens,
        vllm_config.performance_mode,
        has_priorities=scheduler.policy == "priority",
        takes_prompt_embeds=model.enable_prompt_embeds,
        has_logits_processors=bool(model.logits_processors),
        cache=CacheSettings(
            cache.block_size,
            bool(cache.enable_prefix_caching),
            cache.kv_cache_memory_bytes,
            cache.num_gpu_blocks_override,
        ),
        speculation=speculation,
        lora=read_lora(vllm_config.lora_config, config),
        transfer=read_transfer(transfer) if transfer and transfer.kv_connector else None,
        media=read_media(model, config, info.encoder) if info.encoder else None,
        pooling=pooling,
        precompiled=_read_precompiled(config, task, speculation, backend) if backend else {},
    )
    return settings, info


def _task(model: "ModelConfig") -> Literal["generate", "pool", "encode"]:
    if model.runner_type == "generate":
        return "generate"
    if model.runner_type != "pooling":
        raise UnsupportedError(f"vllm-qaic does not support runner={model.runner_type!r}.")
    has_encoder = vision_type(model.hf_config) or model.hf_config.model_type == WHISPER
    return "encode" if has_encoder else "pool"


def _measure_decoder(model: "ModelConfig") -> ModelInfo:
    info = measure(model.hf_config)
    if not getattr(model.hf_config, "is_causal", True):
        raise UnsupportedError("A model with is_causal=False cannot generate text.")
    if not (info.size.layers or info.recurrent_layers):
        raise UnsupportedError(f"{info.family} has no attention and no recurrence.")
    return info


def _read_speculation(vllm_config: "VllmConfig") -> SpeculationSettings | None:
    if (given := vllm_config.speculative_config) is None:
        return None
    # vLLM changes the method when it recognises the draft's architecture.
    method = method_named(given.method)
    is_greedy = given.draft_sample_method != "probabilistic"
    if not is_greedy:
        method.require_sampling()
    settings = SpeculationSettings(method, given.num_speculative_tokens, is_greedy)
    if method.draft is Draft.NONE:
        return settings
    config = parse_config(
        vllm_config.additional_config,
        quantization=given.quantization or vllm_config.model_config.quantization,
        kv_cache_dtype=given.kv_cache_dtype or vllm_config.cache_config.cache_dtype,
        role="draft",
    )
    if method.draft is Draft.MODEL:
        return settings._replace(config=config, model=_measure_decoder(given.draft_model_config))
    # vLLM's own config of a head is not one that transformers builds.
    given.qaic_head = read_head(vllm_config)
    head = measure(given.qaic_head)
    if head.head and head.head.block:
        # A block holds no more, and the target would verify the rest as padding.
        given.num_speculative_tokens = head.head.block.drafts
    return settings._replace(config=config, model=head, drafts=given.num_speculative_tokens)


def _read_precompiled(
    config: QaicConfig, task: str, speculation: SpeculationSettings | None, backend: Backend
) -> dict[str, Precompiled]:
    folder = config.program.qpc_path
    folders = {MAIN: folder, ENCODER: program_within(folder, ENCODER)}
    if task == "encode":
        folders = {ENCODER: folders[ENCODER] or folder}
    if speculation and speculation.config:
        folders[DRAFT] = speculation.config.program.qpc_path or program_within(folder, DRAFT)
    return {role: describe(folder, backend) for role, folder in folders.items() if folder}
