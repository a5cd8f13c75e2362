"""Turn what a user has said of the traffic into the traffic of one model."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from vllm_qaic.errors import ConfigError
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.settings import Settings
from vllm_qaic.tools.sizing.trace.reader import read_log
from vllm_qaic.tools.sizing.traffic import Traffic

# The default tokens in and out. Whisper's prompt is its header, and its answer 30 s of speech.
_TEXT = (1024, 256)
_SPEECH = (4, 96)
_POOLED_LEN = 512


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

    def traffic(self, settings: Settings, model: ModelInfo) -> Traffic:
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
        if not self.prefix_len:
            self._refuse("give --prefix-len too", "prefix_hit_rate")
        traffic = self._logged(generates) if self.trace else self._steady(settings, model)
        traffic = dataclasses.replace(traffic, texts=self.texts or 1)
        if not (self.images or self.image_tokens or (takes_images and not generates)):
            return traffic
        assert model.encoder and settings.media
        usual = model.encoder.tokens_per_piece or max(settings.media.lengths, default=1)
        tokens = self.image_tokens or usual
        return dataclasses.replace(traffic, images=self.images or 1, image_tokens=tokens)

    def _logged(self, generates: bool) -> Traffic:
        assert self.trace
        self._refuse("the trace says that", "input_len", "output_len", "prefix_len")
        log = read_log(self.trace)
        if generates and not log.has_outputs:
            raise ConfigError(f"--trace needs a column output_len in {self.trace}, for this model.")
        return log.traffic(self.requests_per_s)

    def _steady(self, settings: Settings, model: ModelInfo) -> Traffic:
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
