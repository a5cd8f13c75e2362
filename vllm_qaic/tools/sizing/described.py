"""Turn what a user has said of the traffic into the traffic of one model."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image
from vllm.transformers_utils.processor import cached_image_processor_from_config

from vllm_qaic.errors import ConfigError
from vllm_qaic.models.info import EncoderInfo, ModelInfo
from vllm_qaic.planner.settings import Settings
from vllm_qaic.planner.shapes import context_to_prefill
from vllm_qaic.tools.sizing.trace.reader import read_log
from vllm_qaic.tools.sizing.traffic import Traffic

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# The default tokens in and out. Whisper's prompt is its header, and its answer 30 s of speech.
_TEXT = (1024, 256)
_SPEECH = (4, 96)
_POOLED_LEN = 512
_PHOTO = (640, 480)


class Described(NamedTuple):
    """The flags for traffic. None stands for one that is not given."""

    input_len: int | None = None
    output_len: int | None = None
    requests_per_s: float | None = None
    prefix_len: int | None = None
    prefix_hit_rate: float | None = None
    images: int | None = None
    image_tokens: int | None = None
    texts: int | None = None
    trace: Path | None = None

    def traffic(self, settings: Settings, model: ModelInfo, config: "ModelConfig") -> Traffic:
        """Fill in the model's defaults. Raises a ConfigError for a flag that would not count."""
        generates = settings.task == "generate"
        takes_images = bool(model.encoder and not model.takes_speech)
        if not generates:
            self._refuse("the model writes no text", "output_len", "prefix_len")
        if settings.task != "pool":
            self._refuse("it is for a model that pools texts", "texts")
        if not takes_images:
            self._refuse("the model takes no images", "images", "image_tokens")
        if model.takes_speech:
            self._refuse("each prompt's state depends on its clip", "prefix_len")
        if not settings.cache.prefix_caching:
            self._refuse("this engine caches no prefixes", "prefix_len")
        traffic = self._logged(generates, model) if self.trace else self._steady(settings, model)
        traffic = dataclasses.replace(traffic, texts=self.texts or 1)
        if not (self.images or self.image_tokens or (takes_images and not generates)):
            return traffic
        assert model.encoder and settings.media
        largest = max(settings.media.lengths, default=0)
        tokens = self.image_tokens or largest or _tokens_of_photo(model.encoder, config)
        return dataclasses.replace(traffic, images=self.images or 1, image_tokens=tokens)

    def _logged(self, generates: bool, model: ModelInfo) -> Traffic:
        assert self.trace
        self._refuse("the trace says that", "input_len", "output_len")
        self._refuse("the trace's hash_ids say that", "prefix_len", "prefix_hit_rate")
        log = read_log(self.trace, _SPEECH[0] if model.takes_speech else None)
        if generates and not log.has_outputs:
            raise ConfigError(f"--trace needs a column output_len in {self.trace}, for this model.")
        return log.traffic(self.requests_per_s)

    def _steady(self, settings: Settings, model: ModelInfo) -> Traffic:
        if not self.prefix_len:
            self._refuse("give --prefix-len too", "prefix_hit_rate")
        input_len, output_len = _SPEECH if model.takes_speech else _TEXT
        if settings.task == "pool":
            saved = settings.pooling and settings.pooling.saved_length
            input_len = min(_POOLED_LEN, settings.context, saved or _POOLED_LEN)
        if settings.task == "encode":
            input_len = 1
        input_len = self.input_len or input_len
        if self.output_len == 1:
            raise ConfigError("--output-len must be at least 2, to have a time between tokens.")
        if (self.prefix_len or 0) > input_len:
            raise ConfigError(
                f"--prefix-len is a part of --input-len, so it cannot be above {input_len}."
            )
        return Traffic(
            input_len=input_len,
            output_len=(self.output_len or output_len) if settings.task == "generate" else 1,
            requests_per_s=self.requests_per_s,
            prefix_len=self.prefix_len or 0,
            prefix_hit_rate=1 if self.prefix_hit_rate is None else self.prefix_hit_rate,
        )

    def _refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ConfigError(f"--{name.replace('_', '-')} would have no effect: {reason}.")


def context_for(traffic: Traffic, settings: Settings, model: ModelInfo) -> int:
    """The max_model_len of a search. A card attends over all of it, so a longer one only costs."""
    if model.takes_speech:
        # Nobody knows how long a transcript will be.
        return settings.context
    if settings.task != "generate":
        return traffic.longest_prompt
    return max(traffic.longest, context_to_prefill(traffic.longest_prompt))


def _tokens_of_photo(encoder: EncoderInfo, config: "ModelConfig") -> int:
    """The tokens of all the tiles into which the model's processor cuts a photo."""
    try:
        processor = cached_image_processor_from_config(config)
    except OSError:
        raise ConfigError("The model has no image processor, so give --image-tokens.") from None
    pixels = processor(images=[Image.new("RGB", _PHOTO)], return_tensors="pt")["pixel_values"]
    return pixels.numel() // math.prod(encoder.piece) * encoder.tokens_per_piece
