"""Attach the checkpoint's tensors to a traced graph, as external data no wider than they need."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from tqdm import tqdm

from vllm_qaic.checkpoints.four_bit import pack_bank
from vllm_qaic.checkpoints.lazy import Lazy, read_stored
from vllm_qaic.errors import CheckpointError, UnsupportedError
from vllm_qaic.export.gates import JOINED, PARTS
from vllm_qaic.export.trace import WEIGHT_PREFIX
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.precision import BEYOND_FP16, LARGEST_FP16
from vllm_qaic.graph.stored_weights import FourBitLayout, FourBitWeight, TransposedWeight
from vllm_qaic.graph.weight_file import WeightFile, row_pieces

# Smaller tensors stay float32, as do vectors, which the float32 nodes read.
_NARROW_FROM_ELEMENTS = 2**10
# fp16 has a step of 2**-24 near zero. Below this peak, that would lose more than rounding does.
_SMALLEST_FP16_PEAK = 2.0**-12

# How the graph reads a linear layer's weight, and a bank of experts.
_ACROSS = (1, 0)
_EACH_ACROSS = (0, 2, 1)

# Given a weight's name in the graph, its tensor, and the order of its axes if that changes.
_Store = Callable[[str, torch.Tensor, tuple[int, ...] | None], ir.Value]


def attach_weights(model: ir.Model, tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Write `tensors` into `folder`, and turn the graph's weight inputs into initializers."""
    editor = Editor(model, "weights")
    _make_initializers(editor, tensors, _Writer(editor, folder).store)


def declare_weights(
    model: ir.Model, tensors: Mapping[str, torch.Tensor], four_bit: Mapping[str, FourBitLayout]
) -> None:
    """Turn the graph's weight inputs into initializers that have a shape and no data."""
    editor = Editor(model, "weights")

    def absent(name: str, dtype: type, shape: tuple[int, ...]) -> ir.ExternalTensor:
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        return ir.ExternalTensor("absent", 0, None, kind, shape=ir.Shape(shape), name=name)

    def declare(name: str, tensor: torch.Tensor, axes: tuple[int, ...] | None) -> ir.Value:
        owner, _, own = name.removesuffix(".T").rpartition(".")
        layout = four_bit.get(f"{owner}.{JOINED if own in PARTS else own}")
        if axes in (_ACROSS, _EACH_ACROSS) and layout:
            layout = layout._replace(width=tensor.shape[-2])
            parts = (absent(f"{name}.{part}", kind, size) for part, kind, size in layout.parts())
            return editor.initializer(FourBitWeight(name, *parts))
        shape = (tensor.permute(axes) if axes else tensor).shape
        dtype = np.float32 if tensor.is_floating_point() else np.int64
        return editor.initializer(absent(name, dtype, tuple(shape)))

    _make_initializers(editor, tensors, declare)


class _Writer:
    """Writes each weight as 4-bit numbers, as fp16, or else as it is."""

    def __init__(self, editor: Editor, folder: Path) -> None:
        self._editor = editor
        self._file = WeightFile(folder)
        # The fp16 matrices so far, by the `id` of their tensors. A tied head shares its table's.
        self._tables: dict[int, ir.ExternalTensor] = {}

    def store(self, name: str, tensor: torch.Tensor, axes: tuple[int, ...] | None) -> ir.Value:
        """Write one weight, and give its initializer."""
        if axes == _ACROSS and id(tensor) in self._tables:
            return self._editor.initializer(TransposedWeight(name, self._tables[id(tensor)]))
        if axes in (_ACROSS, _EACH_ACROSS) and (packed := self._four_bit(name, tensor)):
            return self._editor.initializer(packed)
        data = read_stored(tensor)
        peak = _peak(name, data)
        is_short = data.element_size() == 2 or (isinstance(tensor, Lazy) and tensor.was_quantised)
        is_matrix = data.ndim > 1 and data.numel() >= _NARROW_FROM_ELEMENTS
        fits = peak == 0 or _SMALLEST_FP16_PEAK <= peak <= LARGEST_FP16
        dtype = data.dtype
        if data.is_floating_point():
            dtype = torch.float16 if is_short and is_matrix and fits else torch.float32
        data = data.permute(axes) if axes else data
        rows = torch.atleast_1d(data)
        pieces = (rows[at].contiguous().to(dtype).numpy() for at in row_pieces(rows.shape))
        stored = self._file.add(name, torch.empty(0, dtype=dtype).numpy().dtype, data.shape, pieces)
        if dtype == torch.float16 and not axes:
            self._tables[id(tensor)] = stored
        value = self._editor.initializer(stored)
        if peak > LARGEST_FP16 or (is_matrix and not fits):
            value.metadata_props[BEYOND_FP16] = "true"
        return value

    def _four_bit(self, name: str, tensor: torch.Tensor) -> FourBitWeight | None:
        packed = None
        if isinstance(tensor, Lazy) and tensor.four_bit:
            packed = tensor.four_bit().packed()
        elif isinstance(tensor, Lazy) and tensor.four_bit_bank:
            packed = pack_bank(tensor.four_bit_bank)
        if not packed:
            return None
        layout, arrays = packed
        parts = (
            self._file.add(f"{name}.{part}", dtype, shape, [array])
            for (part, dtype, shape), array in zip(layout.parts(), arrays, strict=True)
        )
        return FourBitWeight(name, *parts)


def _make_initializers(editor: Editor, tensors: Mapping[str, torch.Tensor], store: _Store) -> None:
    model = editor.model
    declared = [value for value in model.graph.inputs if str(value.name).startswith(WEIGHT_PREFIX)]
    for weight in tqdm(declared, desc="Exporting weights", unit="tensor", delay=2):
        model.graph.inputs.remove(weight)
        name = str(weight.name).removeprefix(WEIGHT_PREFIX)
        if name not in tensors:
            raise UnsupportedError(f"The model makes {name} as it runs, which cannot be exported.")
        tensor = tensors[name]
        transposes = [node for node in weight.consumers() if node.op_type == "Transpose"]
        if len(weight.uses()) > len(transposes):
            editor.replace(weight, store(name, tensor, None))
        # The card compresses only a weight that feeds its MatMul directly.
        for number, node in enumerate(transposes):
            axes = tuple(node.attributes.get_ints("perm", range(tensor.ndim)[::-1]))
            editor.replace(node.outputs[0], store(f"{name}.T{number or ''}", tensor, axes))
            model.graph.remove(node, safe=True)
    editor.finish()


def _peak(name: str, data: torch.Tensor) -> float:
    """The largest magnitude in a tensor. Raises a CheckpointError unless it is finite."""
    if not data.numel():
        return 0
    peak = float(torch.stack(torch.aminmax(data)).double().abs().max())
    if not np.isfinite(peak):
        raise CheckpointError(f"The checkpoint is damaged: {name} holds NaN or infinity.")
    return peak
