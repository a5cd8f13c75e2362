"""What each setting means, for the tables of docs/configuration.md.

A setting stands here under the first of its names in vllm_qaic/config/tables.py. Its aliases, its
variable and the values that it accepts are read from that file.
"""

from typing import NamedTuple

from vllm_qaic.config import tables


class Option(NamedTuple):
    meaning: str
    default: str = ""
    # Only where the parser's own error would not say what it accepts.
    value: str = ""


_BY_MODE = "by `performance_mode`"
_AUTO_SPLIT = "a whole number from 1 to 1024, or -1"

# The options of each table, by the table's name.
OPTIONS = {
    "top-level keys": {
        "lora_modules": Option("[Adapters](lora.md#settings) to check at start"),
        "tensor_parallel_size": Option("The plugin fills this in from the engine argument.", "1"),
        "data_parallel_size_local": Option("The same", "1"),
    },
    "device keys": {
        "device_group": Option(
            "The [chips](card.md#chips) to use",
            "idle chips",
            '1 to 64 different ids from 0 to 1023: `0`, `[0, 1]`, `"0,1"`, `"0..3"` or `"0-3"`',
        ),
        "num_devices": Option(
            "How many chips to use. It must match `device_group`. `QAIC_VISIBLE_DEVICES` replaces "
            "both.",
            "the group's size",
        ),
        "use_onnx_subfunctions": Option(
            "Give the compiler each layer as a call of one function", "off"
        ),
        "paged_kv": Option("Keep KV in [one pool of blocks](graphs/paged-kv.md)", "off"),
        "mixed_batches": Option(
            "Put [a chunk and the decode rows](graphs/mixed-batches.md) in one run", "off"
        ),
        "num_cores": Option("How many cores to use on each chip", "automatic"),
        "max_cores": Option(
            "The most cores of each chip that all the engine's programs take together", "all"
        ),
        "mxfp6_refine": Option("Win back [most of MXFP6's error](accuracy.md#mxfp6_refine)", "off"),
        "mxfp6_matmul": Option(
            "Hold the matmul weights in MXFP6",
            'on with `quantization="mxfp6"`',
            'a switch, or `"mxfp6"`',
        ),
        "mxint8_kv_cache": Option(
            "Hold the KV cache in MXINT8",
            "on if `kv_cache_dtype` is `mxint8` or `fp8`",
            'a switch, or `"mxint8"`',
        ),
    },
    "shape keys": {
        "prefill_seq_len": Option(
            "The tokens in a prefill chunk", "[automatic](serving.md#the-prefill-chunk)"
        ),
        "decode_batch_sizes": Option(
            "The decode batch sizes to compile. `max_num_seqs` is added.", _BY_MODE
        ),
        "ccl_enabled": Option("Compile several compute context lengths", "on above 1024 tokens"),
        "comp_ctx_lengths_decode": Option(
            "The compute context lengths for decode. `max_model_len` is added.", _BY_MODE
        ),
        "comp_ctx_lengths_prefill": Option(
            "The same for prefill. A length that decode has too is lowered by 32.", _BY_MODE
        ),
        "ctx_len": Option("Only checked: it must equal `max_model_len`."),
        "full_batch_size": Option("Only checked: it must equal `max_num_seqs`."),
        "batch_size": Option("Only checked: it must equal `max_num_seqs`, or 1."),
        "num_speculative_tokens": Option("Only checked: it must agree with `speculative_config`."),
        "adaptive_speculation": Option("Draft only as many tokens as pay, down to none", "on"),
        "acceptance_rate": Option("On `timed`, the chance that each draft is accepted"),
    },
    "sampler keys": {
        "aic_include_sampler": Option("Put a sampler into the program", "off"),
        "aic_include_guided_decoding": Option("Let that sampler take a grammar's mask", "off"),
        "max_top_k_ids": Option("The largest `top_k` that it takes", "512"),
        "sample_without_top_k": Option("Let that sampler take requests with no `top_k`", "off"),
    },
    "pooling keys": {
        "task": Option(
            "What the model does. `encode` means `embed`, and `reward` means `token_classify`.",
            "by the architecture",
        ),
        "pooling_method": Option(
            "How the tokens' vectors become one. `avg` means `mean`.", "the model's"
        ),
        "pooling_device": Option(
            "Where that is done. `cpu` brings every token's vector to the host.", "`qaic`"
        ),
        "normalize": Option("Normalise an embedder's vectors", "the model's"),
        "softmax": Option("Apply a classifier's activation", "the model's"),
        "add_prompt": Option(
            "Put the model's default prompt, or ColBERT's markers, before each text", "on"
        ),
        "embed_seq_len": Option(
            "The text lengths to compile. `max_model_len` is added.",
            "up to 5: powers of two from 16, or a spread of them from 32, and `max_model_len`",
        ),
    },
    "multimodal keys": {
        "height": Option(
            "With `width`, the image sizes in pixels that Qwen's encoder is compiled for",
            "the area of `max_pixels`, halved down to 64 tokens",
        ),
        "width": Option("As many numbers as `height` has"),
        "mm_processor_kwargs": Option(
            "Qwen's `min_pixels` and `max_pixels`, for at most 4,096 tokens. It overrides the "
            "engine argument of this name.",
            "the checkpoint's, but at most the largest listed size, or 1,024 tokens",
        ),
        "encoder_device_group": Option(
            "Chips for the encoder alone", "it shares the decoder's chip", "as `device_group`"
        ),
        "skip_vision": Option("Leave the encoder out of an engine that generates", "off"),
        "skip_lang": Option("Accepted by an engine that only encodes images", "off"),
        "encoder_ctx_len": Option("Only checked: it must equal the encoder's own length."),
    },
    "disaggregation keys": {
        "prefill_only": Option(
            "Compile no decode shapes, for a producer. Off suits a consumer, which keeps its "
            "prefill shapes to compute what it does not receive.",
            "off",
        ),
        "stages": Option(
            "Cut the layers into a pipeline of so many stages, which share the chips evenly",
            "1, or [automatic](serving.md#the-prefill-chunk) for a producer",
        ),
    },
    "program keys": {
        "preset": Option(
            "With `baseline`, build [only what cards have run](card.md#the-baseline)", "`default`"
        ),
        "skip_passes": Option(
            "[Passes](card.md#passes-and-what-cards-have-shown) that the planner must not add by "
            "itself. `BatchSizes` stands for the smaller decode shapes, and "
            "`LongChunks` for a chunk above 128.",
            "none",
        ),
        "expert_form": Option("The one [form](graphs/experts.md) of a card's experts", "automatic"),
        "card_trial": Option("[Try a small copy](card.md#the-trial) before a compile", "on"),
        "use_tuning": Option("Use the settings that [`tune`](card.md#tuning) has saved", "on"),
        "compile_timeout_s": Option("How long the card's compiler may take", "43200"),
        "qpc_path": Option(
            "Serve this [precompiled program](card.md#precompiled-programs)",
            value="its folder, or its `programqpc.bin`",
        ),
        "compile_only": Option("Stop after compiling", "off"),
        "target_card": Option("With `compile_only`, the product to compile for", "this host's"),
        "reference_fp16": Option("The `reference` back end rounds activations to fp16", "off"),
    },
    "compiler keys": {
        "aic_enable_depth_first": Option("Let the compiler schedule depth first", "on"),
        "mos": Option(
            "How far weights are split over cores. With -1 the compiler chooses.", "-1", _AUTO_SPLIT
        ),
        "mdts_mos": Option(
            "The same, over chips",
            "-1, or [1 for a producer with experts](graphs/experts.md#whole-experts-on-each-chip)",
            _AUTO_SPLIT,
        ),
        "node_precision_info": Option(
            "More [nodes to keep in float32](card.md#finding-an-fp16-overflow-first). As a switch, "
            "whether to use the family's own list.",
            "on",
            "a file, or a switch",
        ),
        "mdp_load_partition_config": Option(
            "How to divide the graph among chips", value="a file that exists"
        ),
        "split_retained_state_io": Option(
            "The compiler's flag of this name. Slices of the state need it.",
            "on if a feature copies slices",
        ),
        "allow_mxint8_mdp_io": Option("The compiler's flag of this name", "off"),
        "split_model_io": Option("The same", "off"),
        "mdp_dump_partition_config": Option("The same", value="a string"),
        "aic_pmu_recipe": Option("The same", value="a string"),
        "aic_hw_version": Option("The same"),
    },
    "variables": {
        "VLLM_QAIC_BACKEND": Option(
            "The back end. `auto` is `card` if the SDK's folder exists. If not, it is an error on "
            "a host with a card or with `VLLM_QAIC_SDK_DIR` set, and otherwise `sim`.",
            "`auto`",
        ),
        "VLLM_QAIC_CARD": Option(
            "The card that the [timed back end](sizing.md#a-server-with-a-cards-timing) simulates, "
            "and whose graph [`eval`](accuracy.md#overflows) searches on the simulator",
            "`pro`",
        ),
        "VLLM_QAIC_SDK_DIR": Option("The SDK's root folder", "`/opt/qti-aic`", "a path"),
        "VLLM_QAIC_MAX_CPU_THREADS": Option("Threads on the host", "automatic"),
        "VLLM_QAIC_PREFILL_QUEUE_LEN": Option(
            "Runs in flight on a card", "2 for each of the `stages`"
        ),
        "VLLM_QAIC_ASYNC_SCHEDULING_EXEC_TIMEOUT": Option("How long to wait for a run", "300"),
        "VLLM_QAIC_ENABLE_LRT_DEBUG": Option("Switch on the runtime's debug log", "off"),
    },
}
_SHORTER = {"true or false": "a switch"}


