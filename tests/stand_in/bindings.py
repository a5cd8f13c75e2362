"""How a graph's tensors look to the host."""

import math

import numpy as np

from .messages import API

_TYPES = {
    "float32": "FLOAT_TYPE",
    "float16": "FLOAT_16_TYPE",
    "int32": "INT32_I_TYPE",
    "int64": "INT64_I_TYPE",
    "int8": "INT8_TYPE",
    "bool": "INT8_TYPE",
    "mxint8": "INT8_Q_TYPE",
}
BLOCK, BLOCK_BYTES, NAN_SCALE = 32, 33, 255


class Binding:
    """One input or output, in the type and shapes that the host gives or gets."""

    def __init__(self, tensor, exact_state):
        self.name, self.is_input, self.retained = (
            tensor["name"],
            tensor["input"],
            tensor["retained"],
        )
        self.state_name = self.name.removesuffix("_RetainedState")
        self.graph_dtype = np.dtype(tensor["dtype"].replace("float16", "float32"))
        self.graph_shapes = [tuple(shape) for shape in tensor["shapes"]]
        form = tensor["precision"] or tensor["dtype"]
        if form == "float" or (form == "float16" and self.retained and exact_state):
            form = "float32"
        self.type, self.packed = API[_TYPES[form]], form == "mxint8"
        self.dtype = np.dtype("int8" if form in ("mxint8", "bool") else form)
        self.shapes = [shape or (1,) for shape in self.graph_shapes]
        if self.packed:
            self.shapes = [(*s[:-1], -(-s[-1] // BLOCK) * BLOCK_BYTES) for s in self.shapes]
        # Nothing says which specialisation a binding's own dims are from, so here they fit none.
        self.dims = tuple(
            max(axis) + (len(set(axis)) > 1) for axis in zip(*self.shapes, strict=True)
        )
        self.may_be_empty = self.retained
        self.size = math.prod(self.dims) * self.dtype.itemsize

    def accepts(self, dtype):
        return dtype == self.dtype or dtype == self.graph_dtype == np.bool_

    def to_host(self, array):
        return encode_mxint8(array) if self.packed else array.astype(self.dtype, copy=False)

    def to_graph(self, array, specialization):
        shape = self.graph_shapes[specialization]
        if self.packed:
            array = decode_mxint8(array)[..., : shape[-1]]
        return array.astype(self.graph_dtype).reshape(shape)


def describe(bindings):
    descriptor = API["IoDesc"]()
    for index, binding in enumerate(bindings):
        descriptor.selected_set.bindings.add(
            name=binding.name,
            index=index,
            dir=API["BUFFER_IO_TYPE_INPUT" if binding.is_input else "BUFFER_IO_TYPE_OUTPUT"],
            type=binding.type,
            dims=binding.dims,
            size=binding.size,
            is_partial_buf_allowed=binding.may_be_empty,
        )
    for shapes in zip(*(binding.shapes for binding in bindings), strict=True):
        allowed = descriptor.allowed_shapes.add()
        for binding, shape in zip(bindings, shapes, strict=True):
            allowed.shapes.add(type=binding.type, dims=shape)
    return descriptor.SerializeToString()


def encode_mxint8(values):
    """Each block becomes its 32 elements, then its scale."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)]
    blocks = np.pad(values.astype(np.float64), padding).reshape(*values.shape[:-1], -1, BLOCK)
    finite = np.isfinite(blocks).all(-1, keepdims=True)
    blocks = np.where(finite, blocks, 0)
    exponents = np.clip(np.frexp(np.abs(blocks).max(-1, keepdims=True))[1] - 1, -127, 127)
    elements = np.clip(np.rint(np.ldexp(blocks, 6 - exponents)), -127, 127).astype(np.int8)
    scales = np.where(finite, exponents + 127, NAN_SCALE).astype(np.uint8).view(np.int8)
    return np.concatenate([elements, scales], -1).reshape(*values.shape[:-1], -1)


def decode_mxint8(packed):
    blocks = packed.reshape(*packed.shape[:-1], -1, BLOCK_BYTES)
    scales = blocks[..., BLOCK:].astype(np.int32) % 256
    values = np.ldexp(blocks[..., :BLOCK].astype(np.float64), scales - 127 - 6)
    values = np.where(scales == NAN_SCALE, np.nan, values)
    return values.astype(np.float32).reshape(*packed.shape[:-1], -1)
