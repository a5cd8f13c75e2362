"""Plan the program of a model that embeds, classifies or scores texts."""

import dataclasses
import logging
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import Backend, ChunkedSpec, EncoderSpec, Shape, Spec
from vllm_qaic.checkpoints.head_weights import HeadWeights
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.pooling.chunks import can_chunk, chunked_spec
from vllm_qaic.features.pooling.modules import Modules, SavedModel
from vllm_qaic.features.pooling.positions import longest_input
from vllm_qaic.features.pooling.tasks import (
    CLASSIFYING_TASKS,
    TOKEN_TASKS,
    choose_task,
    is_colbert,
    label_tokens,
    possible_tasks,
    program_task,
)
from vllm_qaic.models.architectures import check_positions
from vllm_qaic.models.older_fields import check_older_fields
from vllm_qaic.models.size import ModelSize, measure
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT, MAX_DEFAULT_SHAPES, check_shape_count, up_to
from vllm_qaic.program.description import describe
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

# The more texts a step has, the better they can be grouped by length.
DEFAULT_POOLED_SEQS = 256
_POOLING_KEYS = "pooling_device pooling_method task normalize softmax add_prompt embed_seq_len"
_GENERATION_KEYS = """mxint8_kv prefill_seq_len ccl_enabled prefill_contexts decode_contexts
    decode_batch_sizes include_sampler guided_sampler max_top_k lora_modules prefill_only
    paged_kv mixed_batches mxfp6_refine sample_without_top_k"""
# Each length gets two shapes.
_MOST_LENGTHS = MAX_DEFAULT_SHAPES // 2
_SHORTEST = 16
_TOKENS_IN_A_RUN = 2048


@dataclasses.dataclass(frozen=True)
class PoolingPlan:
    """A pooling model's program, and what the host does with its output."""

    config: QaicConfig
    backend: Backend
    memory: MemoryPlan
    spec: EncoderSpec | ChunkedSpec
    max_model_len: int
    # The pooling method, which the host applies if the program gives a vector for every token.
    method: str
    modules: Modules
    notes: tuple[str, ...]
    # The task of its requests. The program's is "embed" wherever the host has the head.
    task: str = dataclasses.field(default="embed", kw_only=True)
    # Those that the model could have.
    tasks: tuple[str, ...] = dataclasses.field(default=("embed",), kw_only=True)


def gives_every_token(spec: EncoderSpec | ChunkedSpec) -> bool:
    """Whether a program leaves the pooling to the host."""
    return spec.every_token if isinstance(spec, ChunkedSpec) else spec.pooling is None


def convert_for_task(args: "EngineArgs", config: QaicConfig) -> None:
    """Have vLLM load the model as a classifier, if the plugin's `task` setting asks for one."""
    if args.convert == "auto" and config.task in ("classify", "score"):
        args.convert = "classify"


def schedule_whole_texts(args: "EngineArgs") -> None:
    """Switch off the scheduler's features that need state to last from one step to the next."""
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"):
        if getattr(args, name):
            logger.info("%s has no effect: a pooling engine takes each text in one step.", name)
        setattr(args, name, False)
    args.long_prefill_token_threshold = 0


def refuse_pooling_settings(config: QaicConfig) -> None:
    """Raise a ConfigError if an engine that generates was given a setting that is for pooling."""
    if given := config.given(_POOLING_KEYS):
        raise ConfigError(f"{given[0]} is for pooling. Remove it, or set runner='pooling'.")


