"""The architectures that are known to export correctly, and how to build each with no weights."""

import copy
from typing import TYPE_CHECKING

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.models.census import PASSED_TYPES, PASSED_WRAPPERS
from vllm_qaic.models.draft_heads import add_head_modules
from vllm_qaic.models.pooling_types import AUTO_CLASSES, POOLING_TYPES
from vllm_qaic.models.quiet import quiet_libraries
from vllm_qaic.models.rope_config import check_rope, rope_sets
from vllm_qaic.models.text_models import text_part
from vllm_qaic.models.vision_types import VISION_TYPES, vision_type

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Any other is tried first: see frontend/trial.py.
DECODER_TYPES = PASSED_TYPES
# Types that transformers lacks, each with the type whose architecture it has.
_ALIASES = {"kimi_k2": "deepseek_v3"}

WHISPER = "whisper"
# Multimodal models whose text part is known to compute alone what it does within them.
WRAPPER_TYPES = PASSED_WRAPPERS
# Their residual stream outgrows fp16, so a card computes it in float32.
OVERFLOWING_TYPES = frozenset({"gemma3_text", "gpt_oss"})

AUTO_CLASSES_BY_TYPE = {
    **dict.fromkeys(VISION_TYPES, "AutoModelForImageTextToText"),
    WHISPER: "AutoModelForSpeechSeq2Seq",
}
# Fields that vLLM reads, each with the one value that transformers' model implements.
_FIXED_FIELDS: dict[str, dict[str, object]] = {
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1},
    "deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
}


def native_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Copy a config into transformers' own class. vLLM and remote code may use others."""
    # Not AutoConfig, in which vLLM registers some of its own.
    model_type = _ALIASES.get(config.model_type, config.model_type)
    name = CONFIG_MAPPING_NAMES.get(model_type)
    if name is None or type(config) is (native := getattr(transformers, name)):
        copied = copy.deepcopy(config)
    else:
        fields = config.to_dict()
        del fields["model_type"]
        # Some of vLLM's classes have None for these, which transformers does not take for absent.
        for unset in ("rope_scaling", "auto_map"):
            if fields.get(unset) is None:
                fields.pop(unset, None)
        copied = native(**fields)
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


def is_listed(config: PreTrainedConfig, task: str = "generate") -> bool:
    """Whether the tests cover this architecture for the task, so that it needs no trial."""
    listed = DECODER_TYPES if task == "generate" else POOLING_TYPES
    text = config.get_text_config()
    if config.model_type == WHISPER or vision_type(config):
        return True
    if serves_text_only(config) and config.model_type not in WRAPPER_TYPES:
        return False
    model_type = _ALIASES.get(text.model_type, text.model_type)
    both_ways = getattr(text, "use_bidirectional_attention", None) not in (None, False, "vision")
    is_embedding_gemma = model_type == "gemma3_text" and task != "generate"
    is_rare = getattr(text, "alibi", False) or (both_ways and not is_embedding_gemma)
    return model_type in listed and not is_rare


def serves_text_only(config: PreTrainedConfig) -> bool:
    """Whether the model is multimodal, and only its text model is built."""
    is_wrapper = isinstance(getattr(config, "text_config", None), PreTrainedConfig)
    return is_wrapper and not vision_type(config)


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
        transformers, AUTO_CLASSES_BY_TYPE.get(config.model_type) or AUTO_CLASSES[task]
    )
    try:
        with torch.device("meta"):
            model = auto_class.from_config(config, trust_remote_code=remote)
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
    add_head_modules(model)
    return model


def check_positions(config: PreTrainedConfig, task: str, ctx_len: int) -> None:
    """Raise unless every position up to `ctx_len` would be encoded as the config says."""
    check_rope(meta_model(config, task), ctx_len)
    table_positions(config, ctx_len)


def position_limit(text: PreTrainedConfig) -> int | None:
    """The longest context of a model whose positions are learnt, or whose RoPE is dynamic."""
    ropes = rope_sets(text).values()
    is_limited = not ropes or any(rope["rope_type"] == "dynamic" for rope in ropes)
    return getattr(text, "max_position_embeddings", None) if is_limited else None


def table_positions(config: PreTrainedConfig, ctx_len: int) -> int:
    """How many positions the RoPE tables hold. Most contexts share a value, and so an export."""
    text = text_config(native_config(config))
    trained = getattr(text, "max_position_embeddings", None) or ctx_len
    ropes = list(rope_sets(text).values())
    if ctx_len > (position_limit(text) or ctx_len):
        raise UnsupportedError(
            f"{'Dynamic RoPE scaling is not supported' if ropes else 'Positions are learnt'}: "
            f"set max_model_len to {trained} or less."
        )
    # LongRoPE changes its factors past the original length. As in vLLM, the context decides.
    for rope in ropes:
        original = rope.get("original_max_position_embeddings", trained)
        if rope["rope_type"] == "longrope" and ctx_len <= original:
            return original
    # Llama 4 Scout has 10 million positions, whose tables would take 5 GiB.
    return max(trained if trained <= 2**20 else 2**18, ctx_len)
