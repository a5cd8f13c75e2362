"""The architectures that are known to export correctly, and what a config says of their size."""

import copy
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.models.rope_config import check_rope, rope_sets
from vllm_qaic.models.text_models import text_part

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Each has a row in tests/families.py. Any other is tried first: see planner/trial.py.
DECODER_TYPES = frozenset(
    """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 granite olmo2 smollm3 starcoder2
    gpt_bigcode gpt2 gptj gpt_neox opt falcon mixtral qwen2_moe qwen3_moe granitemoe gpt_oss
    qwen3_5_text granitemoehybrid deepseek_v2 deepseek_v3
    """.split()  # noqa: SIM905
)
# Types that transformers lacks, each with the type whose architecture it has.
_ALIASES = {"kimi_k2": "deepseek_v3"}
POOLING_TYPES = frozenset({"bert", "roberta", "xlm-roberta", "mpnet", "mistral", "qwen3"})

# Each has a row in tests/models/vision.py. Of any other such model, only the text part is served.
TILED_TYPES = frozenset({"idefics3", "llava", "gemma3"})
PATCHED_TYPES = frozenset({"qwen2_vl", "qwen2_5_vl", "qwen3_vl"})
VISION_TYPES = TILED_TYPES | PATCHED_TYPES
WHISPER = "whisper"
# The linear module of latent attention that makes keys and values of the latent.
UP_PROJECTION = "kv_b_proj"
# Multimodal models whose text part is known to compute alone what it does within them.
WRAPPER_TYPES = frozenset({"qwen3_5", "mistral3"})
# Their residual stream outgrows fp16, so a card computes it in float32.
OVERFLOWING_TYPES = frozenset({"gemma3_text", "gpt_oss"})
# How many patches a side of an image may have.
MAX_GRID_SIDE = 4096

_AUTO_CLASSES_BY_TYPE = {
    **dict.fromkeys(VISION_TYPES, "AutoModelForImageTextToText"),
    WHISPER: "AutoModelForSpeechSeq2Seq",
}
_AUTO_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
}
_RARE_SWITCHES = ("alibi", "use_bidirectional_attention")
# Fields that vLLM reads, each with the one value that transformers' model implements.
_FIXED_FIELDS: dict[str, dict[str, object]] = {
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
    "deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
}
_RECURRENT_LAYERS = ("linear_attention", "mamba")
# The factors of one layer's recurrent state, for a gated delta net and for Mamba 2.
_STATE_FIELDS = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("mamba_n_heads", "mamba_d_state", "mamba_d_head"),
)


@dataclass(frozen=True)
class ModelSize:
    """The dimensions and weight counts of a model, for planning its memory."""

    # Only the layers with attention.
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    # Elements, as the graph holds them: a tied head is a second copy of the embedding table.
    matmul_weights: int
    other_weights: int
    # Elements that each sequence keeps whatever its length: recurrent state, or an encoder's KV.
    state_per_slot: int = 0
    # The width of a value, if it is not `head_size`.
    value_size: int = 0
    # With latent attention, the one KV head is the latent and its RoPE part, `head_size` in all.
    # The latent serves as the value too.
    latent_size: int = 0

    @property
    def kv_per_token(self) -> int:
        """The elements of KV cache that one token takes, over all layers."""
        values = 0 if self.latent_size else self.value_size or self.head_size
        return self.layers * self.kv_heads * (self.head_size + values)


def native_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Copy a config into transformers' own class. vLLM and remote code may use others."""
    # Not AutoConfig, in which vLLM registers some of its own.
    model_type = _ALIASES.get(config.model_type, config.model_type)
    name = CONFIG_MAPPING_NAMES.get(model_type)
    if name is None or type(config) is (native := getattr(transformers, name)):
        copied = copy.deepcopy(config)
    else:
        copied = native(**{k: value for k, value in config.to_dict().items() if k != "model_type"})
    # vLLM may have written an alias into the class itself.
    if copied.model_type in _ALIASES:
        copied.model_type = model_type
    return copied


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The decoder's config. In Whisper's own, the usual names mean the encoder's sizes."""
    if config.model_type != WHISPER:
        return config.get_text_config()
    text = copy.copy(config)
    text.encoder_layers = config.decoder_layers
    text.max_position_embeddings = config.max_target_positions
    text.encoder_attention_heads = config.decoder_attention_heads
    return text


