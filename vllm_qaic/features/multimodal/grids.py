"""Fix the sizes of Qwen's images when one engine encodes them and another decodes.

The vendor's scripts pass on an image's embeddings without its grid. So the first engine resizes
each image to one of a few grids, and the second tells which from the number of embeddings.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from vllm.multimodal.image import convert_image_mode, normalize_image

from vllm_qaic.features.multimodal.batchers import GRID

# Each is a height and a width, in tokens.
Grids = Sequence[tuple[int, int]]
# Grey, RGB and RGBA.
_CHANNELS = (1, 3, 4)


def resize(images: Any, grids: Grids, side: int) -> object:  # noqa: ANN401
    """Resize each image to the nearest of the grids, at `side` pixels a token.

    `images` is one or several, in any form that vLLM takes. What is no image is returned as it is.
    """
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return [resize(image, grids, side) for image in images]
    image = getattr(images, "media", images)
    if isinstance(image, np.ndarray | torch.Tensor) and (pixels := _pixels(image)) is not None:
        if pixels.dtype != np.uint8:
            # The processor alone knows the range of such values, so they keep it.
            planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0))
            return np.stack([np.asarray(_nearest(one, grids, side)) for one in planes], axis=-1)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if not isinstance(image, Image.Image):
        return images
    # vLLM would do these later, but they change which size is nearest and how pixels blend.
    return _nearest(convert_image_mode(normalize_image(image), "RGB"), grids, side)


def _pixels(given: Any) -> np.ndarray | None:  # noqa: ANN401
    """An array or tensor as [height, width, channels], in uint8 if it fits. None for embeddings."""
    is_tensor = isinstance(given, torch.Tensor)
    if given.ndim == 2 and not is_tensor:
        given = given[..., None]
    if given.ndim != 3 or 0 in given.shape:
        return None
    array = given.detach().float().numpy() if is_tensor else given.astype(np.float32)
    if array.shape[-1] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = np.moveaxis(array, 0, -1)
    if array.shape[-1] > max(_CHANNELS):
        return None
    is_float = given.is_floating_point() if is_tensor else given.dtype.kind == "f"
    is_whole = np.array_equal(array, array.clip(0, 255).round())
    return array.astype(np.uint8) if is_whole and (not is_float or array.max() > 1) else array


def _nearest(image: Image.Image, grids: Grids, side: int) -> Image.Image:
    def distance(grid: tuple[int, int]) -> float:
        pairs = zip(grid, (image.height, image.width), strict=True)
        return sum(math.log(tokens * side / max(1, pixels)) ** 2 for tokens, pixels in pairs)

    height, width = min(grids, key=distance)
    return image.resize((width * side, height * side), Image.Resampling.BICUBIC)


def resolve(given: object, grids: Grids, merge: int) -> object:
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
