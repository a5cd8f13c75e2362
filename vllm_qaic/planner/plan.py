"""Turn vLLM's config into the one plan that the worker carries out."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm_qaic.backends import DRY_RUN_CARD, select_backend
from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.kv_transfer.plan import plan_kv_transfer
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.lora.plan import make_validator
from vllm_qaic.features.lora.validator import AdapterValidator, BuiltInValidator
from vllm_qaic.features.multimodal.plan import (
    MultimodalPlan,
    plan_multimodal,
    why_no_prefix_caching,
)
from vllm_qaic.features.pooling.plan import PoolingPlan, plan_pooling, refuse_pooling_settings
from vllm_qaic.features.spec_decode.plan import as_target, draft_count, require_supported_method
from vllm_qaic.frontend.text_only import check_processor, offering_text_only
from vllm_qaic.graph import names
from vllm_qaic.models.head_config import read_head
from vllm_qaic.planner.decoders import DecoderPlan, plan_decoder, plan_draft
from vllm_qaic.planner.encoder_engine import plan_encoder_engine
from vllm_qaic.planner.heads import plan_head
from vllm_qaic.planner.kv_blocks import blocks_for_every_slot, count_blocks
from vllm_qaic.planner.prompt_embeds import check_prompt_embeds
from vllm_qaic.program.programs import check_model

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Set while an engine is planned only to find what is wrong with its arguments.
ONLY_PLANNING: ContextVar[bool] = ContextVar("only_planning", default=False)
MAX_SLOTS = 4096
_NO_PREFIX_CACHING = (
    "prefix caching is off: it needs SDK 1.22 or newer, and "
    "a program with none of the vendor's ring caches"
)


@dataclass(frozen=True)
class EnginePlan(DecoderPlan):
    """The plan of an engine that generates: its main decoder, and each feature's share."""

    draft: DecoderPlan | None
    multimodal: MultimodalPlan | None
    kv_transfer: KVTransferSettings | None
    adapter_validator: AdapterValidator | BuiltInValidator | None
    prefix_caching: bool
    kv_blocks: int
    # A line for the start-up report on each setting that could not be honoured.
    notes: tuple[str, ...]
    # How long the planning took.
    seconds: float

    @property
    def backends(self) -> list[Backend]:
        """The back end of each of its programs: the decoder, the draft and the encoder."""
        plans = (self, self.draft, self.multimodal and self.multimodal.encoder)
        return [plan.backend for plan in plans if plan]


@dataclass(frozen=True)
class PoolingEnginePlan(PoolingPlan):
    """The plan of an engine with runner="pooling"."""

    # Set for an engine that only encodes images.
    multimodal: MultimodalPlan | None
    adapter_validator: None = None

    @property
    def backends(self) -> list[Backend]:
        """The back end of each of its programs."""
        return [self.backend]


def plan_task(vllm_config: "VllmConfig") -> EnginePlan | PoolingEnginePlan:
    """Plan an engine of either kind, by vLLM's runner type. Nothing is compiled or loaded yet."""
    model = vllm_config.model_config
    check_prompt_embeds(model)
    if model.runner_type == "generate":
        return plan_engine(vllm_config)
    if model.runner_type != "pooling":
        raise UnsupportedError(f"vllm-qaic does not support runner={model.runner_type!r}.")
    if model.logits_processors:
        error = ConfigError("logits_processors are for a model that generates. Remove them.")
        raise with_correction(error, logits_processors=None)
    config = _read_config(vllm_config)
    backend = select_backend(config)
    if multimodal := plan_multimodal(vllm_config, config, None):
        plan = plan_encoder_engine(model, config, multimodal)
    else:
        plan = plan_pooling(vllm_config, config, backend)
    _check_duplicate_settings(config, vllm_config, plan.max_model_len)
    check_model(model, plan)
    return PoolingEnginePlan(**vars(plan), multimodal=multimodal)


def plan_engine(vllm_config: "VllmConfig") -> EnginePlan:
    """Plan an engine that generates. Raises a ConfigError for any setting that could not work."""
    model = vllm_config.model_config
    speculation = vllm_config.speculative_config
    started = time.monotonic()
    config = _read_config(vllm_config)
    refuse_pooling_settings(config)
    head = read_head(vllm_config)
    main = plan_decoder(
        vllm_config, config, select_backend(config), head.from_target if head else None
    )
    _check_duplicate_settings(config, vllm_config, main.max_model_len)
    validator = make_validator(vllm_config, config, main.spec.adapters, main.backend)
    has_draft = speculation and speculation.method == "draft_model"

    with offering_text_only(model, config):
        multimodal = _plan_encoder(vllm_config, main)
    draft = plan_draft(vllm_config, main) if has_draft else None
    check_model(model, main)
    if draft:
        check_model(speculation.draft_model_config, draft)
    if head:
        draft = plan_head(vllm_config, main, head)

    wants_caching = vllm_config.cache_config.enable_prefix_caching
    obstacle = why_no_prefix_caching(vllm_config) if multimodal else None
    transfer = vllm_config.kv_transfer_config
    if multimodal and main.spec.rings and transfer and transfer.is_kv_consumer:
        # A hit within a prompt that was handed off is computed again, but vLLM omits its images.
        obstacle = "prefix caching is off: a KV consumer with images and rings cannot have it"
    caching = wants_caching and bool(main.can_transfer or main.spec.pages) and not obstacle
    reason = obstacle or _NO_PREFIX_CACHING
    return EnginePlan(
        **vars(main),
        draft=draft,
        multimodal=multimodal,
        kv_transfer=plan_kv_transfer(vllm_config, config, main.can_transfer),
        adapter_validator=validator,
        prefix_caching=caching,
        kv_blocks=_count_blocks(vllm_config, main, caching),
        notes=(reason,) if wants_caching and not caching else (),
        seconds=time.monotonic() - started,
    )


