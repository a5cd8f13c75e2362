"""Where the images are in a prompt, and the inputs for each token that follow from that."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_qaic.features.multimodal.batchers import grid_of
from vllm_qaic.models.info import MRope
from vllm_qaic.runtime.batching.request_data import item_of

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalFeatureSpec


# In Qwen2.5-VL, the seconds from one of a video's steps in time to the next.
SECONDS_PER_STEP = "second_per_grid_ts"


def embed_positions(feature: "MultiModalFeatureSpec") -> np.ndarray:
    """The prompt's positions that take the item's embeddings. Text may lie between its tiles."""
    span = feature.mm_position
    own = np.arange(span.length) if span.is_embed is None else np.flatnonzero(span.is_embed)
    return span.offset + own


def lookahead(features: Sequence["MultiModalFeatureSpec"], length: int) -> np.ndarray:
    """For each position, how many tokens of the same tile follow it: [length]."""
    ahead = np.zeros(length, np.int64)
    for positions in map(embed_positions, features):
        for tile in _unbroken(positions):
            ahead[tile] = tile[-1] - tile
    return ahead


def rope_offsets(
    features: Sequence["MultiModalFeatureSpec"], length: int, mrope: MRope
) -> np.ndarray:
    """What to add to each token's position to get its three M-RoPE positions: [length + 1, 3].

    An item's tokens take their time, row and column, and the text goes on after the largest of
    those. The last row holds for every token after the prompt.
    """
    offsets = np.zeros((length + 1, 3), np.int64)
    # What each span adds to the offsets of all that follows it.
    shifts = np.zeros(length + 1, np.int64)
    for feature in features:
        item = item_of(feature)
        height, width = (patches // mrope.merge for patches in grid_of(item)[1:])
        interval = mrope.per_second * item[SECONDS_PER_STEP] if SECONDS_PER_STEP in item else 1
        # From Qwen3-VL on, a timestamp stands before each step, which then counts as an image.
        for span in _unbroken(embed_positions(feature)):
            own = np.indices((len(span) // (height * width), height, width)).reshape(3, -1).T
            own[:, 0] = (torch.from_numpy(own[:, 0]) * interval).long().numpy()
            offsets[span] = own - np.arange(len(span))[:, None]
            shifts[span[-1] + 1] += own.max() + 1 - len(span)
    return offsets + shifts.cumsum()[:, None]


def _unbroken(positions: np.ndarray) -> list[np.ndarray]:
    """Split positions wherever text lies between them."""
    return np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
