"""Bound the images of an encoder that takes any size, so that each fits a compiled shape."""

import importlib.util
import math
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.models.vision_types import VISION_TYPES, EncoderKind, merge_size

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# Attention over an image's patches is dense, so the models' own limit of 16,384 is a poor default.
DEFAULT_IMAGE_TOKENS = 1024
MAX_IMAGE_TOKENS = 4096
_FEWEST_IMAGE_TOKENS = 64
# The values of max_soft_tokens that Gemma 4's processor takes.
_BUDGETS = (70, 140, 280, 560, 1120)


def bound_image_sizes(model: "ModelConfig", config: QaicConfig) -> None:
    """Set the processor's `size`, from the user's settings or else by default."""
    if importlib.util.find_spec("transformers.vision_utils") is None:
        raise UnsupportedError("Images of any size need a newer transformers. Upgrade it.")
    if len(config.vision.height) != len(config.vision.width):
        raise ConfigError("height and width must be lists of the same length.")
    if _kind(model) is EncoderKind.BUDGETED_PATCHES:
        _set_budget(model, config)
    elif _is_bound_by_side(model):
        _bound_side(model, config)
    else:
        _bound_pixels(model, config)


def image_lengths(model: "ModelConfig", config: QaicConfig) -> list[int]:
    """The encoder's buckets, in tokens, once `bound_image_sizes` has run."""
    if _kind(model) is EncoderKind.BUDGETED_PATCHES:
        return [model.hf_config.vision_config.default_output_length]
    side = _token_side(model)
    limit = model.multimodal_config.mm_processor_kwargs["size"]["longest_edge"]
    most = (-(-limit // side)) ** 2 if _is_bound_by_side(model) else limit // _token_pixels(model)
    listed = [
        -(-h * w // side**2) for h, w in zip(config.vision.height, config.vision.width, strict=True)
    ]
    lengths = {length for length in listed or default_image_lengths(most) if length < most}
    return sorted({*lengths, max(1, most)})


def default_image_lengths(most: int) -> list[int]:
    """The encoder's default buckets, in tokens: `most`, halved again and again."""
    return [most >> n for n in range(most.bit_length()) if most >> n >= _FEWEST_IMAGE_TOKENS]


def _kind(model: "ModelConfig") -> EncoderKind:
    return VISION_TYPES[model.hf_config.model_type].encoder


def _is_bound_by_side(model: "ModelConfig") -> bool:
    return _kind(model) is EncoderKind.WHOLE_IMAGE


def _set_budget(model: "ModelConfig", config: QaicConfig) -> None:
    """Put the tokens of an image into the config, where the planner and vLLM both read them."""
    if config.vision.height:
        raise ConfigError("Remove height and width: the processor's max_soft_tokens sets the size.")
    vision = model.hf_config.vision_config
    options = model.multimodal_config.mm_processor_kwargs
    budget = options.get("max_soft_tokens", getattr(vision, "default_output_length", _BUDGETS[2]))
    if budget not in _BUDGETS:
        raise ConfigError(f"max_soft_tokens={budget!r} must be one of {_BUDGETS}.")
    options["max_soft_tokens"] = budget
    vision.default_output_length = budget


def _token_side(model: "ModelConfig") -> int:
    """How many pixels of an image one token covers, along a side."""
    return model.hf_config.vision_config.patch_size * merge_size(model.hf_config)


def _token_pixels(model: "ModelConfig") -> int:
    """How many pixels the processor counts for one token."""
    return _token_side(model) ** 2 * VISION_TYPES[model.hf_config.model_type].pixel_count


def _bound_side(model: "ModelConfig", config: QaicConfig) -> None:
    vision = model.hf_config.vision_config
    side = _token_side(model)
    options = model.multimodal_config.mm_processor_kwargs
    default = min(vision.image_size, math.isqrt(DEFAULT_IMAGE_TOKENS) * side)
    default = max((*config.vision.height, *config.vision.width), default=default)
    longest = (options.get("size") or {}).get("longest_edge", default)
    most = math.isqrt(MAX_IMAGE_TOKENS) * side
    if type(longest) is not int or not 0 < longest <= most:
        raise ConfigError(f"The size's longest_edge={longest!r} must be from 1 to {most} pixels.")
    options["size"] = {"longest_edge": longest}
    # vLLM counts an image's tokens by this, and the encoder has no use for it.
    vision.image_size = longest


def _bound_pixels(model: "ModelConfig", config: QaicConfig) -> None:
    side = _token_side(model)
    area = _token_pixels(model)
    options = model.multimodal_config.mm_processor_kwargs
    pairs = zip(config.vision.height, config.vision.width, strict=True)
    grids = [(max(1, round(h / side)), max(1, round(w / side))) for h, w in pairs]
    if model.runner_type == "pooling" or model.multimodal_config.enable_mm_embeds:
        # Between two engines an image's grid is lost, so it must be one that both know.
        model.qaic_image_grids = grids or [(448 // side, 448 // side)]
    size = options.pop("size", None) or {}
    own_least, own_most = _saved_pixel_limits(model)
    largest = max(map(math.prod, grids), default=0) * area
    largest = largest or min(own_most, DEFAULT_IMAGE_TOKENS * area)
    most = options.pop("max_pixels", size.get("longest_edge", largest))
    smallest = min(own_least, most if type(most) is int else largest)
    if hasattr(model, "qaic_image_grids"):
        smallest = min(smallest, *(math.prod(grid) * area for grid in model.qaic_image_grids))
    least = options.pop("min_pixels", size.get("shortest_edge", smallest))
    are_integers = type(least) is int and type(most) is int
    if not (are_integers and 0 < least <= most <= MAX_IMAGE_TOKENS * area):
        raise ConfigError(
            f"min_pixels={least!r} and max_pixels={most!r} must be whole numbers in that order, "
            f"and at most {MAX_IMAGE_TOKENS * area}."
        )
    options["size"] = {"shortest_edge": least, "longest_edge": most}


def _saved_pixel_limits(model: "ModelConfig") -> tuple[int, int]:
    saved = model.hf_image_processor_config or {}
    area = _token_pixels(model)
    size = saved.get("size") or {}
    return (
        saved.get("min_pixels") or size.get("shortest_edge") or 4 * area,
        saved.get("max_pixels") or size.get("longest_edge") or MAX_IMAGE_TOKENS * area,
    )
