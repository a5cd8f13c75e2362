"""An export's weights, which are float32 matrices to every pass and smaller on the disk.

A weight's value has the type float32. Its tensor may be fp16, or a `DerivedWeight`. Each back end
converts it as it writes its program.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.weight_file import DerivedWeight, map_tensor, row_pieces

# Beside the graph: where the parts of each derived weight are.
_PARTS_FILE = "derived_weights.json"


class TransposedWeight(DerivedWeight):
    """A tied head, which is the embedding table read across."""

    def __init__(self, name: str, table: ir.ExternalTensor) -> None:
        super().__init__(name, table.dtype, table.shape.numpy()[::-1], [table])

    def numpy(self) -> np.ndarray:
        """A view of the table's file."""
        return map_tensor(self.parts[0]).T


class FourBitLayout(NamedTuple):
    """The sizes of a 4-bit weight, in the form that MatMulNBits or ExpertMatMul takes."""

    depth: int
    width: int
    # How many of a column's elements share a scale and a zero point.
    block: int
    # Whether `g_idx` says which those are. Otherwise they are consecutive.
    reordered: bool = False
    # How many such matrices a bank of experts has, or 0 for a linear layer.
    experts: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that it stands for."""
        return (self.experts, self.depth, self.width) if self.experts else (self.depth, self.width)

    @property
    def elements(self) -> int:
        """How many numbers that weight has."""
        return math.prod(self.shape)

    def parts(self) -> list[tuple[str, type, tuple[int, ...]]]:
        """The name, type and shape of each tensor, in the order of the operator's inputs."""
        blocks = self.depth // self.block
        if self.experts:
            return [
                ("qweight", np.uint8, (self.experts, self.width, self.depth // 2)),
                ("scales", np.float32, (self.experts, self.width, blocks)),
                ("qzeros", np.uint8, (self.experts, self.width, blocks // 2)),
            ]
        parts: list[tuple[str, type, tuple[int, ...]]] = [
            ("qweight", np.uint8, (self.width, blocks, self.block // 2)),
            ("scales", np.float32, (self.width * blocks,)),
            ("qzeros", np.uint8, (self.width * -(-blocks // 2),)),
            ("g_idx", np.int32, (self.depth,)),
        ]
        return parts if self.reordered else parts[:-1]

    def size(self, scale_bytes: float) -> float:
        """Its bytes, where a scale takes `scale_bytes`."""
        return sum(
            int(np.prod(shape)) * (scale_bytes if name == "scales" else np.dtype(dtype).itemsize)
            for name, dtype, shape in self.parts()
        )


class FourBitWeight(DerivedWeight):
    """A [depth, width] weight, or one for each expert, that is stored as its layout's parts."""

    def __init__(self, name: str, *parts: ir.ExternalTensor) -> None:
        if len(parts[1].shape) == 3:
            experts, width, blocks = parts[1].shape.numpy()
            depth = 2 * parts[0].shape.numpy()[2]
            self.layout = FourBitLayout(depth, width, depth // blocks, experts=experts)
        else:
            width, blocks, half = parts[0].shape.numpy()
            self.layout = FourBitLayout(blocks * half * 2, width, half * 2, len(parts) == 4)
        super().__init__(name, ir.DataType.FLOAT, self.layout.shape, parts)

    def numpy(self) -> np.ndarray:
        """The numbers that it stands for."""
        depth, width, block, _, experts = self.layout
        columns = width * max(1, experts)
        codes, scales, zeros, *order = map(map_tensor, self.parts)
        groups = order[0] if order else np.arange(depth) // block
        codes, scales, zeros = (part.reshape(columns, -1) for part in (codes, scales, zeros))
        by_column = np.empty((columns, depth), np.float32)
        for rows in row_pieces(by_column.shape):
            steps = unpack_nibbles(codes[rows]).astype(np.float32)
            steps -= unpack_nibbles(zeros[rows])[:, groups]
            by_column[rows] = steps * scales[rows][:, groups]
        return by_column.reshape(experts, width, depth).swapaxes(1, 2) if experts else by_column.T


def pack_nibbles(numbers: np.ndarray) -> np.ndarray:
    """Put each row's numbers two to a byte, the first in the low half."""
    padded = np.pad(numbers.astype(np.uint8, copy=False), [(0, 0), (0, numbers.shape[1] % 2)])
    return padded[:, ::2] | padded[:, 1::2] << 4


def unpack_nibbles(packed: np.ndarray) -> np.ndarray:
    """Undo `pack_nibbles`."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


_KINDS: dict[str, type] = {"transposed": TransposedWeight, "four_bit": FourBitWeight}


def save_export(model: ir.Model, folder: Path) -> None:
    """Save a graph whose weights are in `folder` already."""
    kinds = {cls: kind for kind, cls in _KINDS.items()}
    derived = {}
    for name, value in model.graph.initializers.items():
        if isinstance(tensor := value.const_value, DerivedWeight):
            derived[name] = [kinds[type(tensor)], [_describe(part) for part in tensor.parts]]
    (folder / _PARTS_FILE).write_text(json.dumps(derived), encoding="utf-8")
    ir.save(model, folder / names.GRAPH_FILE)


def load_export(folder: Path) -> ir.Model:
    """Load what `save_export` wrote. No weight is read."""
    model = ir.load(folder / names.GRAPH_FILE)
    weights = model.graph.initializers
    for name, (kind, described) in json.loads((folder / _PARTS_FILE).read_bytes()).items():
        parts = [_locate(part, folder) for part in described]
        weights[name].const_value = _KINDS[kind](name, *parts)
    for value in weights.values():
        if value.dtype == ir.DataType.FLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
    return model


def _locate(described: list[Any], folder: Path) -> ir.ExternalTensor:
    name, dtype, shape, location, offset, length = described
    return ir.ExternalTensor(
        location,
        offset,
        length,
        ir.DataType(dtype),
        shape=ir.Shape(shape),
        name=name,
        base_dir=folder,
    )


def _describe(part: ir.ExternalTensor) -> list[object]:
    place = [str(part.location), part.offset, part.length]
    return [part.name, int(part.dtype), part.shape.numpy(), *place]
