"""What images or speech require of the decoder's program."""

import dataclasses
from typing import NamedTuple

from transformers import PreTrainedConfig

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.models.vision_types import token_inputs
from vllm_qaic.planner.shapes import DEFAULT_CHUNK

# Most of Whisper's prompts are 4 tokens.
SPEECH_PROMPT_LEN = 8


class DecoderNeeds(NamedTuple):
    """A model's constraints on its decoder's inputs and shapes. The defaults suit a text model."""

    # The user's settings, with whatever the model cannot take switched off.
    config: QaicConfig
    # The name and width of each further input that has an entry for every token.
    token_inputs: tuple[tuple[str, int], ...] = ()
    # The prefill chunk if the user sets none, and the least that it may be.
    default_chunk: int = DEFAULT_CHUNK
    min_chunk: int = 1
    # The length of one more prefill shape, for very short prompts. 0: there is none.
    short_chunk: int = 0


def decoder_needs(hf_config: PreTrainedConfig, config: QaicConfig, ctx_len: int) -> DecoderNeeds:
    """Work out a model's constraints, and refuse the settings that conflict with them."""
    if hf_config.model_type == WHISPER:
        return DecoderNeeds(config, default_chunk=ctx_len, short_chunk=SPEECH_PROMPT_LEN)
    inputs = token_inputs(hf_config)
    needs = DecoderNeeds(config, tuple(inputs.items()))
    if names.LOOKAHEAD not in inputs:
        return needs
    # An image's tokens attend to one another, so it must fit in one run, anywhere in the context.
    if config.ccl_enabled or config.prefill_contexts or config.decode_contexts:
        raise UnsupportedError("Gemma with images takes no compute context lengths.")
    config = dataclasses.replace(config, ccl_enabled=False)
    tile = getattr(hf_config, "mm_tokens_per_image", None)
    longest = tile or hf_config.vision_config.default_output_length
    return needs._replace(config=config, min_chunk=longest)