def plan_pooling(vllm_config: "VllmConfig", config: QaicConfig, backend: Backend) -> PoolingPlan:
    """Choose the task, the pooling method and the shapes, or check those of qpc_path."""
    model = vllm_config.model_config
    check_older_fields(model.hf_config)
    saved = _saved_model(model)
    late_interaction = bool(saved and saved.late_interaction)
    task = choose_task(model, config, late_interaction)
    body = measure(model.hf_config, "embed")
    _refuse_unsupported(vllm_config, body)
    _check_step_pooling(model, task)
    method, modules = _resolve_head(model, config, task, saved, body)
    compiled = describe(config.qpc_path, backend) if config.qpc_path else None
    limit = compiled.spec.ctx_len if compiled else longest_input(model.hf_config, "embed")
    length = _choose_length(vllm_config, config, saved, modules, limit)
    if compiled:
        in_chunks = isinstance(compiled.spec, ChunkedSpec)
    else:
        is_long = length > DEFAULT_CONTEXT and not config.embed_seq_len
        in_chunks = is_long and can_chunk(model.hf_config, body) and not _needs_mask(modules)
    computed = program_task(model, task, in_chunks)
    size = body if computed == "embed" else measure(model.hf_config, computed)
    memory = MemoryPlan.of(size, backend.footprint(), backend.memory().total)
    prompts = modules.prompts
    # A program pools every token that it attends to.
    omits_prompts = not prompts.are_pooled and any(prompts.by_name.values()) and method != "LAST"
    device = config.pooling_device or ("cpu" if omits_prompts else "qaic")
    on_host = device == "cpu" or task in TOKEN_TASKS

    spec: EncoderSpec | ChunkedSpec
    if compiled and config.qpc_path:
        compiled.require_fit(config.qpc_path, backend, model.hf_config)
        spec = _require_match(config, compiled.spec, computed, task, method)
    elif in_chunks:
        check_positions(model.hf_config, computed, length)
        spec = chunked_spec(config, length, size.vocab_size, method == "LAST" and not on_host)
        memory.require(length, spec.slots)
    else:
        check_positions(model.hf_config, computed, length)
        shapes = choose_pooling_shapes(config, length, vllm_config.scheduler_config.max_num_seqs)
        spec = EncoderSpec(computed, shapes, config.mxfp6, None if on_host else method)
        memory.require_for_pooling(spec.ctx_len, spec.slots)

    _check_saved_rules(config, spec, modules, length, omits_prompts)

    classifies_on_host = task in CLASSIFYING_TASKS and computed == "embed"
    # A front end with no worker has no use for weights.
    if (late_interaction or classifies_on_host) and not config.frontend_only:
        weights = HeadWeights(vllm_config, size.hidden_size)
        dense = modules.dense
        dense = weights.projection(dense) if late_interaction else weights.classifier() + dense
        modules = dataclasses.replace(modules, dense=dense)
    idle = [
        key for key in config.given(_GENERATION_KEYS) if key != "prefill_seq_len" or not in_chunks
    ]
    notes = tuple(f"{key} has no effect on pooling" for key in idle)
    if in_chunks and config.pooling_device == "qaic" and gives_every_token(spec):
        notes += ("pooling_device has no effect: the host pools a text that runs in chunks",)
    tasks = possible_tasks(model, late_interaction)
    return PoolingPlan(
        config, backend, memory, spec, length, method, modules, notes, task=task, tasks=tasks
    )


def _saved_model(model: "ModelConfig") -> SavedModel | None:
    """The model's sentence-transformers files, unless classifier_from_token overrides them."""
    if label_tokens(model) is None:
        return SavedModel(model.model, model.revision, model.hf_token, is_colbert(model))
    logger.info("classifier_from_token gives the head, so no sentence-transformers file is read.")
    return None


def _choose_length(
    vllm_config: "VllmConfig",
    config: QaicConfig,
    saved: SavedModel | None,
    modules: Modules,
    limit: int | None,
) -> int:
    """The most tokens that a text may have. `limit` is the model's, or the compiled program's."""
    model = vllm_config.model_config
    length = model.max_model_len
    if model.original_max_model_len in (None, -1):
        length = min(length, (saved and saved.max_length()) or length)
        if late := modules.late_interaction:
            # These lengths override max_seq_length.
            longest = max(late.length(role) or 0 for role in ("query", "document"))
            length = max(length, min(longest, vllm_config.scheduler_config.max_num_batched_tokens))
        return min(length, limit or length, max(config.embed_seq_len, default=DEFAULT_CONTEXT))
    if limit and length > limit:
        raise ConfigError(f"max_model_len={length} is above the limit of {limit} positions.")
    return length


def _needs_mask(modules: Modules) -> bool:
    """Whether queries have tokens that are not attended to, which a run in chunks cannot hide."""
    expansion = modules.late_interaction and modules.late_interaction.query_expansion
    return bool(expansion and not expansion.attend)


def _check_saved_rules(
    config: QaicConfig,
    spec: EncoderSpec | ChunkedSpec,
    modules: Modules,
    length: int,
    omits_prompts: bool,
) -> None:
    """Raise a ConfigError if the program cannot give what sentence-transformers gives."""
    if omits_prompts and modules.prompts.default and not gives_every_token(spec):
        raise ConfigError(
            "The model has include_prompt=false, and a program that pools cannot leave the prompt "
            "out. Compile it with pooling_device='cpu', or with no pooling_device."
        )
    if _needs_mask(modules) and isinstance(spec, ChunkedSpec):
        raise mismatch(config, "a mask for the padding of queries", "texts in chunks")
    expansion = modules.late_interaction and modules.late_interaction.query_expansion
    if expansion and expansion.length > length:
        raise ConfigError(
            f"The model pads each query to {expansion.length} tokens, and max_model_len is "
            f"{length}. Raise it, with any embed_seq_len, or compile a longer program."
        )


