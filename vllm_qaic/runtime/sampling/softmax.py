"""A row's softmax, summarised by block so that later steps can skip most of the vocabulary."""

import math
from typing import NamedTuple

import numpy as np

from vllm_qaic.runtime.sampling.kernel import (
    MASKED,
    Floats,
    exp2,
    from_ordinal,
    kernel,
    summing_kernel,
    to_ordinal,
)

BLOCK = 256
_LARGEST = np.finfo(np.float32).max
# Far below what a 53-bit draw can pick, and far above the slow subnormal floats.
_LEAST_POWER = np.float32(-100)


class Workspace(NamedTuple):
    """Buffers for one row, reused from row to row so that they stay in the processor's cache."""

    weights: Floats  # per token: its probability over that of the likeliest token
    peaks: Floats  # per block: the largest logit
    masses: Floats  # per block: the sum of the weights still in play

    @classmethod
    def for_vocabulary(cls, size: int) -> "Workspace":
        """Buffers for rows of `size` logits."""
        blocks = math.ceil(size / BLOCK)
        return cls(*(np.empty(length, np.float32) for length in (size, blocks, blocks)))


@kernel
def block_of(values: Floats, block: int) -> Floats:
    """A view of the entries in one block of the vocabulary."""
    return values[block * BLOCK : (block + 1) * BLOCK]


@kernel
def _largest(values: Floats) -> np.float32:
    best = to_ordinal(MASKED)
    for index in range(len(values)):
        best = max(best, to_ordinal(values[index]))
    return from_ordinal(best)


@kernel
def repair(row: Floats) -> None:
    """Mask NaN, and turn +inf into the largest float."""
    for token in range(len(row)):
        logit = row[token]
        row[token] = min(logit, _LARGEST) if logit > MASKED else MASKED


@kernel
def find_peaks(row: Floats, peaks: Floats) -> np.float32:
    """Fill `peaks` and return the largest logit, which is finite unless all are masked.

    A NaN with its sign bit set stays in the row; it fails every comparison, so it is never kept.
    """
    for block in range(len(peaks)):
        logits = block_of(row, block)
        peak = _largest(logits)
        if not peak <= _LARGEST:
            repair(logits)
            peak = _largest(logits)
        peaks[block] = peak
    return _largest(peaks)


@summing_kernel
def weigh(
    row: Floats, work: Workspace, peak: np.float32, temperature: float, floor: np.float32
) -> float:
    """Weigh the tokens at or above `floor` and return their total.

    A block that lies wholly below the floor gets no mass, and its weights are left stale.
    """
    scale = np.float32(1 / (math.log(2) * temperature))
    total = 0.0
    for block in range(len(work.peaks)):
        mass = np.float32(0)
        if work.peaks[block] >= floor:
            logits = block_of(row, block)
            weights = block_of(work.weights, block)
            for index in range(len(logits)):
                power = (logits[index] - peak) * scale
                kept = (logits[index] >= floor) & (power > _LEAST_POWER)
                weight = exp2(power if kept else _LEAST_POWER)
                weight = weight if kept else np.float32(0)
                weights[index] = weight
                mass += weight
        work.masses[block] = mass
        total += float(mass)
    return total
