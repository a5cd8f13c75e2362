"""Where a prompt's images stand, and what that means for each token."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_qaic.batching.request_data import item_of
from vllm_qaic.multimodal.batchers import GRID


def embed_positions(feature: Any) -> np.ndarray:
    """The positions that take the item's vectors. Text may stand between its tiles."""
    span = feature.mm_position
    own = np.arange(span.length) if span.is_embed is None else np.flatnonzero(span.is_embed)
    return span.offset + own


def lookahead(features: Sequence[Any], length: int) -> np.ndarray:
    """For each position, how many tokens of the same tile follow it."""
    ahead = np.zeros(length, np.int64)
    for places in map(embed_positions, features):
        for tile in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            ahead[tile] = tile[-1] - tile
    return ahead


def rope_offsets(features: Sequence[Any], length: int, merge: int) -> np.ndarray:
    """[length + 1, 3], whose last row holds for every token after the prompt.

    An image's tokens take their row and column, and the text goes on after the larger of those.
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