def _require_match(
    config: QaicConfig, spec: Spec, computed: str, task: str, method: str
) -> EncoderSpec | ChunkedSpec:
    """Raise a ConfigError unless the program in qpc_path gives what the host needs."""
    if not isinstance(spec, EncoderSpec | ChunkedSpec) or spec.task != computed:
        raise mismatch(config, f"the task {computed}", f"the task {spec.task}")
    if not gives_every_token(spec):
        pooling = spec.pooling or "LAST"
        if task in TOKEN_TASKS:
            raise mismatch(config, f"the task {task}", f"{pooling} pooling")
        if pooling not in ("as compiled", method):
            raise mismatch(config, f"{method} pooling", f"{pooling} pooling")
    return spec


def _check_step_pooling(model: "ModelConfig", task: str) -> None:
    if model.pooler_config.tok_pooling_type != "STEP":
        for name in sorted({"step_tag_id", "returned_token_ids"} & _set_by_user(model)):
            raise ConfigError(f"{name} needs tok_pooling_type='STEP' in pooler_config.")
    elif task not in TOKEN_TASKS:
        raise ConfigError(f"STEP pooling is for the tasks {' and '.join(TOKEN_TASKS)}: set one.")


def _set_by_user(model: "ModelConfig") -> set[str]:
    """The fields of pooler_config that the user gave."""
    return {name for name, source in model._pooler_config_sources.items() if source == "user"}


def _refuse_unsupported(vllm_config: "VllmConfig", size: ModelSize) -> None:
    for feature, asked in {
        "enable_lora": vllm_config.lora_config,
        "speculative_config": vllm_config.speculative_config,
        "kv_cache_memory_bytes": vllm_config.cache_config.kv_cache_memory_bytes,
        "kv_transfer_config": vllm_config.kv_transfer_config,
        "recurrent layers": size.state_per_slot,
    }.items():
        if asked:
            raise UnsupportedError(f"vllm-qaic does not support {feature} in a pooling model.")


def _resolve_head(
    model: "ModelConfig", config: QaicConfig, task: str, saved: SavedModel | None, size: ModelSize
) -> tuple[str, Modules]:
    """Choose the pooling method and the modules after it.

    The user's settings override the model's files, which override vLLM's default.
    """
    pooler = model.pooler_config
    users = _set_by_user(model)
    chosen = pooler.seq_pooling_type if "seq_pooling_type" in users else None
    if config.pooling_method:
        chosen = config.pooling_method.upper().replace("AVG", "MEAN")
    classifies = task in CLASSIFYING_TASKS
    switch, other = ("softmax", "normalize") if classifies else ("normalize", "softmax")
    if getattr(config, other):
        raise ConfigError(f"{other} does not apply to the task {task}. Remove it.")
    if getattr(config, switch) is not None:
        pooler.use_activation = getattr(config, switch)
        users.add("use_activation")

    if saved and saved.transformer.get("do_lower_case"):
        # vLLM reads this only from a file that has max_seq_length too.
        model.encoder_config = saved.transformer
    if classifies or saved is None:
        if chosen not in (None, model._model_info.default_seq_pooling_type):
            raise UnsupportedError("A classifier's head has its own pooling: leave that unset.")
        if saved is None:
            return "LAST", Modules()
        return "LAST", saved.after_classifier(model.hf_config)
    if saved.late_interaction:
        if chosen:
            raise UnsupportedError("Late interaction pools nothing: leave the method unset.")
        modules = saved.after_tokens(size.hidden_size)
        chosen = pooler.seq_pooling_type
    elif saved.listed:
        modules = saved.after_pooling(size.hidden_size)
    else:
        return chosen or pooler.seq_pooling_type, Modules()
    if "use_activation" in users:
        modules = dataclasses.replace(modules, normalises=False)
    else:
        pooler.use_activation = modules.normalises
    return chosen or saved.method(), modules


def choose_pooling_shapes(config: QaicConfig, length: int, most_rows: int) -> tuple[Shape, ...]:
    """Two shapes for each length: one for a single text, and one for a batch of them."""
    lengths = config.embed_seq_len or _default_lengths(length)
    shapes = dict.fromkeys(
        Shape(rows, tokens)
        for tokens in up_to(lengths, "embed_seq_len", length, "max_model_len")
        for rows in (1, max(1, min(most_rows, _TOKENS_IN_A_RUN // tokens)))
    )
    check_shape_count(len(shapes), "embed_seq_len")
    return tuple(shapes)


def _default_lengths(longest: int) -> list[int]:
    """Powers of two, and the longest. If they are too many, an even spread from the second."""
    lengths = [2**n for n in range(longest.bit_length()) if _SHORTEST <= 2**n <= 0.75 * longest]
    lengths.append(longest)
    if len(lengths) <= _MOST_LENGTHS:
        return lengths
    stride = (len(lengths) - 2) / (_MOST_LENGTHS - 1)
    return [lengths[1 + round(n * stride)] for n in range(_MOST_LENGTHS)]
