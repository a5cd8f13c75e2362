"""Turn vLLM's config into the one plan that the worker carries out."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Backend, ProgramSpec, Shape
from vllm_qaic.config import QaicConfig, parse_config
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.export.architectures import ModelSize, check_architecture, measure, table_positions
from vllm_qaic.export.checkpoint import stored_dtype
from vllm_qaic.program.memory import MemoryPlan

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_CHUNK = 128
# The card attends over the whole compiled context, so a model's own 128k is a poor default.
DEFAULT_CONTEXT = 4096
MAX_SLOTS = 4096
_AUTO_FIT = -1


@dataclass(frozen=True)
class EnginePlan:
    config: QaicConfig
    backend: Backend
    size: ModelSize
    memory: MemoryPlan
    spec: ProgramSpec
    chunk: int


def plan_engine(vllm_config: "VllmConfig") -> EnginePlan:
    """Raises a ConfigError for any setting that could not work."""
    model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
    if model.runner_type != "generate":
        raise UnsupportedError(f"vllm-qaic does not support runner={model.runner_type!r}.")
    check_architecture(model.hf_config)
    config = parse_config(
        vllm_config.additional_config,
        quantization=model.quantization,
        kv_cache_dtype=vllm_config.cache_config.cache_dtype,
    )
    for key in ("qpc_path", "compile_only"):
        if getattr(config, key):
            raise UnsupportedError(f"{key} needs the card back end, which is not built.")
    backend = select_backend(config)
    size = measure(model.hf_config)
    memory = MemoryPlan.of(size, backend.footprint(), backend.memory().total)

    slots = scheduler.max_num_seqs
    if slots > MAX_SLOTS:
        raise ConfigError(f"max_num_seqs={slots} is above the limit of {MAX_SLOTS}.")
    ctx_len = _choose_context(model.original_max_model_len, model.max_model_len, memory, slots)
    memory.require(ctx_len, slots)
    table_positions(model.hf_config, ctx_len)
    _check_repeated_keys(config, ctx_len, slots)
    if Path(model.model).is_dir():
        # Here the error reaches the caller; from the worker it would only reach the log.
        stored_dtype(Path(model.model))

    wanted_chunk = config.prefill_seq_len or scheduler.long_prefill_token_threshold
    chunk = min(wanted_chunk or DEFAULT_CHUNK, ctx_len)
    shapes = tuple(dict.fromkeys([Shape(1, chunk), Shape(slots, 1)]))
    spec = ProgramSpec(ctx_len, slots, shapes, config.mxfp6, config.mxint8_kv)
    return EnginePlan(config, backend, size, memory, spec, chunk)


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
