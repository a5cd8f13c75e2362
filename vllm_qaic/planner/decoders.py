"""Plan the program of a model that generates text, and that of its draft model."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Backend, ProgramSpec, SamplerSpec, Shape
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.shapes import ShapeCost
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.lora.plan import adapter_elements, check_precompiled_adapters, plan_adapters
from vllm_qaic.features.multimodal.decoder import decoder_needs
from vllm_qaic.features.spec_decode.plan import (
    check_draft_count,
    check_precompiled_drafts,
    draft_count,
    without_sampler,
)
from vllm_qaic.graph import names
from vllm_qaic.graph.ops.recurrent import MAX_CHUNK
from vllm_qaic.graph.passes.hidden_states import HiddenSpec
from vllm_qaic.models.architectures import check_positions, native_config
from vllm_qaic.models.recurrent import recurrent_layers
from vllm_qaic.models.size import ModelSize, measure
from vllm_qaic.planner.prompt_embeds import check_program_takes_embeds, prompt_embed_inputs
from vllm_qaic.planner.rules import choose_passes, plan_memory
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT, choose_shapes
from vllm_qaic.program.description import DRAFT, describe, program_within
from vllm_qaic.program.precompiled import asked_chunk, check_precompiled, mismatch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

DEFAULT_MAX_TOP_K = 512
_AUTO_FIT = -1  # vLLM's max_model_len for "the longest that fits".


@dataclasses.dataclass(frozen=True)
class DecoderPlan:
    """One decoder's program: what to compile, for which back end, and the memory it takes."""

    config: QaicConfig
    backend: Backend
    size: ModelSize
    memory: MemoryPlan
    spec: ProgramSpec
    max_model_len: int
    # Whether a slice of a slot can be copied to the host and back.
    can_transfer: bool
    # What the rules decided by. None for a precompiled program.
    facts: Facts | None

    @property
    def cheapest_first(self) -> dict[Shape, float]:
        """The program's shapes, with the cost model's seconds for each."""
        return ShapeCost.of(self.size, self.config).cheapest_first(self.spec)


def plan_decoder(
    vllm_config: "VllmConfig", config: QaicConfig, backend: Backend, hidden: HiddenSpec | None
) -> DecoderPlan:
    """Plan the engine's main decoder, or check the one in qpc_path against the settings.

    `hidden` is what a draft head needs of it.
    """
    model = vllm_config.model_config
    size = _measure(model, vllm_config)
    facts = _facts(vllm_config, model, size, config, backend, draft_count(vllm_config))
    memory = plan_memory(facts, backend.memory().total)
    if config.qpc_path:
        plan = _plan_precompiled(config.qpc_path, vllm_config, model, config, backend, size, memory)
        check_precompiled_drafts(vllm_config, config, plan.spec, _is_hybrid(model))
        if hidden and plan.spec.hidden != hidden:
            raise mismatch(config, "this draft head", "other hidden states, or none")
        check_precompiled_adapters(vllm_config, config, plan.spec.adapters)
        check_program_takes_embeds(model, config, plan.spec)
        return plan

    if adapters := plan_adapters(vllm_config, config):
        elements = adapter_elements(model.hf_config, adapters)
        memory = memory.with_weights(elements * backend.footprint().other_weight)
    ctx_len = _choose_context(model, memory, facts.slots)
    spec = _choose_spec(vllm_config, model, facts, memory, ctx_len)
    spec, memory = choose_passes(
        facts, dataclasses.replace(spec, adapters=adapters, hidden=hidden), memory
    )
    return DecoderPlan(config, backend, size, memory, spec, ctx_len, backend.can_transfer, facts)


def plan_draft(vllm_config: "VllmConfig", target: DecoderPlan) -> DecoderPlan:
    """Plan the draft model's decoder, with the target's context.

    On chips that the two share, it gets the memory that the target leaves.
    """
    speculation = vllm_config.speculative_config
    model = speculation.draft_model_config
    context = target.max_model_len
    config = draft_config(vllm_config, target)
    backend = select_backend(config)
    size = _measure(model, vllm_config)
    if size.vocab_size != target.size.vocab_size:
        raise ConfigError(
            f"The draft model has a vocabulary of {size.vocab_size} tokens, and the target one of "
            f"{target.size.vocab_size}. Choose a draft from the target's family."
        )
    facts = _facts(vllm_config, model, size, config, backend, drafts=0)
    memory = memory_beside(target, facts, backend, parts=2)
    if config.qpc_path:
        sizes = (size, memory, context)
        plan = _plan_precompiled(config.qpc_path, vllm_config, model, config, backend, *sizes)
        if plan.spec.pages:
            raise mismatch(config, "a draft model", "paged KV")
        return plan
    spec = _choose_spec(vllm_config, model, facts, memory, context)
    spec, memory = choose_passes(facts, spec, memory)
    return DecoderPlan(config, backend, size, memory, spec, context, backend.can_transfer, facts)