def token_inputs(config: PreTrainedConfig) -> dict[str, int]:
    """The decoder's inputs for each token beside its id and position, with their widths."""
    if config.model_type not in VISION_TYPES:
        return {}
    # Qwen3-VL adds further features to its first layers.
    layers = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    inputs = {names.IMAGE_EMBEDS: layers * config.get_text_config().hidden_size, names.IS_IMAGE: 1}
    if config.model_type in PATCHED_TYPES:
        inputs[names.ROPE_OFFSETS] = 3
    return inputs | ({names.LOOKAHEAD: 1} if config.model_type == "gemma3" else {})


def is_listed(config: PreTrainedConfig, task: str = "generate") -> bool:
    """Whether the tests cover this architecture for the task, so that it needs no trial."""
    listed = DECODER_TYPES if task == "generate" else POOLING_TYPES
    text = config.get_text_config()
    if config.model_type in _AUTO_CLASSES_BY_TYPE:
        return True
    if serves_text_only(config) and config.model_type not in WRAPPER_TYPES:
        return False
    model_type = _ALIASES.get(text.model_type, text.model_type)
    return model_type in listed and not any(getattr(text, key, 0) for key in _RARE_SWITCHES)


def serves_text_only(config: PreTrainedConfig) -> bool:
    """Whether the model is multimodal, and only its text model is built."""
    is_wrapper = isinstance(getattr(config, "text_config", None), PreTrainedConfig)
    return is_wrapper and config.model_type not in _AUTO_CLASSES_BY_TYPE


def recurrent_layers(config: PreTrainedConfig) -> int:
    """How many layers have a recurrent state in place of a KV cache."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return sum(kind in _RECURRENT_LAYERS for kind in kinds)


@quiet_libraries()
def meta_model(config: PreTrainedConfig, task: str = "generate") -> "PreTrainedModel":
    """Build the transformers model for a task on the meta device, with no weights."""
    config = native_config(config)
    if serves_text_only(config):
        config = text_part(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    for name, value in _FIXED_FIELDS.get(config.model_type, {}).items():
        if (given := getattr(config, name, None)) not in (None, value):
            raise UnsupportedError(
                f"config.json has {name}={given!r}, and transformers implements only {value!r} "
                f"for {config.model_type}."
            )
    if config.model_type == "qwen2_moe":
        # This model needs 0 for no window, and vLLM has made that None.
        config.sliding_window = config.sliding_window or 0
    # Only a user who trusts remote code can have got a config from it.
    remote = type(config).__module__.startswith("transformers_modules")
    auto_class = getattr(
        transformers, _AUTO_CLASSES_BY_TYPE.get(config.model_type) or _AUTO_CLASSES[task]
    )
    try:
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=remote)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"transformers has no {config.model_type!r} model to {task} with: {reason}"
        ) from None
    except (LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise CheckpointError(
            f"transformers cannot build {config.model_type} from its config.json and any "
            f"hf_overrides: {error!r}. RoPE is set to {rope_sets(config.get_text_config())}."
        ) from None


def measure(config: PreTrainedConfig, task: str = "generate") -> ModelSize:
    """Work out a model's size from its config alone."""
    model = meta_model(config, task)
    text = text_config(model.config)
    # An encoder beside the decoder is never rounded to MXFP6.
    has_encoder = config.model_type in _AUTO_CLASSES_BY_TYPE
    parts = (model.get_decoder(), model.get_output_embeddings()) if has_encoder else (model,)
    matmul_weights = sum(math.prod(pair) for part in parts for pair in _linears(part).values())
    for module in filter(holds_experts, model.modules()):
        matmul_weights += sum(w.numel() for w in module.parameters() if w.ndim == 3)
    everything = sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False))
    recurrent = recurrent_layers(text)
    heads = getattr(text, "num_attention_heads", 1)
    state = _state_per_slot(model, text, recurrent) if recurrent else 0
    if config.model_type == WHISPER:
        state = 2 * text.num_hidden_layers * config.max_source_positions * text.hidden_size
    size = ModelSize(
        layers=text.num_hidden_layers - recurrent,
        hidden_size=text.hidden_size,
        heads=heads,
        kv_heads=_kv_heads(text) or heads,
        head_size=getattr(text, "head_dim", None) or text.hidden_size // heads,
        vocab_size=text.vocab_size,
        matmul_weights=matmul_weights,
        other_weights=everything - matmul_weights,
        state_per_slot=state,
    )
    return _with_cached_widths(size, model, text)


