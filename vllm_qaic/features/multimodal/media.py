"""How an engine takes images or speech."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_qaic.features.multimodal.batchers import Batcher, batcher_for
from vllm_qaic.models.info import ModelInfo, MRope

if TYPE_CHECKING:
    from vllm.config import ModelConfig


@dataclass(frozen=True)
class Media:
    """What the frontend and the worker need to handle an engine's images or speech."""

    batcher: Batcher
    # False if the engine takes only vectors that were made elsewhere.
    has_encoder: bool
    # The decoder's further inputs for each token, with their widths.
    token_inputs: dict[str, int]
    is_encoder_decoder: bool
    # How many patches along a side become one token.
    merge: int
    # None unless the decoder has M-RoPE.
    mrope: MRope | None
    # What vLLM calls each kind of item that the engine takes.
    modalities: frozenset[str]

    @classmethod
    def of(
        cls,
        model: "ModelConfig",
        info: ModelInfo,
        lengths: Sequence[int],
        modalities: Sequence[str],
        has_encoder: bool,
    ) -> "Media":
        """For an encoder with these buckets. Its own modality may come as vectors, at any limit."""
        encoder = info.encoder
        assert encoder is not None
        return cls(
            batcher_for(model, encoder, lengths),
            has_encoder,
            dict(info.token_inputs),
            encoder.is_speech,
            encoder.merge,
            encoder.mrope,
            frozenset(["audio" if encoder.is_speech else "image", *modalities]),
        )
