"""The features of an engine that can conflict, and how to tell whether each is on."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from vllm_qaic.config.schema import QaicConfig, SamplerSettings, SpeculationKeys
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.settings import MAIN, ContextRule, Settings
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT


class Engine(NamedTuple):
    """The planner's three records."""

    settings: Settings
    model: ModelInfo
    device: DeviceInfo


class Feature(NamedTuple):
    """Something that an engine may have: a setting, or a kind of model or of device."""

    # As the user knows it. Messages and docs/combinations.md both use this.
    name: str
    is_on: Callable[[Engine], object]
    # For a feature that can give way to another, or that the trial on a card can leave out.
    switch_off: Callable[[Settings], Settings] | None = None
    # The engine argument to unset, if that is a sure way to correct a command.
    argument: str = ""


def by_key(name: str, field: str) -> Feature:
    """A feature that one key switches on."""
    default = QaicConfig().value(field)
    return Feature(
        name,
        lambda engine: engine.settings.config.value(field) != default,
        lambda settings: settings.with_keys(**{field: default}),
    )


def _has_pages(engine: Engine) -> object:
    program = engine.settings.precompiled.get(MAIN)
    return program.spec.find(Pages) if program else engine.settings.config.passes.paged_kv


def _has_stages(engine: Engine) -> bool:
    options = engine.settings.config.compiler
    is_given = options.mdp_load_partition_config or MAIN in engine.settings.precompiled
    return options.stages > 1 and not is_given


def _lacks_slices(engine: Engine) -> object:
    program = engine.settings.precompiled.get(MAIN)
    return not engine.device.can_transfer or (program and program.has_rings)


def _consumes_images_in_rings(engine: Engine) -> object:
    settings = engine.settings
    context = settings.context
    if settings.context_rule is ContextRule.UNSET:
        context = min(context, DEFAULT_CONTEXT)
    has_rings: object = 0 < engine.model.ring_window < context and not _has_pages(engine)
    if program := settings.precompiled.get(MAIN):
        has_rings = program.spec.find(Rings)
    return has_rings and settings.media and settings.transfer and settings.transfer.consumes


def _draft_has_recurrence(engine: Engine) -> object:
    speculation = engine.settings.speculation
    return speculation and speculation.model and speculation.model.recurrent_layers


def _refines_only_draft(engine: Engine) -> object:
    speculation = engine.settings.speculation
    asked = speculation and speculation.config and speculation.config.passes.mxfp6_refine
    return asked and not engine.settings.config.passes.mxfp6_refine


def _is_vendors(engine: Engine) -> object:
    program = engine.settings.precompiled.get(MAIN)
    return program and program.chips is None


