"""Turn vLLM's config into the one plan that the worker carries out."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Backend, ProgramSpec, SamplerSpec
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.engine.buckets import choose_shapes
from vllm_qaic.engine.prefix_cache import count_blocks
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.export.architectures import ModelSize, check_architecture, measure, table_positions
from vllm_qaic.export.checkpoint import stored_dtype
from vllm_qaic.program.description import Description, describe
from vllm_qaic.program.memory import MemoryPlan

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_CHUNK = 128
# The card attends over the whole compiled context, so a model's own 128k is a poor default.
DEFAULT_CONTEXT = 4096
DEFAULT_MAX_TOP_K = 512
MAX_SLOTS = 4096
_AUTO_FIT = -1
_NO_PREFIX_CACHING = (
    "prefix caching is off: it needs SDK 1.22 or newer, and a program with no ring caches"
)


@dataclass(frozen=True)
class EnginePlan:
    config: QaicConfig
    backend: Backend
    size: ModelSize
    memory: MemoryPlan
    spec: ProgramSpec
    max_model_len: int
    prefix_caching: bool
    kv_blocks: int
    # What was asked for, and is not to be had.
    notes: tuple[str, ...]
    seconds: float


def plan_engine(vllm_config: "VllmConfig", on_paper: Backend | None = None) -> EnginePlan:
    """Raises a ConfigError for any setting that could not work.

    A plan for the back end `on_paper` is never carried out, so it needs no weights.
    """
    model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
    started = time.monotonic()
    if model.runner_type != "generate":
        raise UnsupportedError(f"vllm-qaic does not support runner={model.runner_type!r}.")
    check_architecture(model.hf_config)
    config = parse_config(
        vllm_config.additional_config,
        quantization=model.quantization,
        kv_cache_dtype=vllm_config.cache_config.cache_dtype,
    )
    if config.qpc_path and config.compile_only:
        raise ConfigError("qpc_path names a ready program, so compile_only has nothing to do.")
    backend = on_paper or select_backend(config)
    size = measure(model.hf_config)
    memory = MemoryPlan.of(size, backend.footprint(), backend.memory().total)
    if scheduler.max_num_seqs > MAX_SLOTS:
        raise ConfigError(f"max_num_seqs={scheduler.max_num_seqs} is above {MAX_SLOTS}, the limit.")

    can_transfer = backend.can_transfer
    if config.qpc_path:
        description = describe(config.qpc_path, backend)
        description.require_fit(config.qpc_path, backend, size)
        spec, can_transfer = description.spec, can_transfer and not description.has_rings
        max_model_len = _check_ready_program(description, config, vllm_config)
    else:
        spec = _design_program(config, memory, vllm_config)
        max_model_len = spec.ctx_len
        if on_paper is None and Path(model.model).is_dir():
            # Here the error reaches the caller; from the worker it would only reach the log.
            stored_dtype(Path(model.model))
    _check_repeated_keys(config, max_model_len, scheduler.max_num_seqs)

    wants_caching = vllm_config.cache_config.enable_prefix_caching
    caching = wants_caching and can_transfer
    notes = (_NO_PREFIX_CACHING,) if wants_caching and not caching else ()
    blocks = count_blocks(vllm_config, memory, max_model_len, caching)
    return EnginePlan(
        config,
        backend,
        size,
        memory,
        spec,
        max_model_len,
        caching,
        blocks,
        notes,
        time.monotonic() - started,
    )


def _design_program(
    config: QaicConfig, memory: MemoryPlan, vllm_config: "VllmConfig"
) -> ProgramSpec:
    model, slots = vllm_config.model_config, vllm_config.scheduler_config.max_num_seqs
    ctx_len = _choose_context(model.original_max_model_len, model.max_model_len, memory, slots)
    memory.require(ctx_len, slots)
    table_positions(model.hf_config, ctx_len)
    chunk = min(_asked_chunk(config, vllm_config) or DEFAULT_CHUNK, ctx_len)
    shapes = choose_shapes(config, vllm_config.performance_mode, ctx_len, slots, chunk)
    sampler = _design_sampler(config, model.get_vocab_size())
    return ProgramSpec(ctx_len, slots, shapes, config.mxfp6, config.mxint8_kv, sampler)


def _design_sampler(config: QaicConfig, vocab_size: int) -> SamplerSpec | None:
    if config.include_sampler:
        top_k = min(config.max_top_k or DEFAULT_MAX_TOP_K, vocab_size)
        return SamplerSpec(vocab_size, top_k, config.guided_sampler)
    if config.guided_sampler or config.max_top_k:
        raise ConfigError("aic_include_guided_decoding and max_top_k_ids need aic_include_sampler.")
    return None


def _check_ready_program(
    description: Description, config: QaicConfig, vllm_config: "VllmConfig"
) -> int:
    """An engine may use less than its program offers. Gives the engine's context."""
    spec, model = description.spec, vllm_config.model_config
    context = model.max_model_len
    if model.original_max_model_len in (None, _AUTO_FIT):
        context = min(context, spec.ctx_len)
    batch, chunk = vllm_config.scheduler_config.max_num_seqs, _asked_chunk(config, vllm_config)
    # A program from the vendor's tools does not say what format its weights have.
    lacks_mxfp6 = not spec.mxfp6 and description.chips is not None
    wants_ccl = config.ccl_enabled or config.prefill_contexts or config.decode_contexts
    for wrong, asked, compiled in (
        (context > spec.ctx_len, f"max_model_len={context}", f"a context of {spec.ctx_len}"),
        (batch > spec.slots, f"max_num_seqs={batch}", f"{spec.slots} slot(s)"),
        (
            chunk and min(chunk, context) != min(spec.chunk, context),
            f"a prefill chunk of {chunk}",
            f"one of {spec.chunk}",
        ),
        (config.mxfp6 and lacks_mxfp6, "mxfp6", "unquantised weights"),
        (config.mxint8_kv and not spec.mxint8_kv, "mxint8", "an unquantised KV cache"),
        (config.include_sampler and not spec.sampler, "aic_include_sampler", "no sampler"),
        (wants_ccl and not spec.shapes[0].context, "compute context lengths", "none"),
    ):
        if wrong:
            raise ConfigError(
                f"The engine asks for {asked}, but the program in {config.qpc_path} has "
                f"{compiled}. Leave that setting out, or compile again."
            )
    return context


def _asked_chunk(config: QaicConfig, vllm_config: "VllmConfig") -> int:
    return config.prefill_seq_len or vllm_config.scheduler_config.long_prefill_token_threshold


def _choose_context(asked: int | None, resolved: int, memory: MemoryPlan, slots: int) -> int:
    if asked not in (None, _AUTO_FIT):
        return resolved
    ceiling = resolved if asked == _AUTO_FIT else min(resolved, DEFAULT_CONTEXT)
    return min(ceiling, memory.largest_context(slots)) or ceiling


def _check_repeated_keys(config: QaicConfig, ctx_len: int, slots: int) -> None:
    for key, given, argument, values in (
        ("ctx_len", config.ctx_len, "max_model_len", (ctx_len,)),
        ("full_batch_size", config.full_batch_size, "max_num_seqs", (slots,)),
        # In the vendor's tools this is the batch of a prefill run, which is 1.
        ("batch_size", config.batch_size, "max_num_seqs", (slots, 1)),
    ):
        if given is not None and given not in values:
            raise ConfigError(
                f"{key}={given} disagrees with {argument}={values[0]}. Set only {argument}."
            )
