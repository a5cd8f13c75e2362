"""Every key and variable that the plugin knows. A new setting is a row here and a schema field."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from vllm_qaic.config import values
from vllm_qaic.config.schema import QaicConfig
from vllm_qaic.config.values import choice, format_switch, integer, switch

OVERRIDES = "override_qaic_config"
DRAFT_OVERRIDES = "draft_override_qaic_config"
COMPILER_ARGS = "compiler_args"
COMPILER_ARGS_VARIABLE = "VLLM_QAIC_COMPILER_ARGS"
# Marks a field as an entry of CompilerOptions.extra_args.
FLAG = "-"
# Values of `quantization`. vLLM is told UNPACKED for a checkpoint that has one of the methods.
MXFP6 = "mxfp6"
UNPACKED = "unpacked"
# Those whose speed is published, and then all.
TIMED_CARDS = ("standard", "pro", "ultra", "080-ultra")
CARDS = (*TIMED_CARDS, "ai200")
# What the planner adds by itself, and a program can do without. All but two are passes.
BATCH_SIZES = "BatchSizes"
LONG_CHUNKS = "LongChunks"
SKIPPABLE = (
    BATCH_SIZES,
    "BlockedAttention",
    "ContextLengths",
    "ExpertLanes",
    "FourBitWeights",
    "GroupedAttention",
    "KVCopies",
    LONG_CHUNKS,
    "Pool",
    "Rings",
    "SeveralLogits",
)
CHECKPOINT_METHODS = (
    "awq",
    "gptq",
    "fp8",
    "compressed-tensors",
    "mxfp4",
    "modelopt",
    "bitsandbytes",
)


class Scope(enum.Flag):
    """What a setting is for, if it is not for everything."""

    ANY = 0
    # Kinds of engine.
    GENERATION = enum.auto()
    POOLING = enum.auto()
    MEDIA = enum.auto()
    # Under speculation, the main model and not its draft.
    TARGET = enum.auto()
    # Compiling, so that it has no effect on a program in qpc_path.
    COMPILER = enum.auto()
    # Devices.
    CARD = enum.auto()
    TIMED = enum.auto()
    REFERENCE = enum.auto()
    REFERENCE_FP16 = enum.auto()


DEVICES = Scope.CARD | Scope.TIMED | Scope.REFERENCE | Scope.REFERENCE_FP16


@dataclass(frozen=True)
class Setting:
    """A supported setting: the field that it sets, its parser, and the names that it goes by."""

    field: str  # Of one of QaicConfig's groups, or FLAG and the name of a compiler flag.
    parse: Callable[[object], object]
    names: str  # Keys in lower case, variables in upper case.
    scope: Scope = Scope.ANY


@dataclass(frozen=True)
class Unsupported:
    """A setting of the vendor's for a feature that is not supported.

    It is refused, unless `is_idle` says that its value asks for nothing.
    """

    feature: str
    names: str
    is_idle: Callable[[object], bool] = lambda value: (
        values.is_off(value) or (isinstance(value, list | tuple | dict) and not value)
    )


@dataclass(frozen=True)
class NoEffect:
    """A setting of the vendor's that is accepted and ignored. Start-up logs the reason."""

    reason: str
    names: str


_tokens = integer(1, 2**24)
_sequences = integer(1, 2**16)
_GENERATION = Scope.GENERATION
_COMPILER = Scope.COMPILER | Scope.CARD

