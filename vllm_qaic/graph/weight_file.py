"""ONNX external data, written and read a piece at a time so that memory stays flat."""

import math
import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

# The vendor's tools split their data files at this size too.
MAX_FILE_BYTES = 10 * 2**30
# Long tensors are handled in pieces of about this many elements.
PIECE_ELEMENTS = 2**22


class DerivedWeight(ir.ExternalTensor):
    """A weight with no bytes of its own, which `numpy` works out from the stored `parts`."""

    def __init__(
        self,
        name: str,
        dtype: ir.DataType,
        shape: Sequence[int],
        parts: Sequence[ir.ExternalTensor],
    ) -> None:
        super().__init__("derived", 0, None, dtype, shape=ir.Shape(shape), name=name)
        self.parts = parts


class WeightFile:
    """Appends tensors to `<stem>_<n>.onnx.data` files in a folder."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self._folder = folder
        self._stem = stem
        self._number = 0
        self._size = 0

    def add(
        self, name: str, dtype: DTypeLike, shape: Sequence[int], pieces: Iterable[np.ndarray]
    ) -> ir.ExternalTensor:
        """Append a tensor, given as consecutive slices of its first axis."""
        length = math.prod(shape) * np.dtype(dtype).itemsize
        if self._size and self._size + length > MAX_FILE_BYTES:
            self._number += 1
            self._size = 0
        location = f"{self._stem}_{self._number}.onnx.data"
        # Page-aligned tensors can be memory-mapped by their readers.
        padding = -self._size % mmap.PAGESIZE
        with (self._folder / location).open("ab") as file:
            file.write(bytes(padding))
            for piece in pieces:
                file.write(np.ascontiguousarray(piece, dtype).data)
        offset = self._size + padding
        self._size = offset + length
        return ir.ExternalTensor(
            location,
            offset,
            length,
            ir.DataType.from_numpy(np.dtype(dtype)),
            shape=ir.Shape(shape),
            name=name,
            base_dir=self._folder,
        )

    def adopt(self, graph: ir.Graph) -> None:
        """Copy in the graph's large tensors that live elsewhere, so the folder stands alone.

        Each is written in its value's type, which widens a weight that was stored as fp16.
        """
        for owner in (graph, *graph.subgraphs()):
            for name, value in owner.initializers.items():
                if self._must_write(value):
                    array = read_weight(value)
                    rows = np.atleast_1d(array)
                    pieces = (rows[piece] for piece in row_pieces(rows.shape))
                    dtype = array.dtype if value.dtype is None else value.dtype.numpy()
                    value.const_value = self.add(name, dtype, array.shape, pieces)

    def _must_write(self, value: ir.Value) -> bool:
        tensor = value.const_value
        if tensor is None:
            return False
        if isinstance(tensor, DerivedWeight) or value.dtype not in (None, tensor.dtype):
            return True
        if isinstance(tensor, ir.ExternalTensor):
            return Path(tensor.base_dir) != self._folder
        return tensor.nbytes > mmap.PAGESIZE


def row_pieces(shape: Sequence[int]) -> list[slice]:
    """Cut the first axis into slices of about `PIECE_ELEMENTS` elements."""
    step = max(1, PIECE_ELEMENTS // max(1, math.prod(shape[1:])))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def read_weight(value: ir.Value) -> np.ndarray:
    """An initializer's data, in the type in which it is stored: a float32 weight may be fp16."""
    tensor = value.const_value
    if tensor is None:
        raise ValueError(f"{value.name} is not a constant")
    if isinstance(tensor, ir.ExternalTensor) and not isinstance(tensor, DerivedWeight):
        return map_tensor(tensor)
    return tensor.numpy()


def map_tensor(tensor: ir.ExternalTensor) -> np.ndarray:
    """External data, memory-mapped for as long as the array lives."""
    mapped = np.memmap(
        tensor.path, tensor.dtype.numpy(), "r", tensor.offset or 0, tensor.shape.numpy()
    )
    return np.asarray(mapped)
