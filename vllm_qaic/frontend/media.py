"""Fit vLLM's settings for images and speech to a compiled encoder, and read them."""

import json
import logging
from typing import TYPE_CHECKING

import torch

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.tables import Scope, given
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.features.multimodal.speech_config import read_speech_config
from vllm_qaic.frontend import text_only
from vllm_qaic.frontend.image_sizes import bound_image_sizes, image_lengths
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.info import EncoderInfo
from vllm_qaic.models.vision_types import VISION_TYPES, WITH_IMAGES
from vllm_qaic.planner.settings import MediaSettings

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

DEFAULT_IMAGES = 32
DEFAULT_VIDEOS = 1
# A step must have room for a whole clip, and is better with several.
_SPEECH_TOKENS_IN_A_STEP = 8192


def read_media(model: "ModelConfig", config: QaicConfig, encoder: EncoderInfo) -> MediaSettings:
    """What the engine takes, once `fill_multimodal_defaults` has run."""
    multimodal = model.multimodal_config
    kinds = ("audio",) if encoder.is_speech else ("image", "video")
    return MediaSettings(
        tuple(filter(multimodal.get_limit_per_prompt, kinds)),
        () if encoder.piece else tuple(image_lengths(model, config)),
        multimodal.enable_mm_embeds,
    )


def fill_multimodal_defaults(args: "EngineArgs", model: "ModelConfig", config: QaicConfig) -> None:
    """Adjust vLLM's multimodal settings to a compiled encoder, before it builds its processor.

    A model whose encoder is not supported is served for text only.
    """
    kind = model.hf_config.model_type
    row = VISION_TYPES.get(kind)
    if row is None and kind != WHISPER:
        _refuse_multimodal_settings(model, config)
        text_only.serve_text_only(model)
    elif row is None or not row.text_type:
        _fill_limits(model, config)
        _fill_encoder_defaults(args, model, config)
    elif not text_only.wants_images(model, config):
        text_only.serve_text_only(model)
    elif reason := text_only.why_text_only(model, config):
        asked = (text_only.asked_limit(model, modality) for modality in ("image", "video"))
        if any(asked) or text_only.needs_images(model, config):
            raise UnsupportedError(f"This {kind} engine cannot take images. {reason}")
        logger.warning("%s is served for text only. %s", kind, reason)
        text_only.serve_text_only(model)
    else:
        _fill_limits(model, config)
        with text_only.offering_text_only(model, config):
            if not model.hf_image_processor_config:
                raise CheckpointError(f"{model.model} has no config for an image processor.")
            _fill_encoder_defaults(args, model, config)
        setattr(model.hf_config, WITH_IMAGES, True)


def _refuse_multimodal_settings(model: "ModelConfig", config: QaicConfig) -> None:
    multimodal = model.multimodal_config
    if keys := [*given(config, Scope.MEDIA)]:
        raise ConfigError(f"{keys[0]} is for models that take images or speech. Remove it.")
    if model.is_encoder_decoder or (multimodal and multimodal.enable_mm_embeds):
        raise UnsupportedError(f"The encoder of {model.hf_config.model_type} is not supported.")
    if multimodal is None:
        return
    kind = model.hf_config.model_type
    for modality in ("image", "video", "audio"):
        if text_only.asked_limit(model, modality):
            raise UnsupportedError(
                f"The encoder of {kind} is not implemented: set the limit_mm_per_prompt of "
                f"{modality} to 0."
            )
    if not multimodal.language_model_only:
        logger.warning("%s is served for text only. Its encoder is not implemented.", kind)


def _fill_encoder_defaults(args: "EngineArgs", model: "ModelConfig", config: QaicConfig) -> None:
    multimodal = model.multimodal_config
    kind = model.hf_config.model_type
    # vLLM rounds pixels to this type, and leaves their scaling to its own model if it may.
    model.dtype = torch.float32
    multimodal.mm_device_do_normalize = False
    # An item that this cache has seen would reach the frontend with nothing to check.
    multimodal.mm_processor_cache_gb = 0
    overrides = json.loads(config.vision.processor_kwargs)
    multimodal.mm_processor_kwargs = (multimodal.mm_processor_kwargs or {}) | overrides
    if kind == WHISPER:
        args.max_num_batched_tokens = args.max_num_batched_tokens or _SPEECH_TOKENS_IN_A_STEP
        model.qaic_speech = read_speech_config(model)
    elif not VISION_TYPES[kind].tile_tokens:
        bound_image_sizes(model, config)


def _fill_limits(model: "ModelConfig", config: QaicConfig) -> None:
    """Fill in how many images and videos a prompt may hold."""
    from vllm.config.multimodal import AudioDummyOptions, ImageDummyOptions, VideoDummyOptions

    row = VISION_TYPES.get(model.hf_config.model_type)
    limits = model.multimodal_config.limit_per_prompt
    takes_video = (
        row and row.video and model.runner_type == "generate" and not config.vision.skip_vision
    )
    if text_only.asked_limit(model, "video") and not takes_video:
        raise _no_video(model)
    images = limits.setdefault("image", ImageDummyOptions(count=DEFAULT_IMAGES))
    if config.vision.skip_vision and row:
        images.count = 0
    videos = DEFAULT_VIDEOS if takes_video and images.count else 0
    limits.setdefault("video", VideoDummyOptions(count=videos))
    has_audio = getattr(model.hf_config, "audio_config", None)
    if has_audio and limits.setdefault("audio", AudioDummyOptions(count=0)).count:
        raise UnsupportedError("Only Whisper takes audio: set its limit_mm_per_prompt to 0.")


def _no_video(model: "ModelConfig") -> UnsupportedError:
    return UnsupportedError(
        f"This {model.hf_config.model_type} engine cannot take video: set its limit_mm_per_prompt "
        "to 0. Video needs a Qwen or SmolVLM2 model that generates, with its encoder."
    )
