"""Plan the program of a model that generates text."""

from dataclasses import replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.lora.rule import adapter_elements, choose_adapters
from vllm_qaic.graph.ops.recurrent import MAX_CHUNK
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.passes.uncommitted_drafts import UncommittedDrafts
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner import shapes
from vllm_qaic.planner.precompiled import plan_precompiled_decoder
from vllm_qaic.planner.prefill import choose_prefill, notes_on, short_chunk
from vllm_qaic.planner.records import Facts, Plan, ProgramPlan
from vllm_qaic.planner.rules import choose_passes, plan_memory
from vllm_qaic.planner.rules.head_groups import with_flag
from vllm_qaic.planner.settings import MAIN, ContextRule, Precompiled, Settings

DEFAULT_MAX_TOP_K = 512
MAX_DRAFTS = 64
# Most of Whisper's prompts are 4 tokens.
_SPEECH_PROMPT_LEN = 8


def plan_main_decoder(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    """Plan an engine's main decoder, or check the one in qpc_path against the settings."""
    precompiled = settings.precompiled.get(MAIN)
    facts = decoder_facts(settings, settings.config, model, device, precompiled)
    facts = facts._replace(drafts=0 if settings.config.shapes.prefill_only else settings.drafts)
    memory = plan_memory(facts)
    if precompiled:
        context = settings.context
        if settings.context_rule is not ContextRule.GIVEN:
            context = min(context, precompiled.spec.ctx_len)
        return Plan(settings, device, plan_precompiled_decoder(facts, memory, context), context)

    adapters = None
    more = 0.0
    if lora := settings.lora:
        # Scripts for the vendor's plugin list their adapters, and leave max_lora_rank alone.
        rank = max(lora.max_lora_rank, lora.listed_rank)
        adapters = choose_adapters(model, lora.max_loras, rank, lora.target_modules)
        more = adapter_elements(model, adapters) * facts.footprint.other_weight
        memory = memory.with_weights(more)
    context = _choose_context(settings, memory)
    draft = settings.speculation.model if settings.speculation else None
    program = _with_fastest_prefill(facts, more, context) or plan_decoder(facts, memory, context)
    program = program.with_passes(
        adapters,
        draft.head.reads if draft and draft.head else None,
        # A vision-language decoder takes them as it does an image's vectors.
        model.prompt_embeds if settings.takes_prompt_embeds and not model.token_inputs else None,
    )
    if settings.config.formats.mxint8_kv and not model.size.layers:
        note = "kv_cache_dtype has no effect, as the model has no KV cache"
        program = replace(program, notes=(*program.notes, note))
    return Plan(settings, device, program, context)


def _with_fastest_prefill(facts: Facts, more_weights: float, context: int) -> ProgramPlan | None:
    """None if a longer chunk or the flag would not fit beside the context, or would not pay."""
    faster = choose_prefill(with_flag(facts), context)
    memory = plan_memory(faster).with_weights(more_weights)
    if memory.fits(context, facts.settings.slots):
        program = plan_decoder(faster, memory, context)
        forms = program.spec.find(ExpertForms)
        # A run that gathers its experts gains nothing by more tokens.
        if not (forms and forms.gathers(faster.chunk)):
            return replace(program, notes=(*program.notes, *notes_on(facts, program)))
    return None


def decoder_facts(
    settings: Settings,
    config: QaicConfig,
    model: ModelInfo,
    device: DeviceInfo,
    precompiled: Precompiled | None,
) -> Facts:
    """The facts of a decoder that verifies no drafts."""
    default = settings.context if model.takes_speech else shapes.DEFAULT_CHUNK
    chunk = config.shapes.prefill_seq_len or settings.threshold or default
    least = model.encoder.joined_tokens if model.encoder else 0
    return Facts(settings, config, model, device, max(chunk, least), precompiled=precompiled)


def plan_decoder(facts: Facts, memory: MemoryPlan, ctx_len: int) -> ProgramPlan:
    """Choose a decoder's shapes and passes, for a context that is settled."""
    config = facts.config
    model = facts.model
    slots = facts.settings.slots
    memory.require(ctx_len, slots)
    chunk = min(facts.chunk, ctx_len)
    is_hybrid = bool(model.recurrent_layers)
    _check_draft_count(facts.drafts, chunk, is_hybrid)
    if is_hybrid and chunk > MAX_CHUNK:
        raise ConfigError(f"A hybrid model takes a prefill_seq_len of at most {MAX_CHUNK}.")
    chosen = shapes.choose_shapes(
        config,
        ShapeCost.of(model, config),
        facts.settings.performance_mode,
        ctx_len,
        slots,
        chunk,
        facts.drafts,
        short_chunk=_SPEECH_PROMPT_LEN if model.takes_speech else short_chunk(facts),
        pool=memory.pool_tokens,
        replays=is_hybrid,
        joins_tokens=bool(model.encoder and model.encoder.joined_tokens),
    )
    spec = shapes.decoder_spec(ctx_len, slots, chosen, config.formats).with_passes(
        _choose_sampler(config, model.size.vocab_size),
        UncommittedDrafts() if is_hybrid and facts.drafts else None,
    )
    warnings = shapes.warn_of_count(len(chosen), shapes.listed_keys(config.shapes))
    return choose_passes(facts, ProgramPlan(config, model, spec, memory, warnings=warnings))


def _check_draft_count(drafts: int, chunk: int, is_hybrid: bool) -> None:
    """Raise unless one run of at most `chunk` tokens can verify so many drafts."""
    most = min(MAX_DRAFTS, (chunk - 1) // (2 if is_hybrid else 1))
    if drafts > most:
        raise ConfigError(
            f"num_speculative_tokens={drafts} is above {most}. It must be below the prefill chunk "
            f"of {chunk}, or half that for a hybrid, and at most {MAX_DRAFTS}."
        )


def _choose_sampler(config: QaicConfig, vocab_size: int) -> DeviceSampler | None:
    keys = config.sampler
    if keys.include_sampler:
        top_k = min(keys.max_top_k or DEFAULT_MAX_TOP_K, vocab_size)
        return DeviceSampler(vocab_size, top_k, keys.guided_sampler, keys.sample_without_top_k)
    if keys.guided_sampler or keys.max_top_k:
        raise ConfigError("aic_include_guided_decoding and max_top_k_ids need aic_include_sampler.")
    if keys.sample_without_top_k:
        raise ConfigError("sample_without_top_k needs aic_include_sampler.")
    return None


def _choose_context(settings: Settings, memory: MemoryPlan) -> int:
    """The user's max_model_len, or else the longest that fits, up to a ceiling."""
    ceiling = settings.context
    if settings.context_rule is ContextRule.GIVEN:
        return ceiling
    if settings.context_rule is ContextRule.UNSET:
        ceiling = min(ceiling, shapes.DEFAULT_CONTEXT)
    return min(ceiling, memory.largest_context(settings.slots)) or ceiling