SETTINGS = (
    Setting("backend", choice("auto", "card", "sim", "reference", "timed"), "VLLM_QAIC_BACKEND"),
    Setting("card", choice(*TIMED_CARDS), "VLLM_QAIC_CARD", Scope.TIMED),
    Setting("sdk_dir", values.path, "VLLM_QAIC_SDK_DIR"),
    Setting(
        "device_group",
        values.device_ids,
        "device_group device_id device_ids QAIC_VISIBLE_DEVICES",
        Scope.CARD,
    ),
    Setting("num_devices", integer(1, values.MAX_DEVICES), "num_devices", Scope.CARD | Scope.TIMED),
    Setting("max_cores", integer(1, 16), "max_cores VLLM_QAIC_MAX_CORES", Scope.CARD | Scope.TIMED),
    Setting("tensor_parallel_size", integer(1, values.MAX_DEVICES), "tensor_parallel_size"),
    Setting("mxfp6", format_switch("mxfp6"), "mxfp6_matmul mxfp6 mxfp6_en"),
    Setting("mxfp6_refine", switch, "mxfp6_refine", _GENERATION),
    Setting("mxint8_kv", format_switch("mxint8"), "mxint8_kv_cache mxint8 mxint8_en", _GENERATION),
    Setting("prefill_seq_len", _tokens, "prefill_seq_len", _GENERATION),
    Setting("ctx_len", _tokens, "ctx_len"),
    Setting("batch_size", _sequences, "batch_size"),
    Setting("full_batch_size", _sequences, "full_batch_size"),
    Setting("draft_count", integer(0, 2**16), "num_speculative_tokens"),
    Setting("adaptive_speculation", switch, "adaptive_speculation", Scope.TARGET),
    Setting(
        "acceptance_rate", values.chance, "acceptance_rate VLLM_QAIC_ACCEPTANCE_RATE", Scope.TARGET
    ),
    Setting("lora_modules", values.adapters, "lora_modules", _GENERATION),
    Setting("ccl_enabled", switch, "ccl_enabled", _GENERATION),
    Setting("prefill_contexts", values.sizes, "comp_ctx_lengths_prefill", _GENERATION),
    Setting("decode_contexts", values.sizes, "comp_ctx_lengths_decode", _GENERATION),
    Setting("decode_batch_sizes", values.sizes, "decode_batch_sizes", _GENERATION),
    Setting("preset", choice("default", "baseline"), "preset VLLM_QAIC_PRESET", Scope.COMPILER),
    Setting("skip_passes", values.some_of(*SKIPPABLE), "skip_passes", Scope.COMPILER),
    Setting(
        "expert_form",
        choice("gathered", "dense", "lanes"),
        "expert_form",
        _GENERATION | _COMPILER | Scope.TIMED | Scope.REFERENCE,
    ),
    Setting("card_trial", switch, "card_trial VLLM_QAIC_CARD_TRIAL", Scope.CARD),
    Setting("use_tuning", switch, "use_tuning", _COMPILER | Scope.TIMED),
    Setting("compile_timeout_s", values.seconds, "compile_timeout_s", _COMPILER),
    Setting("paged_kv", switch, "paged_kv", _GENERATION | Scope.TARGET),
    Setting("mixed_batches", switch, "mixed_batches", _GENERATION | Scope.TARGET),
    Setting("subfunctions", switch, "use_onnx_subfunctions", _GENERATION | _COMPILER),
    Setting("include_sampler", switch, "aic_include_sampler", _GENERATION),
    Setting("guided_sampler", switch, "aic_include_guided_decoding", _GENERATION),
    Setting("max_top_k", _tokens, "max_top_k_ids", _GENERATION),
    Setting("sample_without_top_k", switch, "sample_without_top_k", _GENERATION),
    Setting("pooling_device", choice("cpu", "qaic"), "pooling_device", Scope.POOLING),
    Setting(
        "pooling_method",
        choice("mean", "avg", "weighted_mean", "cls", "max", "last"),
        "pooling_method",
        Scope.POOLING,
    ),
    Setting(
        "task", choice("embed", "encode", "classify", "score", "reward"), "task", Scope.POOLING
    ),
    Setting("normalize", switch, "normalize", Scope.POOLING),
    Setting("softmax", switch, "softmax", Scope.POOLING),
    Setting("add_prompt", switch, "add_prompt", Scope.POOLING),
    Setting("embed_seq_len", values.sizes, "embed_seq_len", Scope.POOLING),
    Setting("height", values.numbers, "height", Scope.MEDIA),
    Setting("width", values.numbers, "width", Scope.MEDIA),
    Setting("processor_kwargs", values.options, "mm_processor_kwargs", Scope.MEDIA),
    Setting("skip_vision", switch, "skip_vision", Scope.MEDIA),
    Setting("skip_lang", switch, "skip_lang", Scope.MEDIA),
    Setting("encoder_ctx_len", _tokens, "encoder_ctx_len", Scope.MEDIA),
    Setting("encoder_device_group", values.device_ids, "encoder_device_group", Scope.MEDIA),
    Setting("prefill_only", switch, "prefill_only", _GENERATION),
    Setting("stages", integer(1, values.MAX_DEVICES), "stages", _COMPILER | Scope.TIMED),
    Setting("replicas", integer(1, values.MAX_DEVICES), "data_parallel_size_local"),
    Setting("max_cpu_threads", integer(1, 1024), "VLLM_QAIC_MAX_CPU_THREADS"),
    Setting("qpc_path", values.program_folder, "qpc_path VLLM_QAIC_QPC_PATH"),
    Setting("compile_only", switch, "compile_only"),
    Setting("target_card", choice(*CARDS), "target_card"),
    Setting("run_timeout_s", values.seconds, "VLLM_QAIC_ASYNC_SCHEDULING_EXEC_TIMEOUT", Scope.CARD),
    Setting("prefill_queue_len", integer(1, 256), "VLLM_QAIC_PREFILL_QUEUE_LEN", Scope.CARD),
    Setting("runtime_debug", switch, "VLLM_QAIC_ENABLE_LRT_DEBUG", Scope.CARD),
    Setting("reference_fp16", switch, "reference_fp16 VLLM_QAIC_REFERENCE_FP16", Scope.REFERENCE),
    Setting("num_cores", integer(1, 16), "num_cores aic_num_cores VLLM_QAIC_NUM_CORES", _COMPILER),
    Setting("depth_first", switch, "aic_enable_depth_first dfs VLLM_QAIC_DFS_EN", _COMPILER),
    Setting("mos", values.split_effort, "mos VLLM_QAIC_MOS", _COMPILER),
    Setting("mdts_mos", values.split_effort, "mdts_mos", _COMPILER),
    Setting(
        "node_precision_info",
        values.float32_list,
        "node_precision_info",
        _COMPILER | Scope.REFERENCE_FP16,
    ),
    Setting("mdp_load_partition_config", values.input_file, "mdp_load_partition_config", _COMPILER),
    Setting("-allow-mxint8-mdp-io", switch, "allow_mxint8_mdp_io"),
    Setting("-split-model-io", switch, "split_model_io"),
    Setting("split_retained_state_io", switch, "split_retained_state_io", _COMPILER),
    Setting("-mdp-dump-partition-config", values.optional_text, "mdp_dump_partition_config"),
    Setting("-aic-pmu-recipe", values.optional_text, "aic_pmu_recipe"),
    Setting("-aic-hw-version", choice("ai100", "ai200", "2.0"), "aic_hw_version"),
)

