"""Turn an image or a clip from vLLM's processor into an encoder's batches, and run them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import Batch, Encoder, Shape
from vllm_qaic.graph import names
from vllm_qaic.models.vision_types import MAX_GRID_SIDE

# The tensors that the processor made of one image or clip, by name.
Item = Mapping[str, torch.Tensor]
GRID = "image_grid_thw"


@dataclass(frozen=True)
class FixedSizeBatcher:
    """Feeds an encoder that takes pieces of one size: image tiles, or 30 seconds of speech."""

    # The encoder's input, and the shape of one piece of it.
    name: str
    piece: tuple[int, ...]
    tokens_per_piece: int

    def shapes(self) -> tuple[Shape, ...]:
        """The encoder's one compiled shape, which takes a single piece."""
        return (Shape(1, 1),)

    def count_tokens(self, item: Item) -> int:
        """How many tokens the item makes. Raises a ValueError if the encoder cannot take it."""
        shape = tuple(item[self.name].shape)
        if shape[-len(self.piece) :] != self.piece:
            raise ValueError(f"the encoder takes {self.piece}, and the processor made {shape}")
        if not item.get("pixel_attention_mask", torch.ones(1)).all():
            raise ValueError("the encoder takes whole tiles, and the processor padded them")
        return len(self._batches(item)) * self.tokens_per_piece

    def encode(self, item: Item, encoder: Encoder) -> np.ndarray:
        """Run the encoder on each piece, and join the outputs.

        An image gives [tokens, width], and a clip [keys and values, tokens, width].
        """
        first, *others = (output[0] for output in encoder.run(self._batches(item)))
        return np.concatenate([first, *others]) if others else first

    def _batches(self, item: Item) -> list[Batch]:
        pieces = item[self.name].float().reshape(-1, 1, *self.piece).contiguous()
        return [{self.name: piece} for piece in pieces.numpy()]


@dataclass(frozen=True)
class PatchBatcher:
    """Feeds an encoder that takes an image of any size as a sequence of patches, as Qwen's do.

    The image is padded to the nearest of `lengths`, in tokens. The padding is masked, and changes
    no result.
    """

    vision: PreTrainedConfig
    lengths: Sequence[int]

    def shapes(self) -> tuple[Shape, ...]:
        """The encoder's compiled shapes: one image at each of the lengths."""
        return tuple(Shape(1, length) for length in self.lengths)

    def count_tokens(self, item: Item) -> int:
        """How many tokens the image makes. Raises a ValueError if the encoder cannot take it."""
        vision = self.vision
        frames, height, width = item[GRID].tolist()
        tokens = height * width // vision.spatial_merge_size**2
        patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        if frames != 1 or item[names.PIXEL_VALUES].shape != (height * width, patch):
            raise ValueError("the processor's patches are not those of the model")
        if tokens > max(self.lengths) or max(height, width) > MAX_GRID_SIDE:
            raise ValueError(
                f"it makes {tokens} tokens, and the encoder takes {max(self.lengths)}. "
                "Raise max_pixels when the engine starts"
            )
        return tokens

    def encode(self, item: Item, encoder: Encoder) -> np.ndarray:
        """Run the encoder on one image, and return its embeddings, [tokens, width]."""
        tokens = self.count_tokens(item)
        bucket = min(length for length in self.lengths if length >= tokens)
        padding = [(0, bucket - tokens), (0, 0), (0, 0)]
        by_patch = {
            names.PIXEL_VALUES: item[names.PIXEL_VALUES].float(),
            **self._layout(item[GRID]),
        }
        batch = {
            name: np.pad(rows.reshape(tokens, -1, rows.shape[1]).numpy(), padding)[None]
            for name, rows in by_patch.items()
        }
        return encoder.run([batch])[0][0, :tokens]

    def _layout(self, grid: torch.Tensor) -> dict[str, torch.Tensor]:
        """The inputs that follow from an image's grid, such as positions. Each is [patches, n]."""
        from transformers import vision_utils

        vision = self.vision
        merge = vision.spatial_merge_size
        positions = vision_utils.get_vision_position_ids(grid[None], merge).long()
        # Padding is segment 0, both of the whole image and of the windows.
        segments = torch.ones_like(positions)
        if window := getattr(vision, "window_size", None):
            tokens_per_side = window // merge // vision.patch_size
            row, column = (positions // merge // tokens_per_side).T
            segments[:, 1] += row * MAX_GRID_SIDE + column
        layout = {names.PATCH_POSITIONS: positions, names.SEGMENTS: segments}
        if learnt := getattr(vision, "num_position_embeddings", None):
            indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
                grid[None], int(learnt**0.5), align_corners=True, spatial_merge_size=merge
            )
            layout |= {names.GRID_INDICES: indices.long(), names.GRID_WEIGHTS: weights.float()}
        return layout


def tile_batcher(config: PreTrainedConfig) -> FixedSizeBatcher:
    """The batcher for a model that cuts images into square tiles: LLaVA, Gemma 3 or Idefics3."""
    vision = config.vision_config
    tokens = (vision.image_size // vision.patch_size) ** 2
    if config.model_type == "llava":
        has_class_token = vision.model_type == "clip_vision_model"
        tokens += has_class_token - (config.vision_feature_select_strategy == "default")
    elif config.model_type == "gemma3":
        tokens = config.mm_tokens_per_image
    else:
        tokens //= config.scale_factor**2
    return FixedSizeBatcher(
        names.PIXEL_VALUES, (vision.num_channels, *[vision.image_size] * 2), tokens
    )


def speech_batcher(config: PreTrainedConfig) -> FixedSizeBatcher:
    """The batcher for Whisper, whose piece is a spectrogram, [mel bins, frames]."""
    tokens = config.max_source_positions
    return FixedSizeBatcher(names.INPUT_FEATURES, (config.num_mel_bins, 2 * tokens), tokens)
