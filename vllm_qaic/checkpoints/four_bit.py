"""The numbers of a 4-bit weight, packed as the graph takes them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from vllm_qaic.graph.precision import LARGEST_FP16
from vllm_qaic.graph.stored_weights import FourBitLayout, pack_nibbles
from vllm_qaic.models.four_bit import LARGEST_BLOCK, SMALLEST_BLOCK, largest_bank_block

_LARGEST_CODE = 15


class Codes(NamedTuple):
    """A weight [width, depth] that is `(codes - zeros[:, groups]) * scales[:, groups]`."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    groups: torch.Tensor

    def weight(self) -> torch.Tensor:
        """The weight in float32."""
        return (self.codes.float() - self.zeros[:, self.groups]) * self.scales[:, self.groups]

    def packed(
        self, largest_block: int = LARGEST_BLOCK
    ) -> tuple[FourBitLayout, list[np.ndarray]] | None:
        """The inputs of MatMulNBits, or None if it cannot hold this weight."""
        width, depth = self.codes.shape
        groups = self.groups.numpy()
        block = math.gcd(largest_block, *np.bincount(groups).tolist())
        # Written so that NaN fails too.
        if block < SMALLEST_BLOCK or not self.scales.abs().max() * _LARGEST_CODE <= LARGEST_FP16:
            return None
        order = np.argsort(groups, kind="stable")
        of_block = groups[order[::block]]
        blocks = np.argsort(order) // block
        reordered = bool((blocks != np.arange(depth) // block).any())
        parts = [
            pack_nibbles(self.codes.numpy()),
            self.scales.numpy()[:, of_block],
            pack_nibbles(self.zeros.numpy()[:, of_block]),
        ]
        return FourBitLayout(depth, width, block, reordered), parts + [blocks] * reordered


# For each expert, the weights whose outputs lie side by side in its matrix, such as gate and up.
Bank = list[list[Callable[[], Codes]]]


def pack_bank(bank: Bank) -> tuple[FourBitLayout, list[np.ndarray]] | None:
    """A bank's codes, scales and zero points, or None unless all its blocks are alike, in order."""
    layouts = []
    pieces = []
    for codes in (read() for expert in bank for read in expert):
        packed = codes.packed(largest_bank_block(codes.codes.shape[1]))
        if packed is None or packed[0].reordered:
            return None
        layouts.append(packed[0])
        pieces.append(packed[1])
    if len({layout.block for layout in layouts}) > 1:
        return None
    width = sum(layout.width for layout in layouts) // len(bank)
    parts = [np.concatenate(same) for same in zip(*pieces, strict=True)]
    return layouts[0]._replace(width=width, experts=len(bank)), parts
