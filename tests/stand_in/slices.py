"""Slices of retained state: which are valid, and where a sound or a faulty card puts them."""

import re

import numpy as np

from .bindings import BLOCK, BLOCK_BYTES, decode_mxint8
from .status import QStatus, require

_SLOT, _START = "batch_index", "ctx_start"
# By fault: the parameter along whose axis a write lands one place too far.
_SHIFTED = {"misplaced": _START, "wrong slot": _SLOT}


class Slice:
    """The host's `array`, and the part of a retained tensor that it fills or is filled from."""

    def __init__(self, binding, array, specs, values, behaviour):
        self.binding, self.array = binding, array
        name = binding.name
        require(binding.retained, f"{name} is not retained")
        spec = next((spec for spec in specs if re.fullmatch(spec["Name"], name)), None)
        require(spec, f"No BufferSpec matches {name}")
        require(spec["ElemSize"] == binding.dtype.itemsize, f"{name}: wrong ElemSize")
        axes = [axis["start"] for axis in spec["DimSpecs"]]
        self._starts = [values.get(axis, axis) for axis in axes]
        self._check_range()

        self.ctx_start = int(values[_START]) if _START in axes else 0
        refused = behaviour == "refused" or (behaviour == "only at 0" and self.ctx_start)
        require(not refused, f"{name}: the slice is not supported", QStatus.QS_UNSUPPORTED)
        if behaviour == "start ignored" and self.ctx_start:
            self._starts[axes.index(_START)] = 0
        if behaviour == "uploads to slot 0" and binding.is_input and _SLOT in axes:
            self._starts[axes.index(_SLOT)] = 0
        shifted = _SHIFTED.get(behaviour)
        self._shifted_axis = axes.index(shifted) if shifted in axes else None

    def _check_range(self):
        name, starts, shape = self.binding.name, self._starts, self.array.shape
        limits = self.binding.shapes[0]
        require(len(starts) == len(shape) == len(limits), f"{name}: wrong number of axes")
        for start, size, limit in zip(starts, shape, limits, strict=True):
            require(isinstance(start, int | np.integer), f"{name}: no value for {start}")
            require(0 <= start < start + size <= limit, f"{name}: the slice is out of range")
        if self.binding.packed:
            whole = starts[-1] % BLOCK_BYTES == shape[-1] % BLOCK_BYTES == 0
            require(whole, f"{name}: the slice cuts a block")

    def _region(self):
        edges = [(at, at + size) for at, size in zip(self._starts, self.array.shape, strict=True)]
        if self.binding.packed:
            edges[-1] = [edge // BLOCK_BYTES * BLOCK for edge in edges[-1]]
        return [slice(*pair) for pair in edges]

    def write(self, state):
        tensor, region = state[self.binding.state_name], self._region()
        values = decode_mxint8(self.array) if self.binding.packed else self.array
        values = values[..., : tensor[tuple(region)].shape[-1]]
        if (axis := self._shifted_axis) is not None:
            region[axis] = (np.arange(region[axis].start, region[axis].stop) + 1) % tensor.shape[
                axis
            ]
        tensor[tuple(region)] = values

    def read(self, state):
        tensor = state[self.binding.state_name]
        self.array[...] = self.binding.to_host(tensor[tuple(self._region())])
