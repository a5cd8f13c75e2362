"""Plan the encoder of a model that takes images or speech."""

import dataclasses
import json
import logging
from typing import TYPE_CHECKING

import torch

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import Backend, EncoderSpec
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.features.multimodal.batchers import (
    Batcher,
    BudgetedBatcher,
    PatchBatcher,
    WholeImageBatcher,
    speech_batcher,
    tile_batcher,
)
from vllm_qaic.features.multimodal.layout import MRope
from vllm_qaic.features.multimodal.speech_config import read_speech_config
from vllm_qaic.frontend import text_only
from vllm_qaic.frontend.image_sizes import bound_image_sizes, image_lengths
from vllm_qaic.models.architectures import WHISPER, table_positions
from vllm_qaic.models.vision_types import (
    VISION_TYPES,
    WITH_IMAGES,
    EncoderKind,
    token_inputs,
    vision_type,
)
from vllm_qaic.planner.shapes import check_shape_count
from vllm_qaic.program.description import ENCODER, describe, program_within
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")

DEFAULT_IMAGES = 32
DEFAULT_VIDEOS = 1
_ANY_SIZE = {
    EncoderKind.PATCHES: PatchBatcher,
    EncoderKind.WHOLE_IMAGE: WholeImageBatcher,
    EncoderKind.BUDGETED_PATCHES: BudgetedBatcher,
}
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

    batcher: Batcher
    # None if the engine takes only vectors that were made elsewhere.
    encoder: EncoderPlan | None
    # The decoder's further inputs for each token, with their widths.
    token_inputs: dict[str, int]
    is_encoder_decoder: bool
    # How many patches along a side become one token.
    merge: int
    # None unless the decoder has M-RoPE.
    mrope: MRope | None
    # What vLLM calls each kind of item that the engine takes.
    modalities: tuple[str, ...]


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
    if given := config.given(text_only.MULTIMODAL_KEYS):
        raise ConfigError(f"{given[0]} is for models that take images or speech. Remove it.")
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
    speculation = args.speculative_config or {}
    has_head = (args.spec_method or speculation.get("method")) in ("eagle", "eagle3")
    has_model = (args.spec_model or speculation.get("model")) not in (None, "ngram")
    if has_model and (kind == WHISPER or not has_head):
        raise UnsupportedError(f"With the encoder of {kind}, a draft model is not supported.")
    # vLLM rounds pixels to this type, and leaves their scaling to its own model if it may.
    model.dtype = torch.float32
    multimodal.mm_device_do_normalize = False
    # An item that this cache has seen would reach the frontend with nothing to check.
    multimodal.mm_processor_cache_gb = 0
    overrides = json.loads(config.processor_kwargs)
    multimodal.mm_processor_kwargs = (multimodal.mm_processor_kwargs or {}) | overrides
    if kind == WHISPER:
        args.max_num_batched_tokens = args.max_num_batched_tokens or _SPEECH_TOKENS_IN_A_STEP
        args.enable_prefix_caching = False
        model.qaic_speech = read_speech_config(model)
    elif not VISION_TYPES[kind].tile_tokens:
        bound_image_sizes(model, config)


def _fill_limits(model: "ModelConfig", config: QaicConfig) -> None:
    """Fill in how many images and videos a prompt may hold."""
    from vllm.config.multimodal import AudioDummyOptions, ImageDummyOptions, VideoDummyOptions

    row = VISION_TYPES.get(model.hf_config.model_type)
    limits = model.multimodal_config.limit_per_prompt
    takes_video = row and row.video and model.runner_type == "generate" and not config.skip_vision
    if text_only.asked_limit(model, "video") and not takes_video:
        raise _no_video(model)
    images = limits.setdefault("image", ImageDummyOptions(count=DEFAULT_IMAGES))
    if config.skip_vision and row:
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


