"""Read the fields of Whisper's generation_config.json that vLLM does not."""

from typing import TYPE_CHECKING, Annotated

import msgspec

from vllm_qaic.errors import CheckpointError, UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_Count = Annotated[int, msgspec.Meta(ge=0)]
# These change transformers' text and are not implemented. Each has the value that does nothing.
_NOT_IMPLEMENTED: dict[str, object] = {
    "no_speech_threshold": None,
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "stop_strings": [],
}
# These describe the model's tokens, so they hold even with generation_config="vllm".
_STRUCTURAL = ("is_multilingual", "lang_to_id")


class SpeechConfig(msgspec.Struct, frozen=True):
    """How a Whisper model is decoded. The names are transformers'."""

    suppress_tokens: tuple[_Count, ...] = ()
    begin_suppress_tokens: tuple[_Count, ...] = ()
    max_initial_timestamp_index: _Count | None = None
    return_timestamps: bool = False
    condition_on_prev_tokens: bool = False
    max_length: Annotated[int, msgspec.Meta(gt=0)] | None = None
    is_multilingual: bool = True
    lang_to_id: dict[str, _Count] = {}
    # A name, a code or a token. It serves when a request gives none.
    language: str | None = None
    # The older form of that: pairs of a position in the prompt and its token.
    forced_decoder_ids: tuple[tuple[int, _Count | None], ...] = ()


def read_speech_config(model: "ModelConfig") -> SpeechConfig:
    """The model's settings with the user's overrides. Raises for one that cannot be followed."""
    saved = model.try_get_generation_config()
    if model.generation_config == "vllm":
        saved = {name: saved.get(name) for name in _STRUCTURAL}
    merged = saved | model.override_generation_config
    fields = {name: value for name, value in merged.items() if value is not None}
    for name, idle in _NOT_IMPLEMENTED.items():
        if fields.get(name, idle) != idle:
            raise UnsupportedError(
                f"Whisper's generation config has {name}={fields[name]!r}, which vllm-qaic does "
                f"not support. To decode without it, give --override-generation-config "
                f"'{{\"{name}\": null}}'."
            )
    try:
        return msgspec.convert(fields, SpeechConfig)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"Whisper's generation config is malformed: {error}.") from None
