"""Where the images are in a prompt, and the inputs for each token that follow from that."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from vllm_qaic.batching.request_data import item_of
from vllm_qaic.multimodal.batchers import GRID

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalFeatureSpec


def embed_positions(feature: "MultiModalFeatureSpec") -> np.ndarray:
    """The prompt's positions that take the item's embeddings. Text may lie between its tiles."""
    span = feature.mm_position
    own = np.arange(span.length) if span.is_embed is None else np.flatnonzero(span.is_embed)
    return span.offset + own


def lookahead(features: Sequence["MultiModalFeatureSpec"], length: int) -> np.ndarray:
    """For each position, how many tokens of the same tile follow it: [length]."""
    ahead = np.zeros(length, np.int64)
    for positions in map(embed_positions, features):
        for tile in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1):
            ahead[tile] = tile[-1] - tile
    return ahead


def rope_offsets(
    features: Sequence["MultiModalFeatureSpec"], length: int, merge: int
) -> np.ndarray:
    """What to add to each token's position to get its three M-RoPE positions: [length + 1, 3].

    An image's tokens take their row and column, and the text goes on after the larger of those. The
    last row holds for every token after the prompt.
    """
    offsets = np.zeros((length + 1, 3), np.int64)
    for feature in features:
        _, height, width = (item_of(feature)[GRID] // merge).tolist()
        start = feature.mm_position.offset
        count = height * width
        own = np.indices((1, height, width)).reshape(3, count).T
        offsets[start : start + count] += own - np.arange(count)[:, None]
        offsets[start + count :] += max(height, width) - count
    return offsets