def draft_config(vllm_config: "VllmConfig", target: DecoderPlan) -> QaicConfig:
    """The plugin's settings for a draft model or a head."""
    speculation = vllm_config.speculative_config
    config = parse_config(
        vllm_config.additional_config,
        quantization=speculation.quantization or vllm_config.model_config.quantization,
        kv_cache_dtype=speculation.kv_cache_dtype or vllm_config.cache_config.cache_dtype,
        role="draft",
    )
    given = config.given("paged_kv mixed_batches adaptive_speculation acceptance_rate")
    if own := [key for key in given if not target.config.given(key)]:
        raise ConfigError(f"{own[0]} is for the target model. A draft model cannot have it.")
    # The proposer keeps each request in a slot, and runs prompts apart from drafts.
    config = dataclasses.replace(without_sampler(config), paged_kv=False, mixed_batches=False)
    return dataclasses.replace(
        config,
        frontend_only=target.config.frontend_only,
        qpc_path=config.qpc_path or program_within(target.config.qpc_path, DRAFT),
        compiler=config.compiler.for_program(DRAFT, target.config.compiler),
    )


def memory_beside(target: DecoderPlan, facts: Facts, backend: Backend, parts: int) -> MemoryPlan:
    """A draft's memory. On shared chips it gets what the target leaves, and 1 in `parts` cores."""
    memory = plan_memory(facts, backend.memory().total)
    if not target.backend.share_with(backend, parts):
        return memory
    taken = target.memory.weights + target.memory.device_kv(target.spec.ctx_len, target.spec.slots)
    return dataclasses.replace(memory, capacity=memory.capacity - taken)


def _measure(model: "ModelConfig", vllm_config: "VllmConfig") -> ModelSize:
    """The model's size. Refuses a model that this engine could not generate with."""
    size = measure(model.hf_config)
    if not getattr(model.hf_config, "is_causal", True):
        raise UnsupportedError("A model with is_causal=False cannot generate text.")
    is_recurrent = _is_hybrid(model)
    if not (size.layers or is_recurrent):
        raise UnsupportedError(f"{model.hf_config.model_type} has no attention and no recurrence.")
    if is_recurrent and model is not vllm_config.model_config:
        error = UnsupportedError(
            f"{model.hf_config.model_type} has recurrent state, which a draft model cannot have. "
            "Use another draft model, or another method."
        )
        raise with_correction(error, speculative_config=None)
    return size


def _is_hybrid(model: "ModelConfig") -> bool:
    return bool(recurrent_layers(native_config(model.hf_config)))


def _facts(
    vllm_config: "VllmConfig",
    model: "ModelConfig",
    size: ModelSize,
    config: QaicConfig,
    backend: Backend,
    drafts: int,
) -> Facts:
    needs = decoder_needs(model.hf_config, config, model.max_model_len)
    chunk = max(asked_chunk(config, vllm_config) or needs.default_chunk, needs.min_chunk)
    slots = vllm_config.scheduler_config.max_num_seqs
    cache = vllm_config.cache_config
    return Facts(
        model.hf_config,
        size,
        config,
        backend.name,
        backend.footprint(),
        slots,
        chunk,
        drafts,
        cache.block_size,
        cache.kv_cache_memory_bytes,
        bool(drafts) and vllm_config.speculative_config.method not in ("ngram", "suffix"),
    )


