"""Video for SmolVLM2, whose processor in vLLM takes only images.

transformers writes a video's prompt and scales its frames. Each frame is then one tile.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import BatchFeature
from transformers.video_utils import VideoMetadata
from vllm.model_executor.models import smolvlm
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.parse import MultiModalDataParser

from vllm_qaic.graph import names

if TYPE_CHECKING:
    from transformers import SmolVLMProcessor
    from vllm.inputs import MultiModalInput
    from vllm.multimodal.processing import ProcessorInputs

# The most that the model was trained on.
MAX_FRAMES = 64
PLACEHOLDER = "<video>"


class VideoParser(MultiModalDataParser):
    """Keeps each video's metadata. Bare frames are taken to be one a second."""

    def _get_video_with_metadata(self, video: object) -> tuple[Any, dict[str, Any]]:
        frames, metadata = super()._get_video_with_metadata(video)
        return frames, metadata or {"fps": 1.0}


class VideoInfo(smolvlm.SmolVLMProcessingInfo):
    """Tells vLLM that the model takes video."""

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        """Any number of images and of videos."""
        return {"image": None, "video": None}

    def get_data_parser(self) -> MultiModalDataParser:
        """A parser that keeps a video's timing."""
        return VideoParser(video_needs_metadata=True)

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: object) -> Mapping[str, int]:
        """An item may fill the context. This spares vLLM from making one up to find out."""
        return {"image": seq_len, "video": seq_len}


class VideoProcessor(smolvlm.SmolVLMMultiModalProcessor):
    """Writes the videos into the prompt, and leaves the images to vLLM's processor."""

    def apply(self, inputs: "ProcessorInputs", timing_ctx: object) -> "MultiModalInput":
        """Process a prompt. Raises a ValueError for a video that the model cannot take."""
        items = inputs.mm_data_items
        if not items.get("video"):
            return super().apply(inputs, timing_ctx)
        processor = self.info.get_hf_processor(**inputs.hf_processor_mm_kwargs)
        tokenizer = self.info.get_tokenizer()
        is_text = isinstance(inputs.prompt, str)
        text = inputs.prompt if is_text else tokenizer.decode(inputs.prompt)
        if text.count(PLACEHOLDER) != len(items["video"]):
            raise ValueError(f"The prompt, or its chat template, needs one {PLACEHOLDER} a video.")
        videos = [_process(processor, *video) for video in items["video"].get_all()]
        for _, written in videos:
            # vLLM would take a frame's tokens for images, so another token stands in for them.
            masked = written.replace(processor.image_token, processor.global_image_token)
            text = text.replace(PLACEHOLDER, masked, 1)
        rest = dataclasses.replace(
            inputs,
            prompt=tokenizer.encode(text, add_special_tokens=is_text),
            mm_data_items=items.select(items.keys() - {"video"}),
        )
        result = super().apply(rest, timing_ctx)

        frames = [pixels for pixels, _ in videos]
        field = {names.PIXEL_VALUES: MultiModalFieldConfig.batched("video")}
        tensors = BatchFeature({names.PIXEL_VALUES: frames})
        algorithm = self.info.ctx.get_mm_config().mm_hasher_algorithm
        result["mm_kwargs"]["video"] = MultiModalKwargsItems.from_hf_inputs(tensors, field)["video"]
        result["mm_hashes"]["video"] = inputs.get_mm_hashes(self.info.model_id, algorithm)["video"]
        result["mm_placeholders"]["video"] = _unmask(result["prompt_token_ids"], frames, processor)
        return result


def _process(
    processor: "SmolVLMProcessor", frames: np.ndarray, metadata: dict[str, Any]
) -> tuple[torch.Tensor, str]:
    """A video's tiles [frames, channels, side, side], and the text that stands for it."""
    known = {field.name for field in dataclasses.fields(VideoMetadata)}
    whole: dict[str, Any] = {
        "total_num_frames": len(frames),
        "frames_indices": list(range(len(frames))),
    }
    timing = whole | {name: metadata[name] for name in known & metadata.keys()}
    # vLLM sets this if it has decoded every frame.
    samples = bool(metadata.get("do_sample_frames"))
    if not len(frames) or (len(frames) > MAX_FRAMES and not samples):
        raise ValueError(f"The video has {len(frames)} frames, and must have 1 to {MAX_FRAMES}.")
    if not samples and len(timing["frames_indices"]) != len(frames):
        raise ValueError("The video's metadata must have one entry of frames_indices a frame.")
    if not (timing.get("fps") or 0) > 1e-3:
        raise ValueError("The video's metadata must have an fps above 0.001.")
    made = processor.video_processor(
        [frames],
        video_metadata=[VideoMetadata(**timing)],
        return_metadata=True,
        return_tensors="pt",
        do_sample_frames=samples,
        **({"num_frames": MAX_FRAMES, "fps": 1} if samples else {}),
    )
    return made[names.PIXEL_VALUES][0], processor.replace_video_token(made, 0)


def _unmask(
    token_ids: list[int], videos: list[torch.Tensor], processor: "SmolVLMProcessor"
) -> list[PlaceholderRange]:
    """Put the image token back into each frame, and say where each video's tokens are."""
    stand_in = processor.tokenizer.convert_tokens_to_ids(processor.global_image_token)
    is_stand_in = np.equal(token_ids, stand_in)
    # The first of a run is a real one.
    places = 1 + np.flatnonzero(is_stand_in[1:] & is_stand_in[:-1])
    ends = np.cumsum([len(frames) * processor.image_seq_len for frames in videos])
    if len(places) != ends[-1]:
        raise ValueError(f"Beside a video, the prompt may not hold {processor.global_image_token}.")
    for place in places:
        token_ids[place] = processor.image_token_id
    spans = []
    for own in np.split(places, ends[:-1]):
        is_embed = torch.from_numpy(np.isin(np.arange(own[0], own[-1] + 1), own))
        spans.append(PlaceholderRange(int(own[0]), len(is_embed), is_embed))
    return spans


def add_video(model: type[smolvlm.SmolVLMForConditionalGeneration]) -> None:
    """Make vLLM's class for the model use this processor. A second call changes nothing."""
    model._processor_factory = dataclasses.replace(
        model._processor_factory, info=VideoInfo, processor=VideoProcessor
    )
    for_images = smolvlm.Idefics3ForConditionalGeneration.get_placeholder_str
    model.get_placeholder_str = staticmethod(
        lambda modality, i: PLACEHOLDER if modality == "video" else for_images(modality, i)
    )
