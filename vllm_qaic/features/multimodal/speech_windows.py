"""A recording's features, from which the engine's input for any window is cut."""

import dataclasses
import hashlib
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems

if TYPE_CHECKING:
    from transformers import WhisperFeatureExtractor
    from vllm.inputs import EncoderDecoderInput

_FEATURES = "input_features"


class Recording:
    """As in transformers, the features are those of the whole audio, whose peak sets a floor."""

    def __init__(
        self,
        samples: np.ndarray,
        first: "EncoderDecoderInput",
        extractor: "WhisperFeatureExtractor",
    ) -> None:
        """`first` is vLLM's input for the samples of the first window."""
        self._first = first
        (self._item,) = first["decoder_prompt"]["mm_kwargs"]["audio"]
        self._features: torch.Tensor = self._item[_FEATURES].data
        self.window: int = self._features.shape[-1]
        self.is_long = len(samples) // extractor.hop_length > self.window
        self.frames = max(1, len(samples) // extractor.hop_length)
        self.seconds_per_frame: float = extractor.hop_length / extractor.sampling_rate
        if self.is_long:
            whole = dict(truncation=False, padding="longest", return_tensors="pt")
            extracted = extractor(samples, sampling_rate=extractor.sampling_rate, **whole)
            (self._features,) = extracted[_FEATURES]

    def engine_input(self, start: int, prompt: list[int]) -> "EncoderDecoderInput":
        """The input for the window that starts at this frame."""
        features = self._features[:, start : start + self.window]
        features = torch.nn.functional.pad(features, (0, self.window - features.shape[-1]))
        field = dataclasses.replace(self._item[_FEATURES], data=features.contiguous())
        decoder = self._first["decoder_prompt"] | {
            "prompt": None,
            "prompt_token_ids": prompt,
            "mm_kwargs": MultiModalKwargsItems(
                {"audio": [MultiModalKwargsItem({_FEATURES: field})]}
            ),
            # The key of the encoder's cache.
            "mm_hashes": {"audio": [hashlib.sha256(field.data.numpy()).hexdigest()]},
        }
        return self._first | {"decoder_prompt": decoder}
