"""The vision-language families, and the inputs that each gives its decoder."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from transformers import PreTrainedConfig

from vllm_qaic.graph import names

# How many patches a side of an image may have.
MAX_GRID_SIDE = 4096
# The frontend sets this attribute on the config of an optional family, to build its encoder too.
WITH_IMAGES = "qaic_with_images"


class EncoderKind(enum.Enum):
    """What an encoder takes, and so what the host does around it."""

    # Square tiles of one size, whose vectors follow one another.
    TILES = enum.auto()
    # The same, but the host joins the tiles' vectors into the rows of the image, as in LLaVA-NeXT.
    JOINED_TILES = enum.auto()
    # An image of any size, which the processor has cut into patches, as in Qwen2-VL.
    PATCHES = enum.auto()
    # An image of any size, which the host cuts into patches, as in Pixtral.
    WHOLE_IMAGE = enum.auto()
    # An image that the processor has scaled to a budget of tokens and cut up, as in Gemma 4.
    BUDGETED_PATCHES = enum.auto()


def tile_side(config: PreTrainedConfig) -> int:
    """The height and width of a tile, in pixels."""
    size = config.vision_config.image_size
    return size if isinstance(size, int) else size[0]


def _patches(config: PreTrainedConfig) -> int:
    return (tile_side(config) // config.vision_config.patch_size) ** 2


def _llava_tokens(config: PreTrainedConfig) -> int:
    has_class_token = config.vision_config.model_type == "clip_vision_model"
    return _patches(config) + has_class_token - (config.vision_feature_select_strategy == "default")


def _idefics_tokens(config: PreTrainedConfig) -> int:
    return _patches(config) // config.scale_factor**2


def _cohere_tokens(config: PreTrainedConfig) -> int:
    return _patches(config) // config.downsample_factor**2


def _llama4_tokens(config: PreTrainedConfig) -> int:
    return round(_patches(config) * config.vision_config.pixel_shuffle_ratio**2)


class VisionType(NamedTuple):
    """What the plugin must know of a family, beyond transformers' code for it."""

    encoder: EncoderKind
    # How many tokens a tile makes.
    tile_tokens: Callable[[PreTrainedConfig], int] | None = None
    # The type of its text model, if that can be served alone. Its images are then optional.
    text_type: str = ""
    # Whether the decoder has M-RoPE, and whether the tokens of a tile attend both ways.
    mrope: bool = False
    lookahead: bool = False
    # Whether vLLM's processor takes videos, and vectors that another engine has made.
    video: bool = False
    embeds: bool = False
    # How a table of learnt positions is stretched over an image, if the encoder has one.
    interpolation: str = ""
    # How many times the processor counts each pixel of an image against its limits.
    pixel_count: int = 1


_TILES = EncoderKind.TILES
_QWEN2 = VisionType(EncoderKind.PATCHES, mrope=True, video=True, embeds=True)
_QWEN3 = _QWEN2._replace(interpolation="bilinear")
_GLM = VisionType(EncoderKind.PATCHES, mrope=True, interpolation="bicubic", pixel_count=2)

# Each has a row in tests/models/vision.py. Of any other such model, only the text part is served.
VISION_TYPES = {
    "idefics3": VisionType(_TILES, _idefics_tokens),
    "smolvlm": VisionType(_TILES, _idefics_tokens, "llama", video=True),
    "llava": VisionType(_TILES, _llava_tokens, embeds=True),
    "gemma3": VisionType(_TILES, lambda config: config.mm_tokens_per_image, lookahead=True),
    "internvl": VisionType(_TILES, lambda config: config.image_seq_length, "qwen2"),
    "cohere2_vision": VisionType(_TILES, _cohere_tokens, "cohere2"),
    "llama4": VisionType(_TILES, _llama4_tokens, "llama4_text"),
    "llava_next": VisionType(EncoderKind.JOINED_TILES, _llava_tokens, "llama"),
    "llava_onevision": VisionType(EncoderKind.JOINED_TILES, _llava_tokens, "qwen2"),
    "mistral3": VisionType(EncoderKind.WHOLE_IMAGE, text_type="mistral"),
    "gemma4": VisionType(EncoderKind.BUDGETED_PATCHES, text_type="gemma4_text"),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3._replace(text_type="qwen3_5_text"),
    "qwen3_5_moe": _QWEN3._replace(text_type="qwen3_5_moe_text"),
    "exaone4_5": VisionType(EncoderKind.PATCHES, text_type="exaone4"),
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm_ocr": _GLM._replace(interpolation=""),
}


def vision_type(config: PreTrainedConfig) -> VisionType | None:
    """The model's row, or None unless it is built with its image encoder."""
    row = VISION_TYPES.get(config.model_type)
    return row if row and (not row.text_type or getattr(config, WITH_IMAGES, False)) else None


def merge_size(config: PreTrainedConfig) -> int:
    """How many patches along a side become one token, in an encoder for images of any size."""
    vision = config.vision_config
    own = getattr(vision, "spatial_merge_size", None) or getattr(
        vision, "pooling_kernel_size", None
    )
    return own or config.spatial_merge_size


def looks_ahead_only_in_windows(config: PreTrainedConfig) -> bool:
    """Whether an image's tokens attend both ways in the sliding layers, and in no others."""
    return getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"


def token_inputs(config: PreTrainedConfig) -> dict[str, int]:
    """The decoder's inputs for each token beside its id and position, with their widths."""
    if (row := vision_type(config)) is None:
        return {}
    # Qwen3-VL adds further features to its first layers. Qwen3.5 has the field, and no use for it.
    has_deepstack = config.model_type.startswith("qwen3_vl")
    layers = 1 + (len(config.vision_config.deepstack_visual_indexes) if has_deepstack else 0)
    inputs = {names.IMAGE_EMBEDS: layers * config.get_text_config().hidden_size, names.IS_IMAGE: 1}
    if row.mrope:
        inputs[names.ROPE_OFFSETS] = 3
    looks_ahead = row.lookahead or looks_ahead_only_in_windows(config)
    return inputs | ({names.LOOKAHEAD: 1} if looks_ahead else {})
