"""Answer embeddings that are not a saved tensor with a 400."""

import functools
from collections.abc import Callable
from types import ModuleType

from vllm.exceptions import VLLMValidationError

from vllm_qaic.patch.base import Overlay, Patch

_LOAD_IMAGE = "vllm.multimodal.media:ImageEmbeddingMediaIO.load_bytes"
_LOAD_AUDIO = "vllm.multimodal.media:AudioEmbeddingMediaIO.load_bytes"


def _build(embed_utils: ModuleType) -> dict[str, object]:
    from vllm.multimodal.media import AudioEmbeddingMediaIO, ImageEmbeddingMediaIO

    torch = embed_utils.torch
    return {
        # Other modules have imported this module's functions by name.
        "torch": Overlay(torch, load=_refusing(torch.load, "prompt_embeds")),
        _LOAD_IMAGE: _refusing(ImageEmbeddingMediaIO.load_bytes, "image_embeds"),
        _LOAD_AUDIO: _refusing(AudioEmbeddingMediaIO.load_bytes, "audio_embeds"),
    }


def _refusing(stock: Callable[..., object], field: str) -> Callable[..., object]:
    @functools.wraps(stock)
    def load(*args: object, **kwargs: object) -> object:
        try:
            return stock(*args, **kwargs)
        except VLLMValidationError:
            raise
        except Exception as error:  # The unpickler refuses bytes with errors of any type.
            raise VLLMValidationError(
                f"{field} could not be read ({type(error).__name__}). Send one tensor, as "
                "torch.save writes it, in base64.",
                parameter=field,
            ) from error

    return load


PATCH = Patch(
    name="patch_damaged_tensors",
    module="vllm.renderers.embed_utils",
    targets={"torch": None, _LOAD_IMAGE: "self data", _LOAD_AUDIO: "self data"},
    why="embeddings in a request that torch cannot load get a 500, and a closed connection",
    remove_when="every supported vLLM catches it",
    build=_build,
)
