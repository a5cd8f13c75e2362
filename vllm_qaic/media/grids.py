"""Qwen's images between two engines. The vendor's scripts carry the vectors and not the grid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from vllm_qaic.media.towers import GRID

Grids = Sequence[tuple[int, int]]


def resize(images: Any, grids: Grids, side: int) -> Any:
    """Give each image the grid, in tokens of `side` pixels, that is nearest to its own."""
    if isinstance(images, list | tuple):
        return [resize(image, grids, side) for image in images]
    if not isinstance(image := getattr(images, "media", images), Image.Image):
        return images

    def distance(grid: tuple[int, int]) -> float:
        pairs = zip(grid, (image.height, image.width), strict=True)
        return sum(math.log(tokens * side / max(1, pixels)) ** 2 for tokens, pixels in pairs)

    height, width = min(grids, key=distance)
    return image.resize((width * side, height * side), Image.Resampling.BICUBIC)


def resolve(given: Any, grids: Grids, merge: int) -> Any:
    """Replace a grid of -1s by the one that has as many tokens as there are vectors."""
    if not isinstance(given, dict) or GRID not in given or (given[GRID] != -1).any():
        return given
    images = max(1, given[GRID].numel() // 3)
    tokens = math.prod(given["image_embeds"].shape[:-1])
    fitting = {grid for grid in grids if math.prod(grid) * images == tokens}
    if len(fitting) != 1:
        raise ValueError(f"{tokens} vectors do not tell which of the sizes they have: give {GRID}.")
    height, width = fitting.pop()
    return given | {GRID: torch.tensor([[1, height * merge, width * merge]] * images)}
