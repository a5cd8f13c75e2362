"""Answer an image with too many pixels with a 400."""

import functools
from types import ModuleType
from typing import Any

from vllm_qaic.patch.base import Patch


def _build(image: ModuleType) -> dict[str, object]:
    stock = image.ImageMediaIO.load_bytes

    @functools.wraps(stock)
    def load_bytes(self: Any, data: bytes) -> Any:
        try:
            return stock(self, data)
        except image.Image.DecompressionBombError as error:
            raise ValueError(str(error)) from None

    return {"ImageMediaIO.load_bytes": load_bytes}


PATCH = Patch(
    name="patch_huge_images",
    module="vllm.multimodal.media.image",
    targets={"ImageMediaIO.load_bytes": "self data", "Image": None},
    why="vLLM 0.28 reports Pillow's refusal as a fault of the server",
    remove_when="every supported vLLM catches it",
    build=_build,
)
