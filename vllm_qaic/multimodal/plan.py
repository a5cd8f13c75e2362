"""Plan the encoder of a model that takes images or speech."""

import dataclasses
import importlib.util
import json
import math
from typing import TYPE_CHECKING, Any

import torch

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Backend, EncoderSpec
from vllm_qaic.batching.buckets import check_shape_count
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.vision_types import PATCHED_TYPES, VISION_TYPES, token_inputs
from vllm_qaic.multimodal.batchers import (
    FixedSizeBatcher,
    PatchBatcher,
    speech_batcher,
    tile_batcher,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

MULTIMODAL_KEYS = """height width processor_kwargs skip_vision skip_lang encoder_ctx_len
    encoder_device_group"""
DEFAULT_IMAGES = 32
# Attention over an image's patches is dense, so the models' own limit of 16,384 is a poor default.
DEFAULT_IMAGE_TOKENS = 1024
MAX_IMAGE_TOKENS = 4096
_FEWEST_IMAGE_TOKENS = 64
# A step must have room for a whole clip, and is better with several.
_SPEECH_TOKENS_IN_A_STEP = 8192


@dataclasses.dataclass(frozen=True)
class EncoderPlan:
    """The image or speech encoder's program: what to compile, and for which back end."""

    config: QaicConfig
    backend: Backend
    spec: EncoderSpec


@dataclasses.dataclass(frozen=True)
class MultimodalPlan:
    """How an engine takes images or speech: its encoder, and what the decoder gets from it."""

    batcher: FixedSizeBatcher | PatchBatcher
    # None if the engine takes only vectors that were made elsewhere.
    encoder: EncoderPlan | None
    # The decoder's further inputs for each token, with their widths.
    token_inputs: dict[str, int]
    is_encoder_decoder: bool
    # How many patches along a side become one token.
    merge: int


def fill_multimodal_defaults(args: "EngineArgs", model: "ModelConfig", config: QaicConfig) -> None:
    """Adjust vLLM's multimodal settings to a compiled encoder, before it builds its processor.

    A model whose encoder is not supported is served for text only.
    """
    multimodal = model.multimodal_config
    hf_config = model.hf_config
    if hf_config.model_type not in (*VISION_TYPES, WHISPER):
        if given := config.given(MULTIMODAL_KEYS):
            raise ConfigError(f"{given[0]} is for models that take images or speech. Remove it.")
        if model.is_encoder_decoder or (multimodal and multimodal.enable_mm_embeds):
            raise UnsupportedError(f"The encoder of {hf_config.model_type} is not supported.")
        if multimodal:
            multimodal.language_model_only = True
        return
    speculation = args.speculative_config or {}
    if (args.spec_model or speculation.get("model")) not in (None, "ngram"):
        raise UnsupportedError(
            f"For {hf_config.model_type}, vllm-qaic does not support a draft model."
        )
    # vLLM rounds pixels to this type, and leaves their scaling to its own model if it may.
    model.dtype = torch.float32
    multimodal.mm_device_do_normalize = False
    # An item that this cache has seen would reach the frontend with nothing to check.
    multimodal.mm_processor_cache_gb = 0
    overrides = json.loads(config.processor_kwargs)
    multimodal.mm_processor_kwargs = (multimodal.mm_processor_kwargs or {}) | overrides
    if config.skip_vision and hf_config.model_type != WHISPER:
        multimodal.limit_per_prompt["image"].count = 0
    if hf_config.model_type == WHISPER:
        args.max_num_batched_tokens = args.max_num_batched_tokens or _SPEECH_TOKENS_IN_A_STEP
        args.enable_prefix_caching = False
    if hf_config.model_type in PATCHED_TYPES:
        _bound_image_sizes(model, config)


def with_multimodal_limits(limits: dict[str, Any]) -> dict[str, Any]:
    """`limit_mm_per_prompt` with the plugin's defaults filled in. Video is refused."""
    video = limits.get("video", 0)
    videos = video.get("count", 1) if isinstance(video, dict) else video
    if videos:
        raise UnsupportedError(
            "vllm-qaic does not support video: set its limit_mm_per_prompt to 0."
        )
    return {"image": DEFAULT_IMAGES, "video": 0} | limits


def _token_side(model: "ModelConfig") -> int:
    """How many pixels of an image one token covers, along a side."""
    vision = model.hf_config.vision_config
    return vision.patch_size * vision.spatial_merge_size


def _bound_image_sizes(model: "ModelConfig", config: QaicConfig) -> None:
    """Set the processor's least and most pixels, so that every image fits a compiled shape."""
    if importlib.util.find_spec("transformers.vision_utils") is None:
        raise UnsupportedError("Qwen's vision models need a newer transformers. Upgrade it.")
    if len(config.height) != len(config.width):
        raise ConfigError("height and width must be lists of the same length.")
    side = _token_side(model)
    options = model.multimodal_config.mm_processor_kwargs
    pairs = zip(config.height, config.width, strict=True)
    grids = [(max(1, round(h / side)), max(1, round(w / side))) for h, w in pairs]
    if model.runner_type == "pooling" or model.multimodal_config.enable_mm_embeds:
        # Between two engines an image's grid is lost, so it must be one that both know.
        model.qaic_image_grids = grids or [(448 // side, 448 // side)]
    size = options.pop("size", None) or {}
    own_least, own_most = _saved_pixel_limits(model)
    largest = max(map(math.prod, grids), default=0) * side**2
    largest = largest or min(own_most, DEFAULT_IMAGE_TOKENS * side**2)
    most = options.pop("max_pixels", size.get("longest_edge", largest))
    smallest = min(own_least, most if type(most) is int else largest)
    if hasattr(model, "qaic_image_grids"):
        smallest = min(smallest, *(math.prod(grid) * side**2 for grid in model.qaic_image_grids))
    least = options.pop("min_pixels", size.get("shortest_edge", smallest))
    are_integers = type(least) is int and type(most) is int
    if not (are_integers and 0 < least <= most <= MAX_IMAGE_TOKENS * side**2):
        raise ConfigError(
            f"min_pixels={least!r} and max_pixels={most!r} must be whole numbers in that order, "
            f"and at most {MAX_IMAGE_TOKENS * side**2}."
        )
    options["size"] = {"shortest_edge": least, "longest_edge": most}


def _saved_pixel_limits(model: "ModelConfig") -> tuple[int, int]:
    saved = model.hf_image_processor_config or {}
    area = _token_side(model) ** 2
    size = saved.get("size") or {}
    return (
        saved.get("min_pixels") or size.get("shortest_edge") or 4 * area,
        saved.get("max_pixels") or size.get("longest_edge") or MAX_IMAGE_TOKENS * area,
    )


def plan_multimodal(
    vllm_config: "VllmConfig", config: QaicConfig, decoder: Backend | None
) -> MultimodalPlan | None:
    """Plan the encoder, or return None for a model that takes only text.

    `decoder` is the decoder's back end, whose chips the encoder may share. It is None in an engine
    that only encodes.
    """
    model = vllm_config.model_config
    kind = model.hf_config.model_type
    multimodal = model.multimodal_config
    if kind not in (*VISION_TYPES, WHISPER):
        return None
    _refuse_unsupported(vllm_config, config, decoder)
    batcher = _choose_batcher(model, config)
    encoder = None
    if multimodal.get_limit_per_prompt("audio" if kind == WHISPER else "image"):
        own = _encoder_config(config) if decoder else dataclasses.replace(config, mxfp6=False)
        encoder = EncoderPlan(own, select_backend(own), EncoderSpec("encode", batcher.shapes()))
        try:
            if decoder:
                decoder.share_with(encoder.backend)
        except ConfigError:
            # The vendor's language engine takes every core, and only vectors.
            if not multimodal.enable_mm_embeds:
                raise
            encoder = None
    if encoder:
        check_shape_count(len(encoder.spec.shapes), "height and width")
    merge = batcher.vision.spatial_merge_size if isinstance(batcher, PatchBatcher) else 1
    return MultimodalPlan(batcher, encoder, token_inputs(model.hf_config), kind == WHISPER, merge)


def why_no_prefix_caching(vllm_config: "VllmConfig") -> str | None:
    """The start-up note, if a multimodal engine with these settings must not cache prefixes."""
    # vLLM can then report a hit that was never computed, and withhold the image that it covers.
    if vllm_config.scheduler_config.policy == "priority":
        return "prefix caching is off: with images it needs the scheduling policy fcfs"
    return None


def _refuse_unsupported(
    vllm_config: "VllmConfig", config: QaicConfig, decoder: Backend | None
) -> None:
    model = vllm_config.model_config
    kind = model.hf_config.model_type
    for feature, asked in {
        "enable_lora": vllm_config.lora_config and (kind == WHISPER or not decoder),
        "runner='pooling'": kind == WHISPER and not decoder,
        "an SDK before 1.22": kind == WHISPER and decoder and not decoder.can_transfer,
        "enable_mm_embeds": model.multimodal_config.enable_mm_embeds
        and kind not in ("llava", *PATCHED_TYPES),
        "skip_vision": config.skip_vision and kind == WHISPER,
        "encoder_ctx_len": config.encoder_ctx_len and kind in PATCHED_TYPES,
        "skip_lang in an engine that generates": config.skip_lang and decoder,
        "skip_vision with runner='pooling'": config.skip_vision and not decoder,
    }.items():
        if asked:
            raise UnsupportedError(f"For {kind}, vllm-qaic does not support {feature}.")


def _choose_batcher(model: "ModelConfig", config: QaicConfig) -> FixedSizeBatcher | PatchBatcher:
    hf_config = model.hf_config
    if hf_config.model_type in PATCHED_TYPES:
        area = _token_side(model) ** 2
        most = model.multimodal_config.mm_processor_kwargs["size"]["longest_edge"] // area
        listed = [-(-h * w // area) for h, w in zip(config.height, config.width, strict=True)]
        lengths = {length for length in listed or default_image_lengths(most) if length < most}
        return PatchBatcher(hf_config.vision_config, sorted({*lengths, max(1, most)}))
    batcher = (
        speech_batcher(hf_config) if hf_config.model_type == WHISPER else tile_batcher(hf_config)
    )
    if {*config.height, *config.width} - {batcher.piece[-1]}:
        raise ConfigError(
            f"The encoder's size is fixed at {batcher.piece}: remove height and width."
        )
    if config.encoder_ctx_len not in (None, batcher.tokens_per_piece):
        raise ConfigError(f"encoder_ctx_len is fixed at {batcher.tokens_per_piece}. Remove it.")
    return batcher


def default_image_lengths(most: int) -> list[int]:
    """The encoder's default buckets, in tokens: `most`, halved again and again."""
    return [most >> n for n in range(most.bit_length()) if most >> n >= _FEWEST_IMAGE_TOKENS]


def _encoder_config(config: QaicConfig) -> QaicConfig:
    """The encoder's settings: the decoder's, less its number formats, chips and compiler files."""
    group = config.encoder_device_group
    compiler = dataclasses.replace(
        config.compiler,
        num_cores=None,
        stages=1,
        node_precision_info=None,
        mdp_load_partition_config=None,
    )
    return dataclasses.replace(
        config,
        mxfp6=False,
        mxint8_kv=False,
        qpc_path=None,
        device_group=group,
        num_devices=max(1, len(group) // config.replicas) if group else None,
        compiler=compiler,
    )