def _with_cached_widths(
    size: ModelSize, model: torch.nn.Module, config: PreTrainedConfig
) -> ModelSize:
    """Correct a size for attention whose keys and values are not both `head_dim` wide."""
    if attention := next(filter(has_latent, model.modules()), None):
        latent = attention.kv_b_proj.in_features
        width = latent + attention.qk_rope_head_dim
        return replace(size, kv_heads=1, head_size=width, latent_size=latent)
    # config.json may hold a key that the model has no use for.
    if "v_head_dim" not in config.__dataclass_fields__:
        return size
    keys = getattr(config, "qk_head_dim", None) or size.head_size
    values = config.v_head_dim or keys
    return replace(size, head_size=keys, value_size=0 if values == keys else values)


def has_latent(module: torch.nn.Module) -> bool:
    """Whether a module is latent attention, which expands a latent into each head's KV."""
    parts = ("expand_kv", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    up = getattr(module, UP_PROJECTION, None)
    is_plain = isinstance(up, torch.nn.Linear) and up.bias is None
    return is_plain and all(hasattr(module, part) for part in parts)


def holds_experts(module: torch.nn.Module) -> bool:
    """Whether a module keeps experts in 3-D weights, by the attributes that transformers sets."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def projections(config: PreTrainedConfig) -> dict[str, tuple[int, int]]:
    """The input and output width of each linear module that the decoder's graph has."""
    model = meta_model(config)
    for attention in list(filter(has_latent, model.modules())):
        delattr(attention, UP_PROJECTION)
    decoder = next(name for name, part in model.named_modules() if part is model.get_decoder())
    return {name: pair for name, pair in _linears(model).items() if name.startswith(f"{decoder}.")}


def _linears(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    widths = {}
    for name, part in model.named_modules():
        if isinstance(part, Conv1D):
            widths[name] = (part.nx, part.nf)
        elif isinstance(part, torch.nn.Linear):
            widths[name] = (part.in_features, part.out_features)
    return widths


def _kv_heads(config: PreTrainedConfig) -> int | None:
    if getattr(config, "new_decoder_architecture", False):
        return config.num_kv_heads
    if getattr(config, "multi_query", False):
        return 1
    # config.json may hold a key that the model has no use for.
    declared = "num_key_value_heads" in (*config.__dataclass_fields__, *config.attribute_map)
    return config.num_key_value_heads if declared else None


def _state_per_slot(model: torch.nn.Module, config: PreTrainedConfig, layers: int) -> int:
    convolutions = (part for part in model.modules() if isinstance(part, torch.nn.Conv1d))
    windows = sum(part.in_channels * (part.kernel_size[0] - 1) for part in convolutions)
    states = (math.prod(getattr(config, name, 0) for name in fields) for fields in _STATE_FIELDS)
    return windows + layers * max(states)


def longest_input(config: PreTrainedConfig, task: str) -> int | None:
    """How many tokens a model's learnt positions cover, or None if it has none.

    RoBERTa and MPNet count their positions from past the id of the padding token.
    """
    embeddings = getattr(meta_model(config, task).base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        return None
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)


def check_positions(config: PreTrainedConfig, task: str, ctx_len: int) -> None:
    """Raise unless every position up to `ctx_len` would be encoded as the config says."""
    check_rope(meta_model(config, task), ctx_len)
    table_positions(config, ctx_len)


def table_positions(config: PreTrainedConfig, ctx_len: int) -> int:
    """How many positions the RoPE tables hold. Most contexts share a value, and so an export."""
    text = text_config(native_config(config))
    trained = getattr(text, "max_position_embeddings", None) or ctx_len
    ropes = list(rope_sets(text).values())
    if ctx_len > trained and (not ropes or any(rope["rope_type"] == "dynamic" for rope in ropes)):
        raise UnsupportedError(
            f"{'Dynamic RoPE scaling is not supported' if ropes else 'Positions are learnt'}: "
            f"set max_model_len to {trained} or less."
        )
    # LongRoPE changes its factors past the original length. As in vLLM, the context decides.
    for rope in ropes:
        original = rope.get("original_max_position_embeddings", trained)
        if rope["rope_type"] == "longrope" and ctx_len <= original:
            return original
    return max(trained, ctx_len)
