"""The text model within a multimodal checkpoint whose encoders the plugin does not run."""

import re

from transformers import PreTrainedConfig

# transformers has moved a wrapper's language model more than once.
_LANGUAGE_MODEL = re.compile(r"(?:model\.|language_model\.|text_model\.)+")
ENCODER_PARTS = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector"
    r"|connector|image_newline)\b"
)


def text_part(config: PreTrainedConfig) -> PreTrainedConfig:
    """The wrapper's text config, changed in place to stand alone."""
    text = config.get_text_config()
    if getattr(config, "tie_word_embeddings", False):
        # A head that the checkpoint does hold is used all the same.
        text.tie_word_embeddings = True
    return text


def text_name(name: str) -> str | None:
    """Rename a multimodal model's tensor or module for its text model. An encoder's gives None."""
    if ENCODER_PARTS.match(name):
        return None
    if not (prefix := _LANGUAGE_MODEL.match(name)):
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"