def option_tables():
    """Each table's heading and rows, by the table's name."""
    made = {
        table: [
            ["Variable" if table == "variables" else "Key", "Meaning", "Value", "Default"],
            *(_row(name, option) for name, option in options.items()),
        ]
        for table, options in OPTIONS.items()
    }
    made["no effect"] = [
        ["Setting", "Why it has no effect"],
        *([_names(row), _sentence(row.reason)] for row in tables.NO_EFFECT),
    ]
    made["not supported"] = [
        ["Setting", "What it asks for", "Refused when"],
        *(
            [_names(row), _sentence(row.feature), "off" if row.is_idle(True) else "set"]
            for row in tables.UNSUPPORTED
        ),
    ]
    return made


def _row(name, option):
    setting = tables.ROWS[name]
    return [_names(setting), option.meaning, option.value or _accepted(setting), option.default]


def _names(row):
    return ", ".join(f"`{name}`" for name in row.names.split())


def _sentence(text):
    return (text[0].upper() + text[1:]).replace("*", r"\*")


def _accepted(setting):
    """What the setting's parser says that a value must be."""
    try:
        setting.parse(None)
    except ValueError as error:
        wanted = str(error).removeprefix("must be ")
        return _SHORTER.get(wanted, wanted)
    raise AssertionError(f"{setting.names} takes any value, so its Option needs a `value`.")
