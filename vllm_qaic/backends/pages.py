"""Large arrays in pages of their own."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike


def mapped_zeros(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An array of zeros in an anonymous memory map.

    It takes memory only as it is written, and gives all of it back, which malloc may not.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    # With huge pages, the first token of each head would take the memory of its whole context.
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(tuple(shape), dtype, pages)
