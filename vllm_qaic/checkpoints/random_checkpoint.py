"""Random weights in place of a checkpoint's, for `load_format="dummy"`."""

import functools
import re
import zlib
from collections.abc import Callable, Sequence

import torch

from vllm_qaic.checkpoints.checkpoint import Checkpoint, describe_config
from vllm_qaic.checkpoints.four_bit import Codes
from vllm_qaic.checkpoints.lazy import Lazy
from vllm_qaic.graph.stored_weights import FourBitLayout
from vllm_qaic.models.four_bit import four_bit_layouts
from vllm_qaic.store import JSON, Store

# Small enough that no activation overflows fp16.
_SPREAD = 0.02
_SCALES = re.compile(r"(weight|scale|scalar)$")


class RandomCheckpoint(Checkpoint):
    """A checkpoint with no files. Each weight follows from its name, alike on every host."""

    def identity(self, store: Store) -> dict[str, JSON]:
        """Its part of a cache key, which no real checkpoint shares."""
        return {"config": describe_config(self.config), "files": "random"}

    def digests(self, store: Store) -> list[str]:
        """One entry that no file's hash equals."""
        return ["random"]

    def saved_layers(self) -> int:
        """None is left over, since it has just the layers that the config asks for."""
        return 0

    def _tensors(self, empty: torch.nn.Module) -> dict[str, torch.Tensor]:
        # A tied weight is listed once, and transformers ties it again.
        parameters = dict(empty.named_parameters())
        tied = dict(empty.named_parameters(remove_duplicate=False)).keys() - parameters.keys()
        tensors: dict[str, torch.Tensor] = {
            name: self._weight(name, like.shape)
            for name, like in empty.state_dict().items()
            if name not in tied
        }
        for name, layout in four_bit_layouts(self.config).items():
            experts = [self._four_bit(f"{name}.{at}", layout) for at in range(layout.experts)]
            tensors[name] = torch.stack(experts) if experts else self._four_bit(name, layout)
        return tensors

    def _range(self, name: str, shape: Sequence[int]) -> tuple[float, float]:
        """The least and the largest value of a weight."""
        return -_SPREAD, _SPREAD

    def _weight(self, name: str, shape: torch.Size) -> Lazy:
        values = functools.partial(_random, name, shape, *self._range(name, shape))
        return Lazy(shape, torch.float32, values)

    def _four_bit(self, name: str, layout: FourBitLayout) -> Lazy:
        shape = (layout.width, layout.depth)
        codes = functools.partial(_random_codes, name, layout, self._range(name, shape)[1])
        tensor = Lazy(shape, torch.float32, functools.partial(_of, codes))
        tensor.four_bit = codes
        return tensor


class SensitiveCheckpoint(RandomCheckpoint):
    """Random weights with which each layer counts, so that a wrong result anywhere shows."""

    def identity(self, store: Store) -> dict[str, JSON]:
        """Its part of a cache key, which no other checkpoint shares."""
        return super().identity(store) | {"files": "sensitive"}

    def _tensors(self, empty: torch.nn.Module) -> dict[str, torch.Tensor]:
        tensors = super()._tensors(empty)
        # Gemma 4 leaves its scores' scale to a norm. Unscaled, any rounding would tip the softmax.
        for name, module in empty.named_modules():
            if (key := f"{name}.q_norm.weight") in tensors and getattr(module, "scaling", 0) == 1:
                shape = tensors[key].shape
                scale = shape[-1] ** -0.5
                values = functools.partial(_random, key, shape, 0.7 * scale, 1.3 * scale)
                tensors[key] = Lazy(shape, torch.float32, values)
        return tensors

    def _range(self, name: str, shape: Sequence[int]) -> tuple[float, float]:
        if len(shape) > 1:
            # A matmul then keeps the size of its input.
            spread = (3 / shape[-1]) ** 0.5
            return -spread, spread
        return (0.7, 1.3) if _SCALES.search(name) else (-0.1, 0.1)


def _random(name: str, shape: torch.Size, least: float, most: float) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).uniform_(least, most, generator=generator).bfloat16()


def _random_codes(name: str, layout: FourBitLayout, most: float) -> Codes:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    codes = torch.randint(1, 16, (layout.width, layout.depth), generator=generator).byte()
    groups = torch.arange(layout.depth) // layout.block
    if layout.reordered:
        groups = groups[torch.randperm(layout.depth, generator=generator)]
    each = torch.ones(layout.width, layout.depth // layout.block)
    return Codes(codes, each * most / 7, each * 8, groups)


def _of(codes: Callable[[], Codes]) -> torch.Tensor:
    return codes().weight()
