"""Answer embeddings that are not a saved tensor with a 400."""

import functools
from collections.abc import Callable
from types import ModuleType

from vllm.exceptions import VLLMValidationError

from vllm_qaic.patch.base import Overlay, Patch
from vllm_qaic.patch.engines import engines_with

_LOAD_IMAGE = "vllm.multimodal.media:ImageEmbeddingMediaIO.load_base64"
_LOAD_AUDIO = "vllm.multimodal.media:AudioEmbeddingMediaIO.load_base64"


def _build(embed_utils: ModuleType) -> dict[str, object]:
    from vllm.multimodal.media import AudioEmbeddingMediaIO, ImageEmbeddingMediaIO

    torch = embed_utils.torch
    base64 = embed_utils.pybase64
    swaps = {
        # Other modules have imported this module's functions by name.
        "torch": Overlay(torch, load=_refusing(torch.load, "prompt_embeds")),
        "pybase64": Overlay(base64, b64decode=_refusing(base64.b64decode, "prompt_embeds")),
        _LOAD_IMAGE: _refusing(ImageEmbeddingMediaIO.load_base64, "image_embeds"),
        _LOAD_AUDIO: _refusing(AudioEmbeddingMediaIO.load_base64, "audio_embeds"),
    }
    # Later releases call torch in another module.
    if load := getattr(embed_utils, "load_torch_payload", None):
        swaps["load_torch_payload"] = _refusing(load, "prompt_embeds")
    return swaps


def _refusing(stock: Callable[..., object], field: str) -> Callable[..., object]:
    @functools.wraps(stock)
    def load(*args: object, **kwargs: object) -> object:
        try:
            loaded = stock(*args, **kwargs)
        except VLLMValidationError:
            raise
        except Exception as error:  # The unpickler refuses bytes with errors of any type.
            raise _refusal(field, "could not be read") from error
        if getattr(loaded, "is_nested", False):
            raise _refusal(field, "is a nested tensor")
        return loaded

    return load


def _refusal(field: str, fault: str) -> VLLMValidationError:
    advice = "Send one tensor, as torch.save writes it, in base64 with no line breaks."
    return VLLMValidationError(f"{field} {fault}. {advice}", parameter=field)


PATCH = Patch(
    name="patch_damaged_tensors",
    module="vllm.renderers.embed_utils",
    targets={
        "torch": None,
        "pybase64": None,
        _LOAD_IMAGE: "self media_type data",
        _LOAD_AUDIO: "self media_type data",
    },
    why="embeddings in a request that torch cannot load get a 500, and a closed connection",
    remove_when="every supported vLLM catches it",
    build=_build,
    used_by=engines_with(
        "embeddings in a request",
        lambda config: config.model_config.enable_prompt_embeds or config.qaic_media,
    ),
)