# Settings.
BASELINE = Feature(
    'the preset "baseline"',
    lambda e: e.settings.config.passes.is_baseline and MAIN not in e.settings.precompiled,
)
LORA = Feature(
    "enable_lora",
    lambda e: e.settings.lora,
    lambda settings: replace(settings.with_keys(lora_modules=()), lora=None),
)
PREFIX_CACHING = Feature(
    "prefix caching",
    lambda e: e.settings.cache.prefix_caching,
    lambda settings: replace(settings, cache=settings.cache._replace(prefix_caching=False)),
)
POOL_SIZE = Feature("kv_cache_memory_bytes", lambda e: e.settings.cache.kv_cache_memory_bytes)
SPECULATION = Feature(
    "speculative_config",
    lambda e: e.settings.speculation,
    lambda settings: replace(settings.with_keys(speculation=SpeculationKeys()), speculation=None),
)
DRAFT_MODEL = Feature("a draft model", lambda e: e.settings.draft is Draft.MODEL)
DRAFT_HEAD = Feature("a draft head", lambda e: e.settings.draft is Draft.HEAD)
KV_TRANSFER = Feature(
    "kv_transfer_config",
    lambda e: e.settings.transfer,
    lambda settings: replace(settings, transfer=None),
)
PROMPT_EMBEDS = Feature(
    "enable_prompt_embeds",
    lambda e: e.settings.takes_prompt_embeds,
    lambda settings: replace(settings, takes_prompt_embeds=False),
    argument="enable_prompt_embeds",
)
PROCESSORS = Feature(
    "logits_processors", lambda e: e.settings.has_logits_processors, argument="logits_processors"
)
CONTEXTS = Feature(
    "compute context lengths (ccl_enabled)",
    lambda e: e.settings.config.shapes.asks_for_contexts,
    lambda settings: settings.with_keys(ccl_enabled=False, prefill_contexts=(), decode_contexts=()),
)
BATCH_SIZES = by_key("decode_batch_sizes", "decode_batch_sizes")
PREFILL_ONLY = Feature("prefill_only", lambda e: e.settings.config.shapes.prefill_only)
SAMPLER = Feature(
    "aic_include_sampler",
    lambda e: e.settings.config.sampler.include_sampler,
    lambda settings: settings.with_keys(sampler=SamplerSettings()),
)
NUCLEUS = Feature("sample_without_top_k", lambda e: e.settings.config.sampler.sample_without_top_k)
NO_FLOAT32 = Feature(
    "node_precision_info=False", lambda e: e.settings.config.compiler.node_precision_info is False
)
PAGED_KV = by_key("paged_kv", "paged_kv")._replace(is_on=_has_pages)
MIXED_BATCHES = by_key("mixed_batches", "mixed_batches")
SUBFUNCTIONS = by_key("use_onnx_subfunctions", "subfunctions")
DENSE_EXPERTS = by_key("expert_form", "expert_form")._replace(
    name='expert_form "dense" or "lanes"',
    is_on=lambda e: e.settings.config.passes.expert_form in ("dense", "lanes"),
)
DEVICE_POOLING = by_key("pooling_device", "pooling_device")._replace(
    name='pooling_device="qaic"', is_on=lambda e: e.settings.config.pooling.pooling_device == "qaic"
)
REFINE = by_key("mxfp6_refine", "mxfp6_refine")
DRAFT_REFINE = Feature("mxfp6_refine for the draft alone", _refines_only_draft)
STAGES = Feature(
    "pipeline_parallel_size (or stages)",
    _has_stages,
    lambda settings: settings.with_keys(stages=1),
)
EXPERT_PARALLEL = Feature(
    "enable_expert_parallel", lambda e: e.settings.config.chips.expert_parallel
)
MM_EMBEDS = Feature(
    "enable_mm_embeds", lambda e: e.settings.media and e.settings.media.enable_mm_embeds
)
SKIP_VISION = Feature("skip_vision", lambda e: e.settings.config.vision.skip_vision)
SKIP_LANG = Feature("skip_lang", lambda e: e.settings.config.vision.skip_lang)

# Kinds of engine.
GENERATION = Feature("an engine that generates", lambda e: e.settings.task == "generate")
POOLING = Feature("runner='pooling'", lambda e: e.settings.task != "generate")
TEXT_POOLING = Feature("the pooling of texts", lambda e: e.settings.task == "pool")
MEDIA = Feature("images or speech", lambda e: e.settings.media)
IMAGES = Feature("images", lambda e: e.settings.media and not e.model.takes_speech)
PRIORITISED_MEDIA = Feature(
    "images under the scheduling policy priority",
    lambda e: e.settings.media and e.settings.has_priorities,
)
CONSUMED_IMAGES = Feature("a KV consumer with images and rings", _consumes_images_in_rings)

# Kinds of model.
WHISPER = Feature("Whisper", lambda e: e.model.takes_speech)
RECURRENT = Feature("recurrent layers", lambda e: e.model.recurrent_layers)
RECURRENT_DRAFT = Feature(
    "recurrent layers of its own", _draft_has_recurrence, argument="speculative_config"
)
NO_ATTENTION = Feature("a model with no attention", lambda e: not e.model.size.layers)
REUSED_LAYERS = Feature("a model that runs one layer twice", lambda e: e.model.reuses_layers)
JOINED_IMAGES = Feature(
    "Gemma's images", lambda e: e.model.encoder and e.model.encoder.joined_tokens
)
PIXELS_ONLY = Feature(
    "a family whose vectors vLLM does not take",
    lambda e: e.model.encoder and not e.model.encoder.takes_embeddings,
)
READS_TOKEN_IDS = Feature(
    "an unlisted model, or one whose layers read token ids", lambda e: not e.model.prompt_embeds
)

# Kinds of device and of program.
NO_SLICES = Feature("an SDK before 1.22, or a program with the vendor's rings", _lacks_slices)
VENDORS_PROGRAM = Feature("a program from the vendor's tools", _is_vendors)