UNSUPPORTED = (
    Unsupported("InternVL", "num_patches"),
    Unsupported("one program for both vision and language", "kv_offload", is_idle=values.is_on),
    Unsupported("the vendor's router", "decode_override_qaic_config"),
    Unsupported("a pipeline from the compiler's list of nodes", "mdp_compiler_dump_path"),
    Unsupported("encrypted inputs and outputs", "io_encrypt"),
    Unsupported("QEfficient's model options", "qaic_config pretrained_extra_args"),
    Unsupported("static batching", "continuous_batching", is_idle=values.is_on),
)

NO_EFFECT = (
    NoEffect("any number of adapters can be loaded", "VLLM_QAIC_LORA_MAX_ID_SUPPORTED"),
    NoEffect("logits come back whenever a request needs them", "aic_return_pdfs"),
    NoEffect(
        "a KV transfer moves just the prompt's slice",
        "VLLM_QAIC_USE_LEGACY_SLICING_SPEC VLLM_QAIC_USE_FULL_KV_TRANSFER",
    ),
    NoEffect("exports and programs are kept under $VLLM_CACHE_ROOT/qaic", "QEFF_HOME"),
    NoEffect("the plugin sets no KMP_* variables", "VLLM_DISABLE_LD_PRELOAD_OPT"),
    NoEffect(
        "the plugin has no eager mode",
        "VLLM_TORCH_PROFILER_DIR VLLM_TORCH_QAIC_PROFILER_DIR VLLM_TORCH_QAIC_BASE_PATH "
        "QAIC_ROUTER_FP32_SCORING",
    ),
    NoEffect(
        "the runtime's debug log is switched on by VLLM_QAIC_ENABLE_LRT_DEBUG=1",
        "QAIC_DEBUG QAIC_DEVICE_LOG_LEVEL",
    ),
)

_ALL: tuple[Setting | Unsupported | NoEffect, ...] = (*SETTINGS, *UNSUPPORTED, *NO_EFFECT)
ROWS = {name: row for row in _ALL for name in row.names.split()}

VARIABLES = (*(name for name in ROWS if name.isupper()), COMPILER_ARGS_VARIABLE)
# Under speculation, each of these stands in for a plain variable or key of one of the two programs.
ROLE_VARIABLES = {
    role: {
        f"VLLM_QAIC_SPEC_{role.upper()}_{name}": plain
        for name, plain in {
            "QID": "QAIC_VISIBLE_DEVICES",
            **{n: f"VLLM_QAIC_{n}" for n in ("QPC_PATH", "NUM_CORES", "MOS", "DFS_EN")},
            "COMPILER_ARGS": COMPILER_ARGS_VARIABLE,
            **({"KV_COMPRESSION": "mxint8"} if role == "draft" else {}),
        }.items()
    }
    for role in ("target", "draft")
}
_TOP_ONLY = (
    "tensor_parallel_size",
    "data_parallel_size_local",
    "decode_override_qaic_config",
    "lora_modules",
)
TOP_KEYS = (OVERRIDES, DRAFT_OVERRIDES, "device_group", *_TOP_ONLY)
OVERRIDE_KEYS = (
    *(name for name in ROWS if name.islower() and name not in _TOP_ONLY),
    COMPILER_ARGS,
)
# Known only so that a refusal can say where they belong.
ENGINE_ARGUMENTS = ("quantization", "kv_cache_dtype", "max_model_len", "max_num_seqs", "dtype")


def given(config: QaicConfig, scope: Scope) -> dict[str, Scope]:
    """The settings for any part of `scope` that are not at their defaults, by their first names."""
    unset = QaicConfig()
    rows = (row for row in SETTINGS if row.scope & scope)
    changed = (row for row in rows if config.value(row.field) != unset.value(row.field))
    flags = {COMPILER_ARGS: _COMPILER} if config.compiler.extra_args and scope & _COMPILER else {}
    return {row.names.split()[0]: row.scope for row in changed} | flags


def without(config: QaicConfig, scope: Scope) -> QaicConfig:
    """A copy in which the settings for any part of `scope` are at their defaults."""
    fields = (row.field for row in SETTINGS if row.scope & scope)
    return config.updated(**{field: QaicConfig().value(field) for field in fields})
