"""Turn an image, video or clip from vLLM's processor into an encoder's batches, and run them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import Batch, Encoder
from vllm_qaic.graph import names
from vllm_qaic.models.info import EncoderInfo
from vllm_qaic.models.vision_types import (
    MAX_GRID_SIDE,
    VISION_TYPES,
    EncoderKind,
    merge_size,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# The tensors that the processor made of one image, video or clip, by name.
Item = Mapping[str, torch.Tensor]
GRID = "image_grid_thw"
VIDEO_GRID = "video_grid_thw"
VIDEO_PIXELS = "pixel_values_videos"
# Qwen's own processors sample no more than this.
MAX_VIDEO_FRAMES = 768


def grid_of(item: Item) -> list[int]:
    """An item's length in time, height and width, all in patches. Empty if it has no grid."""
    grid = item.get(GRID, item.get(VIDEO_GRID))
    return [] if grid is None else grid.tolist()


@dataclass(frozen=True)
class FixedSizeBatcher:
    """Feeds an encoder that takes pieces of one size: image tiles, or 30 seconds of speech."""

    # The encoder's input, and the shape of one piece of it.
    name: str
    piece: tuple[int, ...]
    tokens_per_piece: int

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
class JoinedTileBatcher(FixedSizeBatcher):
    """Feeds LLaVA-NeXT's encoder, and has transformers join the tiles into the image's rows.

    After each tile's vectors, the encoder gives the one that ends a row.
    """

    config: PreTrainedConfig

    def count_tokens(self, item: Item) -> int:
        """How many tokens the image makes. Raises a ValueError if the encoder cannot take it."""
        super().count_tokens(item)
        try:
            return len(
                self._join(item, torch.zeros(self._tiles(item), self.tokens_per_piece + 1, 1))
            )
        except RuntimeError:
            raise ValueError("its tiles do not make up the image") from None

    def encode(self, item: Item, encoder: Encoder) -> np.ndarray:
        """Run the encoder on each tile, and return the image's embeddings, [tokens, width]."""
        tiles = np.concatenate(encoder.run(self._batches(item)))
        return self._join(item, torch.from_numpy(tiles).float()).numpy()

    def _batches(self, item: Item) -> list[Batch]:
        batches = super()._batches(item)
        if len(batches) < (tiles := self._tiles(item)):
            raise ValueError(f"the model needs {tiles} tiles of it, and it has {len(batches)}")
        # The processor pads each image of a prompt to the most tiles that any has.
        return batches[:tiles]

    def _tiles(self, item: Item) -> int:
        layouts = self.config.image_grid_pinpoints
        count = self._modelling().image_size_to_num_patches
        return count(item["image_sizes"], layouts, self.piece[-1])

    def _join(self, item: Item, tiles: torch.Tensor) -> torch.Tensor:
        config = self.config
        model = getattr(self._modelling(), type(config).__name__.replace("Config", "Model"))
        option = "vision_aspect_ratio"
        if config.model_type == "llava_next":
            option = "vision_feature_select_strategy"
        (joined,), _ = model.pack_image_features(
            SimpleNamespace(config=config),
            [tiles[:, :-1].contiguous()],
            item["image_sizes"][None],
            image_newline=tiles[0, -1],
            **{option: getattr(config, option)},
        )
        return joined

    def _modelling(self) -> ModuleType:
        kind = self.config.model_type
        return import_module(f"transformers.models.{kind}.modeling_{kind}")


