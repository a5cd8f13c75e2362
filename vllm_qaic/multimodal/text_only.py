"""Decide whether a model whose text part can stand alone also takes images.

It does wherever it can. Otherwise the engine starts all the same, for text, and says why.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.models.architectures import is_listed
from vllm_qaic.models.vision_types import VISION_TYPES, WITH_IMAGES, vision_type

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

MULTIMODAL_KEYS = """height width processor_kwargs skip_vision skip_lang encoder_ctx_len
    encoder_device_group"""


def asked_limit(model: "ModelConfig", modality: str) -> int | None:
    """The modality's entry in `limit_mm_per_prompt`, if it has one."""
    given = model.multimodal_config.limit_per_prompt.get(modality)
    return None if given is None else given.count


def needs_images(model: "ModelConfig", config: QaicConfig) -> bool:
    """Whether a setting would make no sense in an engine for text alone."""
    return bool(config.given(MULTIMODAL_KEYS) or model.multimodal_config.enable_mm_embeds)


def wants_images(model: "ModelConfig", config: QaicConfig) -> bool:
    """Whether the settings leave the images of an optional family switched on."""
    if model.multimodal_config is None:
        return False
    if needs_images(model, config):
        return True
    # A pooling engine embeds texts.
    if model.multimodal_config.language_model_only or model.runner_type != "generate":
        return False
    return asked_limit(model, "image") != 0 or bool(asked_limit(model, "video"))


def check_optional_images(model: "ModelConfig", config: QaicConfig, has_lora: bool) -> None:
    """Raise an UnsupportedError that says why an optional family cannot take images, if so."""
    text = model.hf_config.get_text_config()
    asked = asked_limit(model, "image") or asked_limit(model, "video")
    if model.skip_tokenizer_init:
        raise UnsupportedError("Images need the tokenizer: remove skip_tokenizer_init.")
    if has_lora and not (asked or needs_images(model, config)):
        raise UnsupportedError(
            "With images, an adapter that also adapts the encoder would be refused. To have "
            "images with enable_lora, set limit_mm_per_prompt."
        )
    if text.model_type != VISION_TYPES[model.hf_config.model_type].text_type and not is_listed(
        text
    ):
        raise UnsupportedError(f"Images are not supported with a {text.model_type} text model.")
    if not model.hf_image_processor_config:
        raise UnsupportedError("The checkpoint has no config for an image processor.")


def serve_text_only(model: "ModelConfig") -> None:
    """Leave the model's encoders out, so that vLLM refuses any image."""
    vars(model.hf_config).pop(WITH_IMAGES, None)
    if model.multimodal_config:
        model.multimodal_config.language_model_only = True


def note_text_only(model: "ModelConfig", reason: Exception) -> None:
    """Tell the user why the engine takes no images."""
    logger.warning("%s is served for text only. %s", model.hf_config.model_type, reason)


def plan_with_text_fallback(vllm_config: "VllmConfig", plan: Callable[[], None]) -> None:
    """Have `plan` attach the plan. If that fails and images are optional, try without them."""
    model = vllm_config.model_config
    row = vision_type(model.hf_config)
    if row is None or not row.text_type or needs_images(model, model.qaic_settings):
        plan()
        return
    try:
        _try_processor(model)
        plan()
        if names.IMAGE_EMBEDS not in dict(vllm_config.qaic_plan.spec.token_inputs):
            raise UnsupportedError("The program in qpc_path takes no images.")
        return
    except ConfigError as error:
        reason: Exception = error
    except CheckpointError as error:
        parallel = vllm_config.parallel_config
        is_spread = parallel.data_parallel_size_local != parallel.data_parallel_size
        if parallel._api_process_count > 1 or is_spread:
            # A frontend that reads no weights would go on taking images.
            raise CheckpointError(f"{error} For text alone, set language_model_only.") from error
        reason = error
    serve_text_only(model)
    plan()
    note_text_only(model, reason)


def _try_processor(model: "ModelConfig") -> None:
    """Raise an UnsupportedError unless vLLM's processor takes an image."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.utils.torch_utils import set_default_torch_num_threads

    try:
        # OpenMP hangs in a forked process whose parent has used it.
        with set_default_torch_num_threads(1):
            MULTIMODAL_REGISTRY.get_dummy_mm_inputs(
                model, mm_counts={"image" if asked_limit(model, "image") else "video": 1}
            )
    # A missing package, file or token each has an error of its own.
    except Exception as error:
        raise UnsupportedError(
            f"vLLM's processor for it fails: {error.__cause__ or error!r}"
        ) from error
