"""Run the image or speech encoder, and cache its outputs for as long as vLLM says."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_qaic.backends.protocol import Encoder
from vllm_qaic.features.multimodal.media import Media
from vllm_qaic.graph import names
from vllm_qaic.runtime.batching.request_data import item_of
from vllm_qaic.runtime.batching.timeline import Timeline

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.core.sched.output import SchedulerOutput


class EncoderRunner:
    """Runs the encoder and holds the encoder cache. vLLM's scheduler decides what that keeps."""

    def __init__(self, media: Media, encoder: Encoder | None, timeline: Timeline) -> None:
        self.media = media
        self._encoder = encoder
        self._timeline = timeline
        self._cache: dict[str, np.ndarray] = {}
        # How many items the encoder has been run on.
        self.encoded = 0

    def update(
        self,
        scheduled: "SchedulerOutput",
        features: Mapping[str, Sequence["MultiModalFeatureSpec"]],
    ) -> None:
        """Free and encode the items that the scheduler names. `features` is keyed by request id."""
        for identifier in scheduled.free_encoder_mm_hashes:
            self._cache.pop(identifier, None)
        if self.media.is_encoder_decoder:
            return  # A clip is encoded as its request takes a slot, and is not kept.
        for request_id, indices in scheduled.scheduled_encoder_inputs.items():
            for feature in (features[request_id][index] for index in indices):
                self._cache[feature.identifier] = self.vectors(feature)

    def reset_cache(self) -> None:
        """Empty the encoder cache."""
        self._cache.clear()

    def vectors(self, feature: "MultiModalFeatureSpec") -> np.ndarray:
        """One item's encoder output: from the cache, from the request itself, or computed now.

        An image gives [tokens, width], and a clip [keys and values, tokens, width].
        """
        if feature.identifier in self._cache:
            return self._cache[feature.identifier]
        item = item_of(feature)
        if names.IMAGE_EMBEDS in item:
            return item[names.IMAGE_EMBEDS].float().flatten(0, -2).numpy()
        assert self._encoder is not None
        self.encoded += 1
        with self._timeline.span("device", "encode"):
            return self.media.batcher.encode(item, self._encoder)

    def embeddings(self, images: Sequence["MultiModalFeatureSpec"]) -> torch.Tensor:
        """A prompt's images as `image_embeds`: [tiles, tokens, width], or else [tokens, width]."""
        joined = np.concatenate([self.vectors(image) for image in images])
        tokens = getattr(self.media.batcher, "tokens_per_piece", None)
        return torch.from_numpy(joined.reshape(-1, tokens, joined.shape[1]) if tokens else joined)
