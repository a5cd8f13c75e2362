"""Look at images and audio before the processor has resized, padded or cut them."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import MEDIA

if TYPE_CHECKING:
    from vllm.inputs import MultiModalDataDict
    from vllm.multimodal.parse import AudioProcessorItems, MultiModalDataItems, VideoProcessorItems
    from vllm.multimodal.processing.context import BaseProcessingInfo


def _build(context: ModuleType) -> dict[str, object]:
    stock = context.BaseProcessingInfo.parse_mm_data

    @functools.wraps(stock)
    def parse_mm_data(
        self: "BaseProcessingInfo", mm_data: "MultiModalDataDict", *, validate: bool = True
    ) -> "MultiModalDataItems":
        model = self.ctx.model_config
        for modality in ("image", "video"):
            if validate and modality in mm_data:
                _require_data(mm_data[modality], modality)
                mm_data = {**mm_data, modality: _detached(mm_data[modality], modality)}
        if validate and "image" in mm_data and (grids := getattr(model, "qaic_image_grids", None)):
            from vllm_qaic.features.multimodal.grids import resize, resolve

            images = mm_data["image"]
            vision = model.hf_config.vision_config
            if model.runner_type == "pooling":
                images = resize(images, grids, vision.patch_size * vision.spatial_merge_size)
            mm_data = {**mm_data, "image": resolve(images, grids, vision.spatial_merge_size)}
        items = stock(self, mm_data, validate=validate)
        if validate and "audio" in items and model.hf_config.model_type == "whisper":
            _check_clips(items["audio"], self.get_feature_extractor().n_samples)
        if validate and hasattr(items.get("video"), "metadata"):
            _prepare_videos(items["video"], model.hf_config.model_type)
        return items

    return {"BaseProcessingInfo.parse_mm_data": parse_mm_data}


def _require_data(items: object, modality: str) -> None:
    """Refuse an item that is given by uuid alone, since the processor's cache is off."""
    if any(item is None for item in (items if isinstance(items, list) else [items])):
        raise ValueError(
            f"vllm-qaic keeps no {modality}s by uuid. Send the {modality} with each request."
        )


def _detached(items: object, modality: str) -> object:
    """Drop the gradients that an encoder left on its vectors. vLLM cannot hash such a tensor."""
    import torch
    from torch.utils._pytree import tree_map_only

    def detach(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"The {modality} must be given as dense tensors.")
        # Outside a list, the first axis counts the items, and there may be none.
        if 0 in (tensor.shape if isinstance(items, list) else tensor.shape[1:]):
            raise ValueError(f"The {modality} has an empty tensor.")
        return tensor.detach()

    return tree_map_only(torch.Tensor, detach, items)


def _prepare_videos(videos: "VideoProcessorItems", model_type: str) -> None:
    """Refuse an empty video, and keep the timing that Qwen2.5-VL's positions follow."""
    given = videos.get_all()
    if not all(len(video[0] if isinstance(video, tuple) else video) for video in given):
        raise ValueError("The video has no frames.")
    # vLLM 0.28 hands on the frames alone, which transformers takes for 24 a second.
    if (
        model_type == "qwen2_5_vl"
        and given
        and all(videos.metadata)
        and not isinstance(given[0], tuple)
    ):
        timings = [
            {key: value for key, value in metadata.items() if key != "do_sample_frames"}
            for metadata in videos.metadata
        ]
        videos.get_processor_data = lambda: {"videos": given, "video_metadata": timings}


def _check_clips(clips: "AudioProcessorItems", max_samples: int) -> None:
    for length in map(clips.get_audio_length, range(len(clips))):
        # Resampling may add a few samples.
        if not 0 < length <= max_samples * 1.001:
            raise ValueError(
                f"The audio has {length} samples, and a prompt takes 1 to {max_samples}. Send a "
                "longer clip to the server, or cut it as examples/qaic_whisper.py does."
            )


PATCH = Patch(
    name="patch_media_inputs",
    module="vllm.multimodal.processing.context",
    targets={"BaseProcessingInfo.parse_mm_data": "self mm_data validate"},
    why="the vendor's scripts give -1 for an image's grid, and long audio is cut with no error",
    remove_when="a platform can check and change multimodal inputs before the processor",
    build=_build,
    required=True,
    used_by=MEDIA,
)
