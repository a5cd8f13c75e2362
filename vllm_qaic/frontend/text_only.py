"""Decide whether a model whose text part can stand alone also takes images.

It does unless the user asks for text alone, or its images are not implemented. Anything else that
stands in their way is an error.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vllm_qaic.backends import select_backend
from vllm_qaic.compat import process_dummy_item
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.corrections import correction_of
from vllm_qaic.config.schema import Purpose
from vllm_qaic.config.tables import Scope, given
from vllm_qaic.errors import CheckpointError, ConfigError
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.models.architectures import is_listed
from vllm_qaic.models.vision_types import VISION_TYPES, WITH_IMAGES, token_inputs, vision_type
from vllm_qaic.program.description import describe

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def asked_limit(model: "ModelConfig", modality: str) -> int | None:
    """The modality's entry in `limit_mm_per_prompt`, if it has one."""
    limit = model.multimodal_config.limit_per_prompt.get(modality)
    return None if limit is None else limit.count


def needs_images(model: "ModelConfig", config: QaicConfig) -> bool:
    """Whether a setting would make no sense in an engine for text alone."""
    return bool(given(config, Scope.MEDIA) or model.multimodal_config.enable_mm_embeds)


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


def why_text_only(model: "ModelConfig", config: QaicConfig) -> str | None:
    """Why an optional family can have no images: they are not implemented, or a setting says so."""
    text = model.hf_config.get_text_config()
    if model.skip_tokenizer_init:
        return "Images need the tokenizer, and skip_tokenizer_init is set."
    is_usual = text.model_type == VISION_TYPES[model.hf_config.model_type].text_type
    if not (is_usual or is_listed(text)):
        return f"Images are not implemented with a {text.model_type} text model."
    if config.program.purpose is Purpose.SIZING and not model.hf_image_processor_config:
        return "To plan its images too, add the config of its image processor."
    if folder := config.program.qpc_path:
        spec = describe(folder, select_backend(config)).spec
        with_images = copy.copy(model.hf_config)
        setattr(with_images, WITH_IMAGES, True)
        needed = token_inputs(with_images)
        if type(spec) is ProgramSpec and not all(map(spec.input, needed)):
            return f"The program in {folder} was compiled without images."
    return None


def serve_text_only(model: "ModelConfig") -> None:
    """Leave the model's encoders out, so that vLLM refuses any image."""
    vars(model.hf_config).pop(WITH_IMAGES, None)
    if model.multimodal_config:
        model.multimodal_config.language_model_only = True


@contextlib.contextmanager
def offering_text_only(model: "ModelConfig", config: QaicConfig) -> Iterator[None]:
    """Add `language_model_only` as a remedy to an error about images, if the family allows it."""
    try:
        yield
    except (ConfigError, CheckpointError) as error:
        row = VISION_TYPES.get(model.hf_config.model_type)
        if row and row.text_type and not (needs_images(model, config) or correction_of(error)):
            error.args = (f"{error} For text alone, set language_model_only.",)
        raise


def check_processor(model: "ModelConfig") -> None:
    """Raise a CheckpointError unless vLLM's processor takes an optional family's images."""
    from vllm.utils.torch_utils import set_default_torch_num_threads

    row = vision_type(model.hf_config)
    modalities = [name for name in ("image", "video") if row and asked_limit(model, name)]
    if not (row and row.text_type and modalities):
        return
    try:
        # OpenMP hangs in a forked process whose parent has used it.
        with set_default_torch_num_threads(1):
            process_dummy_item(model, modalities[0])
    except Exception as error:  # A missing package, file or token each has an error of its own.
        raise CheckpointError(
            f"vLLM's processor for the images of {model.model} fails: {error.__cause__ or error!r}."
        ) from error
