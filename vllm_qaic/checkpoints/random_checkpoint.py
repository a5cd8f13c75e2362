"""Random weights in place of a checkpoint's, for `load_format="dummy"`."""

import functools
import zlib
from collections.abc import Callable

import torch

from vllm_qaic.checkpoints.checkpoint import Checkpoint, describe_config
from vllm_qaic.checkpoints.four_bit import Codes
from vllm_qaic.checkpoints.lazy import Lazy
from vllm_qaic.graph.stored_weights import FourBitLayout
from vllm_qaic.models.four_bit import four_bit_layouts
from vllm_qaic.store import JSON, Store

# Small enough that no activation overflows fp16.
_SPREAD = 0.02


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
            name: Lazy(like.shape, torch.float32, functools.partial(_random, name, like.shape))
            for name, like in empty.state_dict().items()
            if name not in tied
        }
        for name, layout in four_bit_layouts(self.config).items():
            experts = [_random_four_bit(f"{name}.{at}", layout) for at in range(layout.experts)]
            tensors[name] = torch.stack(experts) if experts else _random_four_bit(name, layout)
        return tensors


def _random_four_bit(name: str, layout: FourBitLayout) -> Lazy:
    codes = functools.partial(_random_codes, name, layout)
    tensor = Lazy((layout.width, layout.depth), torch.float32, functools.partial(_of, codes))
    tensor.four_bit = codes
    return tensor


def _random(name: str, shape: torch.Size) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape).uniform_(-_SPREAD, _SPREAD, generator=generator).bfloat16()


def _random_codes(name: str, layout: FourBitLayout) -> Codes:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    codes = torch.randint(1, 16, (layout.width, layout.depth), generator=generator).byte()
    groups = torch.arange(layout.depth) // layout.block
    if layout.reordered:
        groups = groups[torch.randperm(layout.depth, generator=generator)]
    each = torch.ones(layout.width, layout.depth // layout.block)
    return Codes(codes, each * _SPREAD / 7, each * 8, groups)


def _of(codes: Callable[[], Codes]) -> torch.Tensor:
    return codes().weight()
