"""Plan the program of a model that embeds, classifies or scores texts."""

import dataclasses
import logging
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import Backend, EncoderSpec, Shape
from vllm_qaic.batching.buckets import DEFAULT_CONTEXT, MAX_DEFAULT_SHAPES, check_shape_count, up_to
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.models.architectures import check_positions
from vllm_qaic.models.size import ModelSize, measure
from vllm_qaic.pooling.modules import Modules, SavedModel
from vllm_qaic.pooling.positions import longest_input
from vllm_qaic.program.description import describe
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

# The more texts a step has, the better they can be grouped by length.
DEFAULT_POOLED_SEQS = 256
_POOLING_KEYS = "pooling_device pooling_method task normalize softmax embed_seq_len"
_GENERATION_KEYS = """mxint8_kv prefill_seq_len ccl_enabled prefill_contexts decode_contexts
    decode_batch_sizes include_sampler guided_sampler max_top_k lora_modules prefill_only
    paged_kv mixed_batches"""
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
    spec: EncoderSpec
    max_model_len: int
    # The pooling method, which the host applies if the program gives a vector for every token.
    method: str
    modules: Modules
    notes: tuple[str, ...]


def convert_for_task(args: "EngineArgs", config: QaicConfig) -> None:
    """Have vLLM load the model as a classifier, if the plugin's `task` setting asks for one."""
    if args.convert == "auto" and config.task in ("classify", "score"):
        args.convert = "classify"


def schedule_whole_texts(args: "EngineArgs") -> None:
    """Switch off the scheduler's features that need state to last from one step to the next."""
    for name in ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling"):
        if getattr(args, name):
            logger.info("%s has no effect: a pooling program takes whole texts.", name)
        setattr(args, name, False)
    args.long_prefill_token_threshold = 0


def refuse_pooling_settings(config: QaicConfig) -> None:
    """Raise a ConfigError if an engine that generates was given a setting that is for pooling."""
    if given := config.given(_POOLING_KEYS):
        raise ConfigError(f"{given[0]} is for pooling. Remove it, or set runner='pooling'.")


def plan_pooling(vllm_config: "VllmConfig", config: QaicConfig, backend: Backend) -> PoolingPlan:
    """Choose the task, the pooling method and the shapes, or check those of qpc_path."""
    model = vllm_config.model_config
    task = _choose_task(model, config)
    size = measure(model.hf_config, task)
    _refuse_unsupported(vllm_config, size)
    saved = SavedModel(model.model, model.revision)
    method, modules = _resolve_head(model, config, task, saved, size)
    memory = MemoryPlan.of(size, backend.footprint(), backend.memory().total)
    length = model.max_model_len
    asked = model.original_max_model_len not in (None, -1)
    limit = longest_input(model.hf_config, task) or length

    if config.qpc_path:
        description = describe(config.qpc_path, backend)
        description.require_fit(config.qpc_path, backend, size)
        spec = description.spec
        if not isinstance(spec, EncoderSpec) or spec.task != task:
            raise mismatch(config, f"the task {task}", f"the task {spec.task}")
        if spec.pooling not in (None, "as compiled", method):
            raise mismatch(config, f"{method} pooling", f"{spec.pooling} pooling")
        limit = spec.ctx_len
    if not asked:
        length = min(length, saved.transformer.get("max_seq_length") or length)
        length = min(length, limit, max(config.embed_seq_len, default=DEFAULT_CONTEXT))
    elif length > limit:
        raise ConfigError(f"max_model_len={length} is above the limit of {limit} positions.")
    if not config.qpc_path:
        check_positions(model.hf_config, task, length)
        on_host = config.pooling_device == "cpu" or model.pooler_config.task == "token_embed"
        shapes = choose_pooling_shapes(config, length, vllm_config.scheduler_config.max_num_seqs)
        spec = EncoderSpec(task, shapes, config.mxfp6, None if on_host else method)
        memory.require_for_pooling(spec.ctx_len, spec.slots)
    assert isinstance(spec, EncoderSpec)
    notes = tuple(f"{key} has no effect on pooling" for key in config.given(_GENERATION_KEYS))
    return PoolingPlan(config, backend, memory, spec, length, method, modules, notes)


def _choose_task(model: "ModelConfig", config: QaicConfig) -> str:
    asked = model.pooler_config.task
    heads = [name.rpartition("For")[2] for name in model.architectures if "For" in name]
    if asked not in (None, "embed", "token_embed", "classify") or "TokenClassification" in heads:
        raise UnsupportedError(
            "vllm-qaic pools for the tasks embed, token_embed and classify only."
        )
    if asked or config.task:
        tasks = {name in ("classify", "score") for name in (asked, config.task) if name}
        if len(tasks) > 1:
            raise ConfigError(f"task={config.task!r} disagrees with pooler_config's {asked!r}.")
        return "classify" if tasks.pop() else "embed"
    classifies = model.convert_type == "classify" or "SequenceClassification" in heads
    return "classify" if classifies else "embed"


def _refuse_unsupported(vllm_config: "VllmConfig", size: ModelSize) -> None:
    model = vllm_config.model_config
    for feature, asked in {
        "enable_lora": vllm_config.lora_config,
        "speculative_config": vllm_config.speculative_config,
        "kv_cache_memory_bytes": vllm_config.cache_config.kv_cache_memory_bytes,
        "kv_transfer_config": vllm_config.kv_transfer_config,
        "STEP pooling": model.pooler_config.tok_pooling_type == "STEP",
        "classifier_from_token": getattr(model.hf_config, "classifier_from_token", None),
        "recurrent layers": size.state_per_slot,
    }.items():
        if asked:
            raise UnsupportedError(f"vllm-qaic does not support {feature} in a pooling model.")


def _resolve_head(
    model: "ModelConfig", config: QaicConfig, task: str, saved: SavedModel, size: ModelSize
) -> tuple[str, Modules]:
    """Choose the pooling method and the modules after it.

    The user's settings override the model's files, which override vLLM's default.
    """
    pooler = model.pooler_config
    users = {name for name, source in model._pooler_config_sources.items() if source == "user"}
    chosen = pooler.seq_pooling_type if "seq_pooling_type" in users else None
    if config.pooling_method:
        chosen = config.pooling_method.upper().replace("AVG", "MEAN")
    switch, other = ("softmax", "normalize") if task == "classify" else ("normalize", "softmax")
    if getattr(config, other):
        raise ConfigError(f"{other} does not apply to the task {task}. Remove it.")
    if getattr(config, switch) is not None:
        pooler.use_activation = getattr(config, switch)
        users.add("use_activation")

    if saved.transformer.get("do_lower_case"):
        # vLLM reads this only from a file that has max_seq_length too.
        model.encoder_config = saved.transformer
    if task == "classify":
        if chosen not in (None, model._model_info.default_seq_pooling_type):
            raise UnsupportedError("A classifier's head has its own pooling: leave that unset.")
        if activation := saved.activation():
            # This is where vLLM looks, and where older cross-encoders have it.
            model.hf_config.sentence_transformers = {"activation_fn": activation}
        return "LAST", saved.after_classifier(model.hf_config.num_labels)
    if not saved.listed:
        return chosen or pooler.seq_pooling_type, Modules()
    modules = saved.after_pooling(size.hidden_size)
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