def _plan_encoder(vllm_config: "VllmConfig", main: DecoderPlan) -> MultimodalPlan | None:
    model = vllm_config.model_config
    check_processor(model)
    multimodal = plan_multimodal(vllm_config, main.config, main.backend)
    takes_images = multimodal and model.multimodal_config.get_limit_per_prompt("image")
    if main.spec.pages and takes_images and names.LOOKAHEAD in dict(main.spec.token_inputs):
        raise UnsupportedError(
            f"paged_kv does not support images with {model.hf_config.model_type}: a run goes on "
            "to an image's end, which vLLM has given no blocks yet. Remove it."
        )
    return multimodal


def _count_blocks(vllm_config: "VllmConfig", main: DecoderPlan, caching: bool) -> int:
    cache = vllm_config.cache_config
    if pages := main.spec.pages:
        if (
            cache.block_size != pages.block_size
            or (cache.num_gpu_blocks_override or 0) > pages.blocks
        ):
            raise ConfigError(
                f"The program has {pages.blocks} blocks of {pages.block_size} tokens. Set that "
                "block_size, and no larger num_gpu_blocks_override."
            )
        return pages.blocks - 1
    blocks = count_blocks(vllm_config, main.memory, main.max_model_len, caching)
    if main.backend.computes or cache.kv_cache_memory_bytes is not None:
        return blocks
    # Nothing is written to the pool, so this host's memory sets no limit.
    return blocks_for_every_slot(vllm_config, main.max_model_len)


def _read_config(vllm_config: "VllmConfig") -> QaicConfig:
    """The plugin's settings, adjusted for this process and for speculation."""
    speculation = vllm_config.speculative_config
    slots = vllm_config.scheduler_config.max_num_seqs
    if slots > MAX_SLOTS:
        raise ConfigError(f"max_num_seqs={slots} is above {MAX_SLOTS}, the limit.")
    # The frontend has parsed them, unless a program made the config without EngineArgs.
    config = getattr(vllm_config.model_config, "qaic_settings", None) or parse_config(
        vllm_config.additional_config,
        quantization=vllm_config.model_config.quantization,
        kv_cache_dtype=vllm_config.cache_config.cache_dtype,
        role="target" if speculation else None,
    )
    parallel = vllm_config.parallel_config
    is_extra_server = parallel._api_process_count > 1 and parallel._api_process_rank >= 0
    if is_extra_server or not parallel.data_parallel_size_local:
        config = replace(config, frontend_only=True)
    if DRY_RUN_CARD.get() or ONLY_PLANNING.get():
        # Such a plan is never carried out, so it needs no weights.
        config = replace(config, frontend_only=True, compile_only=False)
    pools = vllm_config.model_config.runner_type == "pooling"
    if config.backend == "timed" and (pools or vllm_config.kv_transfer_config):
        what = "pooling" if pools else "kv_transfer_config"
        raise UnsupportedError(f"VLLM_QAIC_BACKEND=timed does not support {what}.")
    if config.qpc_path and config.compile_only:
        raise ConfigError("qpc_path is precompiled, so compile_only has nothing to do.")
    if config.draft_settings and not (
        speculation and speculation.method not in ("ngram", "suffix")
    ):
        raise ConfigError(f"{config.draft_settings[0]} is set, and there is no draft model.")
    if config.acceptance_rate is not None and not (speculation and config.backend == "timed"):
        raise ConfigError("acceptance_rate needs speculative_config and VLLM_QAIC_BACKEND=timed.")
    if not (speculation or config.adaptive_speculation):
        raise ConfigError("adaptive_speculation is set, and there is no speculative_config.")
    if speculation is None:
        return config
    # vLLM changes the method when it recognises the draft's architecture.
    require_supported_method(speculation.method)
    return as_target(config)


def _check_duplicate_settings(config: QaicConfig, vllm_config: "VllmConfig", ctx_len: int) -> None:
    """Some of the vendor's keys repeat an engine argument, and must agree with it."""
    slots = vllm_config.scheduler_config.max_num_seqs
    drafts = draft_count(vllm_config)
    for key, given, argument, values in (
        ("ctx_len", config.ctx_len, "max_model_len", (ctx_len,)),
        ("full_batch_size", config.full_batch_size, "max_num_seqs", (slots,)),
        # In the vendor's tools this is the batch of a prefill run, which is 1.
        ("batch_size", config.batch_size, "max_num_seqs", (slots, 1)),
        ("num_speculative_tokens", config.draft_count, "speculative_config", (drafts,)),
    ):
        if given is not None and given not in values:
            raise ConfigError(
                f"{key}={given} disagrees with {argument}={values[0]}. Set only {argument}."
            )
