"""What `enable_prompt_embeds` requires of a decoder's program."""

from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.config import QaicConfig
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.models.census import TAKE_EMBEDDINGS
from vllm_qaic.models.vision_types import vision_type
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def prompt_embed_inputs(model: "ModelConfig") -> tuple[tuple[str, int], ...]:
    """The inputs for each token that a text model's program needs. Most need none."""
    if not model.enable_prompt_embeds:
        return ()
    return (names.IMAGE_EMBEDS, model.hf_text_config.hidden_size), (names.IS_IMAGE, 1)


def check_prompt_embeds(model: "ModelConfig") -> None:
    """Refuse `enable_prompt_embeds` for a model that cannot do without token ids."""
    if not model.enable_prompt_embeds:
        return
    config = model.hf_config
    is_known = vision_type(config) or model.hf_text_config.model_type in TAKE_EMBEDDINGS
    # With these, the layers read the token ids too, or the embeddings are of another width.
    text = model.hf_text_config
    per_layer = getattr(text, "hidden_size_per_layer_input", 0)
    is_projected = getattr(text, "word_embed_proj_dim", text.hidden_size) != text.hidden_size
    if model.runner_type != "generate" or not is_known or per_layer or is_projected:
        error = UnsupportedError(
            "Prompt embeddings are for a listed decoder that generates, and that reads its tokens "
            "only to embed them: leave enable_prompt_embeds unset."
        )
        raise with_correction(error, enable_prompt_embeds=None)


def check_program_takes_embeds(model: "ModelConfig", config: QaicConfig, spec: ProgramSpec) -> None:
    """Raise if the engine takes prompt embeddings, and the program in qpc_path does not."""
    if model.enable_prompt_embeds and names.IMAGE_EMBEDS not in dict(spec.token_inputs):
        raise mismatch(config, "enable_prompt_embeds", "no input for them")
