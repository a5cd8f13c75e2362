"""Mend the processors in vLLM's model modules as they are loaded, which is only on demand."""

import functools
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import MEDIA

if TYPE_CHECKING:
    from transformers import Qwen3VLProcessor
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo
    from vllm.model_executor.models.registry import _LazyRegisteredModel

# Only vLLM's own Pixtral model would use them, and the plugin never builds that.
_REMOVED = ("PixtralRotaryEmbedding", "position_ids_in_meshgrid")


def _build(registry: ModuleType) -> dict[str, object]:
    stock = registry._LazyRegisteredModel.load_model_cls

    @functools.wraps(stock)
    def load_model_cls(self: "_LazyRegisteredModel") -> type:
        try:
            model_class = stock(self)
        except ImportError as error:
            if not str(error.name).endswith(".modeling_pixtral"):
                raise
            for name in _REMOVED:
                vars(sys.modules[str(error.name)]).setdefault(name, None)
            model_class = stock(self)
        if self.module_name.endswith((".idefics3", ".smolvlm")):
            _count_the_whole_image(sys.modules[self.module_name].Idefics3ProcessingInfo)
        if self.module_name.endswith(".smolvlm"):
            from vllm_qaic.features.multimodal.smolvlm_video import add_video

            add_video(model_class)
        if qwen := sys.modules.get("vllm.model_executor.models.qwen3_vl"):
            _allow_videos_apart(qwen.Qwen3VLProcessor)
            # Where vLLM guesses this, it puts one more pair of markers round a video.
            processor = qwen.Qwen3VLMultiModalProcessor
            if callable(processor._expands_only_video_token):
                processor._expands_only_video_token = staticmethod(lambda _: False)
        return model_class

    return {"_LazyRegisteredModel.load_model_cls": load_model_cls}


@functools.cache
def _count_the_whole_image(info: type["Idefics3ProcessingInfo"]) -> None:
    """Count an image that is not split into tiles as one patch, where vLLM counts none."""
    stock = info.get_num_patches
    info.get_num_patches = lambda *args, **kwargs: max(1, stock(*args, **kwargs))


@functools.cache
def _allow_videos_apart(processor: type["Qwen3VLProcessor"]) -> None:
    """Let a text have a video's token and no video: vLLM processes each apart, and counts them."""
    stock = processor.validate_inputs

    def validate_inputs(self: "Qwen3VLProcessor", **given: Any) -> None:
        if given.get("videos") is None and isinstance(texts := given.get("text"), list):
            given["text"] = [text.replace(self.video_token, "") for text in texts]
        stock(self, **given)

    processor.validate_inputs = validate_inputs


PATCH = Patch(
    name="patch_model_modules",
    module="vllm.model_executor.models.registry",
    targets={"_LazyRegisteredModel.load_model_cls": "self"},
    why="beside new transformers vLLM fails on Pixtral and on Qwen3's video; SmolVLM lacks parts",
    remove_when="no supported vLLM has these faults",
    build=_build,
    used_by=MEDIA,
)
