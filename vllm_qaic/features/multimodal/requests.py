"""Check a request's images or speech in the frontend, and refuse what the worker could not take."""

from typing import TYPE_CHECKING

import numpy as np
from vllm.exceptions import VLLMValidationError

from vllm_qaic.features.multimodal.batchers import GRID, grid_of
from vllm_qaic.features.multimodal.layout import (
    SECONDS_PER_STEP,
    embed_positions,
    rope_offsets,
)
from vllm_qaic.features.multimodal.media import Media
from vllm_qaic.graph import names
from vllm_qaic.graph.precision import LARGEST_FP16
from vllm_qaic.models.info import MRope
from vllm_qaic.runtime.batching.request_data import item_of

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.engine import EngineCoreRequest

_DAY = 24 * 60 * 60


def check_multimodal_inputs(request: "EngineCoreRequest", media: Media | None) -> None:
    """Raise a VLLMValidationError unless the engine can take each of the request's items.

    This also adds each item's size to its identifier, which is its key in the encoder cache.
    """
    features = request.mm_features or ()
    params = request.sampling_params
    try:
        if media and (media.is_encoder_decoder or params is None) and not features:
            raise ValueError("this engine needs one in every prompt")
        if features and params and params.prompt_logprobs is not None:
            params.skip_reading_prefix_cache = True
        for feature in features:
            if media is None or feature.modality not in media.modalities:
                raise ValueError(f"this engine takes no {feature.modality}")
            _check_item(feature, media)
            # A client can choose the identifier, and the cached vectors must fit the prompt.
            item = item_of(feature)
            feature.identifier += f":{len(embed_positions(feature))}{grid_of(item) or ''}"
            if SECONDS_PER_STEP in item:
                feature.identifier += f":{float(item[SECONDS_PER_STEP])}"
        if media and media.mrope and any(feature.modality == "video" for feature in features):
            _check_positions(request, media.mrope)
    except ValueError as error:
        message = f"The prompt's image, video or audio cannot be used: {error}."
        raise VLLMValidationError(message, parameter="multi_modal_data") from None


def _check_item(feature: "MultiModalFeatureSpec", media: Media) -> None:
    item = item_of(feature)
    placeholders = len(embed_positions(feature))
    if not item or not all(tensor.isfinite().all() for tensor in item.values()):
        raise ValueError("it is empty, or holds NaN or infinity")
    if "video_embeds" in item:
        raise ValueError("a video must be given as frames, and not as embeddings")
    if SECONDS_PER_STEP in item and not 0 <= item[SECONDS_PER_STEP] <= _DAY:
        raise ValueError("its fps is out of range")
    if (vectors := item.get(names.IMAGE_EMBEDS)) is not None:
        width = media.token_inputs[names.IMAGE_EMBEDS]
        if vectors.ndim < 2 or vectors.shape[-1] != width:
            raise ValueError(f"each of its vectors must have {width} numbers")
        if not vectors.is_floating_point() or (vectors.float().abs() > LARGEST_FP16).any():
            raise ValueError("its vectors must be floating-point numbers that fp16 can hold")
        if GRID in item and (
            item[GRID][0] != 1 or (item[GRID][1:] % media.merge).any() or item[GRID].min() < 1
        ):
            raise ValueError(f"{item[GRID].tolist()} is not the grid of an image")
        tokens = vectors.numel() // width
    elif not media.has_encoder:
        raise ValueError("this engine has no encoder, and takes only embeddings")
    else:
        tokens = media.batcher.count_tokens(item)
    if tokens != placeholders or not tokens:
        raise ValueError(f"it makes {tokens} tokens, and the prompt has room for {placeholders}")


def _check_positions(request: "EngineCoreRequest", mrope: MRope) -> None:
    """A video's positions follow its time, so they can run ahead of the prompt's."""
    length = len(request.prompt_token_ids)
    offsets = rope_offsets(request.mm_features, length, mrope).max(axis=1)
    positions = np.arange(length + 1)
    # The last token that is drawn is never run.
    positions[-1] += request.sampling_params.max_tokens - 2
    if (furthest := (positions + offsets)[offsets > 0].max(initial=0)) >= mrope.positions:
        raise ValueError(
            f"with its timing the request reaches position {furthest}, and the model has "
            f"{mrope.positions}. Raise fps, or lower max_tokens"
        )