@dataclass(frozen=True)
class PatchBatcher:
    """Feeds an encoder that takes an image of any size as a sequence of patches, as Qwen's do.

    The image is padded to the nearest of `lengths`, in tokens. The padding is masked, and changes
    no result. In a video, attention stays within each step in time, so each is a run of its own.
    """

    config: PreTrainedConfig
    lengths: Sequence[int]

    @property
    def merge(self) -> int:
        """How many patches along a side become one token."""
        return merge_size(self.config)

    def count_tokens(self, item: Item) -> int:
        """How many tokens the item makes. Raises a ValueError if the encoder cannot take it."""
        steps, height, width = self._patches(item).shape[:3]
        tokens = height * width // self.merge**2
        if tokens > max(self.lengths) or max(height, width) > MAX_GRID_SIDE:
            raise ValueError(
                f"it makes {tokens} tokens, and the encoder takes {max(self.lengths)}. "
                "Raise the processor's max_pixels, size or max_soft_tokens when the engine starts"
            )
        return steps * tokens

    def encode(self, item: Item, encoder: Encoder) -> np.ndarray:
        """Run the encoder on an image or a video, and return its embeddings, [tokens, width]."""
        patches = self._patches(item)
        _, height, width, _ = patches.shape
        tokens = height * width // self.merge**2
        bucket = min(length for length in self.lengths if length >= tokens)

        def padded(rows: torch.Tensor) -> np.ndarray:
            by_token = rows.reshape(tokens, -1, rows.shape[-1]).numpy()
            return np.pad(by_token, [(0, bucket - tokens), (0, 0), (0, 0)])[None]

        layout = self._layout(torch.tensor([[1, height, width]]))
        shared = {name: padded(rows) for name, rows in layout.items()}
        batches = ({names.PIXEL_VALUES: padded(step.float()), **shared} for step in patches)
        return np.concatenate([encoder.run([batch])[0][0, :tokens] for batch in batches])

    def _patches(self, item: Item) -> torch.Tensor:
        """The item as [steps in time, height, width, pixels], though in the order of its tokens."""
        vision = self.config.vision_config
        is_video = VIDEO_GRID in item
        pixels = item[VIDEO_PIXELS if is_video else names.PIXEL_VALUES]
        steps, height, width = grid_of(item)
        patch = 3 * vision.temporal_patch_size * vision.patch_size**2
        is_whole = min(steps, height, width) > 0 and not (height % self.merge or width % self.merge)
        fits = pixels.shape == (steps * height * width, patch) and (is_video or steps == 1)
        if not (is_whole and fits):
            raise ValueError("the processor's patches are not those of the model")
        if (frames := steps * vision.temporal_patch_size) > MAX_VIDEO_FRAMES:
            raise ValueError(f"it has {frames} frames, and the limit is {MAX_VIDEO_FRAMES}")
        return pixels.reshape(steps, height, width, patch)

    def _layout(self, grid: torch.Tensor) -> dict[str, torch.Tensor]:
        """The inputs that follow from an image's grid, such as positions. Each is [patches, n]."""
        from transformers import vision_utils

        vision = self.config.vision_config
        merge = self.merge
        positions = vision_utils.get_vision_position_ids(grid, merge).long()
        # Padding is segment 0, both of the whole image and of the windows.
        segments = torch.ones_like(positions)
        if window := getattr(vision, "window_size", None):
            tokens_per_side = window // merge // vision.patch_size
            row, column = (positions // merge // tokens_per_side).T
            segments[:, 1] += row * MAX_GRID_SIDE + column
        layout = {names.PATCH_POSITIONS: positions, names.SEGMENTS: segments}
        if mode := VISION_TYPES[self.config.model_type].interpolation:
            learnt = getattr(vision, "num_position_embeddings", None)
            side = math.isqrt(learnt) if learnt else vision.image_size // vision.patch_size
            indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
                grid, side, mode, align_corners=mode == "bilinear", spatial_merge_size=merge
            )
            layout |= {names.GRID_INDICES: indices.long(), names.GRID_WEIGHTS: weights.float()}
        return layout


class WholeImageBatcher(PatchBatcher):
    """A PatchBatcher for Pixtral, whose processor leaves the image whole."""

    def _patches(self, item: Item) -> torch.Tensor:
        patch = self.config.vision_config.patch_size
        merge = self.merge
        image = item[names.PIXEL_VALUES]
        channels, height, width = image.shape
        if channels != 3 or height % (patch * merge) or width % (patch * merge):
            raise ValueError("the processor's image is not a whole number of the model's tokens")
        cut = image.unflatten(2, (-1, merge, patch)).unflatten(1, (-1, merge, patch))
        by_token = cut.permute(1, 4, 2, 5, 0, 3, 6)
        return by_token.reshape(1, height // patch, width // patch, channels * patch**2)


class BudgetedBatcher(PatchBatcher):
    """A PatchBatcher for Gemma 4, whose processor gives the patches row by row, and pads them."""

    def _patches(self, item: Item) -> torch.Tensor:
        merge = self.merge
        pixels = item[names.PIXEL_VALUES]
        width, height = (item["pixel_position_ids"].amax(0) + 1).tolist()
        is_whole = min(height, width) > 0 and not (height % merge or width % merge)
        if not is_whole or pixels.shape[1] != 3 * self.config.vision_config.patch_size**2:
            raise ValueError("the processor's patches are not those of the model")
        cut = pixels[: height * width].reshape(height // merge, merge, width // merge, merge, -1)
        return cut.transpose(1, 2).reshape(1, height, width, -1)


Batcher = FixedSizeBatcher | PatchBatcher
_ANY_SIZE = {
    EncoderKind.PATCHES: PatchBatcher,
    EncoderKind.WHOLE_IMAGE: WholeImageBatcher,
    EncoderKind.BUDGETED_PATCHES: BudgetedBatcher,
}


def batcher_for(model: "ModelConfig", encoder: EncoderInfo, lengths: Sequence[int]) -> Batcher:
    """The batcher of a model's encoder. One that takes any size has buckets of these `lengths`."""
    piece = (encoder.piece, encoder.tokens_per_piece)
    if encoder.is_speech:
        return FixedSizeBatcher(names.INPUT_FEATURES, *piece)
    config = model.hf_config
    kind = VISION_TYPES[config.model_type].encoder
    if kind is EncoderKind.JOINED_TILES:
        return JoinedTileBatcher(names.PIXEL_VALUES, *piece, config)
    if kind is EncoderKind.TILES:
        return FixedSizeBatcher(names.PIXEL_VALUES, *piece)
    return _ANY_SIZE[kind](config, lengths)