def _choose_spec(
    vllm_config: "VllmConfig", model: "ModelConfig", facts: Facts, memory: MemoryPlan, ctx_len: int
) -> ProgramSpec:
    slots = facts.slots
    drafts = facts.drafts
    memory.require(ctx_len, slots)
    check_positions(model.hf_config, "generate", ctx_len)
    needs = decoder_needs(model.hf_config, facts.config, ctx_len)
    config = needs.config if facts.size.layers else _without_attention(needs.config)
    chunk = min(facts.chunk, ctx_len)
    is_hybrid = _is_hybrid(model)
    check_draft_count(drafts, chunk, is_hybrid)
    if is_hybrid and chunk > MAX_CHUNK:
        raise ConfigError(f"A hybrid model takes a prefill_seq_len of at most {MAX_CHUNK}.")
    if config.mixed_batches and facts.size.state_per_slot:
        raise UnsupportedError(
            f"mixed_batches does not support {model.hf_config.model_type}, whose sequences have "
            "state beside their KV cache. Remove it."
        )
    mode = vllm_config.performance_mode
    cost = ShapeCost.of(facts.size, config)
    sizes = (ctx_len, slots, chunk, drafts, needs.short_chunk, memory.pool_tokens)
    shapes = choose_shapes(config, cost, mode, *sizes, replays=is_hybrid)
    inputs = needs.token_inputs or prompt_embed_inputs(model)
    sampler = _choose_sampler(config, model.get_vocab_size())
    return ProgramSpec(
        ctx_len,
        slots,
        shapes,
        config.mxfp6,
        config.mxint8_kv,
        sampler,
        token_inputs=(*inputs, (names.IS_DRAFT, 1)) if is_hybrid and drafts else inputs,
    )


def _without_attention(config: QaicConfig) -> QaicConfig:
    """The settings for a model with no KV cache, whose runs cost the same at any position."""
    if config.ccl_enabled or config.prefill_contexts or config.decode_contexts:
        raise ConfigError(
            "The model has no attention, so it has no compute context lengths. Remove ccl_enabled "
            "and comp_ctx_lengths."
        )
    if config.mxint8_kv:
        logger.info("kv_cache_dtype has no effect, as the model has no KV cache.")
    return dataclasses.replace(config, ccl_enabled=False)


def _choose_sampler(config: QaicConfig, vocab_size: int) -> SamplerSpec | None:
    if config.sample_without_top_k and config.compiler.node_precision_info is False:
        raise ConfigError("sample_without_top_k needs float32 nodes. Remove node_precision_info.")
    if config.include_sampler:
        top_k = min(config.max_top_k or DEFAULT_MAX_TOP_K, vocab_size)
        return SamplerSpec(vocab_size, top_k, config.guided_sampler, config.sample_without_top_k)
    if config.guided_sampler or config.max_top_k:
        raise ConfigError("aic_include_guided_decoding and max_top_k_ids need aic_include_sampler.")
    if config.sample_without_top_k:
        raise ConfigError("sample_without_top_k needs aic_include_sampler.")
    return None


def _plan_precompiled(
    folder: Path,
    vllm_config: "VllmConfig",
    model: "ModelConfig",
    config: QaicConfig,
    backend: Backend,
    size: ModelSize,
    memory: MemoryPlan,
    context: int | None = None,
) -> DecoderPlan:
    """Plan for the program in `folder`. A draft model passes its target's `context`."""
    description = describe(folder, backend)
    description.require_fit(folder, backend, model.hf_config)
    if not isinstance(spec := description.spec, ProgramSpec):
        raise mismatch(config, "generation", f"the task {spec.task}")
    if context is None:
        context = model.max_model_len
        if model.original_max_model_len in (None, _AUTO_FIT):
            context = min(context, spec.ctx_len)
    check_precompiled(description, spec, config, vllm_config, context)
    memory = memory.with_kv_times(spec.kv_copies)
    if spec.pages:
        if vllm_config.cache_config.kv_cache_memory_bytes is not None:
            raise mismatch(config, "kv_cache_memory_bytes", "a pool of its own size")
        pool_bytes = memory.kv(spec.pages.length, 1)
        memory = dataclasses.replace(memory, is_paged=True, pool_bytes=pool_bytes)
    can_transfer = backend.can_transfer and not description.has_rings
    return DecoderPlan(config, backend, size, memory, spec, context, can_transfer, None)


def _choose_context(model: "ModelConfig", memory: MemoryPlan, slots: int) -> int:
    """The user's max_model_len, or else the longest that fits, up to a ceiling."""
    asked = model.original_max_model_len
    resolved = model.max_model_len
    if asked not in (None, _AUTO_FIT):
        return resolved
    ceiling = resolved if asked == _AUTO_FIT else min(resolved, DEFAULT_CONTEXT)
    return min(ceiling, memory.largest_context(slots)) or ceiling
