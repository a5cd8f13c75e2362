"""Plan the program of a model that embeds, classifies or scores texts."""

from dataclasses import replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Formats
from vllm_qaic.config.tables import BATCH_SIZES
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.pooling.modules import Modules
from vllm_qaic.features.pooling.tasks import TOKEN_TASKS
from vllm_qaic.graph.passes.pooling import AS_COMPILED, Pool
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ChunkedSpec, EncoderSpec, ProgramSpec, Spec
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner import shapes
from vllm_qaic.planner.precompiled import mismatch, require_fit
from vllm_qaic.planner.records import Plan, ProgramPlan, is_allowed
from vllm_qaic.planner.rules.weights import passes_for_weights
from vllm_qaic.planner.settings import MAIN, ContextRule, PoolingSettings, Precompiled, Settings

# Each length gets two shapes.
_MOST_LENGTHS = shapes.MAX_DEFAULT_SHAPES // 2
_SHORTEST = 16
_TOKENS_IN_A_RUN = 2048
# A card computes attention over a shape's whole context, so short texts get shorter ones.
_CHUNKED_CONTEXTS = (512, 2048, 8192)


def plan_pooling(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    """Choose the length, the shapes and where to pool, or check those of qpc_path."""
    config = settings.config
    pooling = settings.pooling
    assert pooling is not None
    modules = pooling.modules
    compiled = settings.precompiled.get(MAIN)
    length = _choose_length(settings, compiled.spec.ctx_len if compiled else model.position_limit)
    if compiled:
        in_chunks = isinstance(compiled.spec, ChunkedSpec)
    else:
        is_long = length > shapes.DEFAULT_CONTEXT and not config.pooling.embed_seq_len
        is_long = is_long and not config.passes.is_baseline
        in_chunks = is_long and model.can_pool_in_chunks and not _needs_mask(modules)
    # With "embed" the program gives hidden states, and the host has any head.
    model, task = pooling.classifier if pooling.classifier and not in_chunks else (model, "embed")
    memory = MemoryPlan.of(
        model.size, device.footprint(config.formats), device.memory(config.chips)
    )
    # A program pools every token that it attends to.
    has_prompts = any(modules.prompts.by_name.values())
    omits_prompts = has_prompts and not modules.prompts.are_pooled and pooling.method != "LAST"
    can_pool = is_allowed(Pool(pooling.method), config) and not omits_prompts
    where = config.pooling.pooling_device or ("qaic" if can_pool else "cpu")
    on_host = where == "cpu" or pooling.task in TOKEN_TASKS

    spec: Spec
    warnings: tuple[str, ...] = ()
    if compiled:
        if compiled.spec.task != task:
            raise mismatch(compiled, f"the task {task}", f"the task {compiled.spec.task}")
        require_fit(compiled, config, model, device)
        _require_match(compiled, pooling)
        spec = compiled.spec
    elif in_chunks:
        spec = _chunked_spec(config, length, only_last=pooling.method == "LAST" and not on_host)
        spec = replace(spec, input_vocab=model.size.vocab_size)
        memory.require(length, spec.slots)
    else:
        chosen = choose_pooling_shapes(config, length, settings.slots)
        warnings = shapes.warn_of_count(len(chosen), "embed_seq_len")
        spec = EncoderSpec(task, chosen, Formats(config.formats.mxfp6))
        spec = spec.with_passes(None if on_host else Pool(pooling.method))
        memory.require_for_pooling(spec.ctx_len, spec.slots)
    if not compiled:
        weights = passes_for_weights(model, spec.formats)
        spec = spec.with_passes(*(own for own in weights if is_allowed(own, config)))
    _check_saved_rules(spec, modules, length, omits_prompts)
    is_idle = in_chunks and config.pooling.pooling_device == "qaic" and gives_every_token(spec)
    notes = ("pooling_device has no effect: the host pools a text that runs in chunks",) * is_idle
    program = ProgramPlan(config, model, spec, memory, compiled, notes=notes, warnings=warnings)
    return Plan(settings, device, program, length)


def gives_every_token(spec: Spec) -> bool:
    """Whether a program leaves the pooling to the host."""
    return spec.every_token if isinstance(spec, ChunkedSpec) else not spec.find(Pool)


def _choose_length(settings: Settings, limit: int | None) -> int:
    """The most tokens that a text may have. `limit` is the model's, or the compiled program's."""
    assert settings.pooling is not None
    length = settings.context
    if settings.context_rule is ContextRule.GIVEN:
        if limit and length > limit:
            raise ConfigError(f"max_model_len={length} is above the limit of {limit} positions.")
        return length
    length = min(length, settings.pooling.saved_length or length)
    if late := settings.pooling.modules.late_interaction:
        # These lengths override max_seq_length.
        longest = max(late.length(role) or 0 for role in ("query", "document"))
        length = max(length, min(longest, settings.token_budget))
    listed = max(settings.config.pooling.embed_seq_len, default=shapes.DEFAULT_CONTEXT)
    return min(length, limit or length, listed)


def _needs_mask(modules: Modules) -> bool:
    """Whether queries have tokens that are not attended to, which a run in chunks cannot hide."""
    expansion = modules.late_interaction and modules.late_interaction.query_expansion
    return bool(expansion and not expansion.attend)


def _check_saved_rules(spec: Spec, modules: Modules, length: int, omits_prompts: bool) -> None:
    """Raise a ConfigError if the program cannot give what sentence-transformers gives."""
    if omits_prompts and modules.prompts.default and not gives_every_token(spec):
        raise ConfigError(
            "The model has include_prompt=false, and a program that pools cannot leave the prompt "
            "out. Compile it with pooling_device='cpu', or with no pooling_device."
        )
    expansion = modules.late_interaction and modules.late_interaction.query_expansion
    if expansion and expansion.length > length:
        raise ConfigError(
            f"The model pads each query to {expansion.length} tokens, and max_model_len is "
            f"{length}. Raise it, with any embed_seq_len, or compile a longer program."
        )


def _require_match(program: Precompiled, pooling: PoolingSettings) -> None:
    """Raise a ConfigError unless the program in qpc_path gives what the host needs."""
    spec = program.spec
    if _needs_mask(pooling.modules) and isinstance(spec, ChunkedSpec):
        raise mismatch(program, "a mask for the padding of queries", "texts in chunks")
    if not gives_every_token(spec):
        method = (spec.find(Pool) or Pool("LAST")).method
        if pooling.task in TOKEN_TASKS:
            raise mismatch(program, f"the task {pooling.task}", f"{method} pooling")
        if method not in (AS_COMPILED, pooling.method):
            raise mismatch(program, f"{pooling.method} pooling", f"{method} pooling")


def _chunked_spec(config: QaicConfig, length: int, only_last: bool) -> ProgramSpec:
    """A program of one slot. With `only_last`, just a text's last hidden state comes back."""
    chunk = min(max(config.shapes.prefill_seq_len or shapes.DEFAULT_CHUNK, 2), length)
    contexts = [*(context for context in _CHUNKED_CONTEXTS if chunk <= context < length), length]
    chosen = [Shape(1, chunk, 1 if only_last else chunk, context) for context in contexts]
    if not only_last:
        # For a chunk of one token, and for the probe of a card.
        chosen.append(Shape(1, chunk, 1, length))
    return shapes.decoder_spec(length, 1, chosen, Formats(config.formats.mxfp6), ChunkedSpec)


def choose_pooling_shapes(config: QaicConfig, length: int, most_rows: int) -> tuple[Shape, ...]:
    """Two shapes for each length: one for a single text, and one for a batch of them."""
    has_one_length = config.passes.is_baseline or BATCH_SIZES in config.passes.skip_passes
    lengths = config.pooling.embed_seq_len or ([] if has_one_length else _default_lengths(length))
    chosen = dict.fromkeys(
        Shape(rows, tokens)
        for tokens in shapes.up_to(lengths, "embed_seq_len", length, "max_model_len")
        for rows in (1, max(1, min(most_rows, _TOKENS_IN_A_RUN // tokens)))
    )
    return tuple(chosen)


def _default_lengths(longest: int) -> list[int]:
    """Powers of two, and the longest. If they are too many, an even spread from the second."""
    lengths = [2**n for n in range(longest.bit_length()) if _SHORTEST <= 2**n <= 0.75 * longest]
    lengths.append(longest)
    if len(lengths) <= _MOST_LENGTHS:
        return lengths
    stride = (len(lengths) - 2) / (_MOST_LENGTHS - 1)
    return [lengths[1 + round(n * stride)] for n in range(_MOST_LENGTHS)]