def make_room_for_videos(vllm_config: "VllmConfig") -> None:
    """Let vLLM's encoder cache hold any video that fits the context. It counts on a short one."""
    plan = vllm_config.qaic_plan
    scheduler = vllm_config.scheduler_config
    if plan.multimodal and "video" in plan.multimodal.modalities:
        for name in ("encoder_cache_size", "max_num_encoder_input_tokens"):
            setattr(scheduler, name, max(getattr(scheduler, name), plan.max_model_len))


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
    row = vision_type(model.hf_config)
    if row is None and kind != WHISPER:
        return None
    _refuse_unsupported(vllm_config, config, decoder)
    batcher = _choose_batcher(model, config)
    encoder = None
    videos = ("video",) if multimodal.get_limit_per_prompt("video") else ()
    modalities = ("image", *videos) if row else ("audio",)
    if any(map(multimodal.get_limit_per_prompt, modalities)):
        if config.backend == "timed":
            raise UnsupportedError(
                "VLLM_QAIC_BACKEND=timed does not support an encoder of images or speech."
            )
        own = _encoder_config(config) if decoder else _lone_encoder_config(config)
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
        _check_precompiled(model, encoder)
    merge = batcher.merge if isinstance(batcher, PatchBatcher) else 1
    mrope = None
    if row and row.mrope:
        rate = getattr(model.hf_config.vision_config, "tokens_per_second", 0)
        mrope = MRope(merge, rate, table_positions(model.hf_config, 1))
    inputs = token_inputs(model.hf_config)
    return MultimodalPlan(batcher, encoder, inputs, kind == WHISPER, merge, mrope, modalities)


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
    row = vision_type(model.hf_config)
    for feature, asked in {
        "enable_lora": vllm_config.lora_config and (kind == WHISPER or not decoder),
        "runner='pooling'": kind == WHISPER and not decoder,
        "an SDK before 1.22": kind == WHISPER and decoder and not decoder.can_transfer,
        "enable_mm_embeds": model.multimodal_config.enable_mm_embeds and not (row and row.embeds),
        "skip_vision": config.skip_vision and kind == WHISPER,
        "encoder_ctx_len": config.encoder_ctx_len and row and not row.tile_tokens,
        "skip_lang in an engine that generates": config.skip_lang and decoder,
        "skip_vision with runner='pooling'": config.skip_vision and not decoder,
    }.items():
        if asked:
            raise UnsupportedError(f"For {kind}, vllm-qaic does not support {feature}.")


def _choose_batcher(model: "ModelConfig", config: QaicConfig) -> Batcher:
    hf_config = model.hf_config
    row = vision_type(hf_config)
    if row and not row.tile_tokens:
        return _ANY_SIZE[row.encoder](hf_config, image_lengths(model, config))
    batcher = tile_batcher(hf_config) if row else speech_batcher(hf_config)
    if {*config.height, *config.width} - {batcher.piece[-1]}:
        raise ConfigError(
            f"The encoder's size is fixed at {batcher.piece}: remove height and width."
        )
    if config.encoder_ctx_len not in (None, batcher.tokens_per_piece):
        raise ConfigError(f"encoder_ctx_len is fixed at {batcher.tokens_per_piece}. Remove it.")
    return batcher


def _check_precompiled(model: "ModelConfig", encoder: EncoderPlan) -> None:
    if folder := encoder.config.qpc_path:
        description = describe(folder, encoder.backend)
        if description.spec.task != encoder.spec.task:
            raise mismatch(encoder.config, "an encoder", f"the task {description.spec.task}")
        description.require_fit(folder, encoder.backend, model.hf_config)
        if description.spec != encoder.spec:
            raise mismatch(encoder.config, "these sizes of image", "other sizes")


def _lone_encoder_config(config: QaicConfig) -> QaicConfig:
    """The settings of an engine whose one program is the encoder."""
    return dataclasses.replace(
        config,
        mxfp6=False,
        qpc_path=program_within(config.qpc_path, ENCODER) or config.qpc_path,
        compiler=dataclasses.replace(config.compiler, program=ENCODER),
    )


def _encoder_config(config: QaicConfig) -> QaicConfig:
    """The encoder's settings: the decoder's, less its number formats, chips and compiler files."""
    group = config.encoder_device_group
    compiler = dataclasses.replace(
        config.compiler.for_program(ENCODER, config.compiler),
        num_cores=None,
        stages=1,
        mdp_load_partition_config=None,
    )
    return dataclasses.replace(
        config,
        mxfp6=False,
        mxint8_kv=False,
        qpc_path=program_within(config.qpc_path, ENCODER),
        device_group=group,
        num_devices=max(1, len(group) // config.replicas) if group else None,
        compiler=compiler,
    )
