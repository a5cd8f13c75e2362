"""Work out a node's output shapes from its inputs', as a compiler does for a specialisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from vllm_qaic.graph import names

# Shapes are computed from tensors no longer than this.
_LONGEST_KNOWN = 16
_KNOWN_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class Static(NamedTuple):
    """What is known of a tensor before any run."""

    shape: tuple[int, ...]
    dtype: ir.DataType
    # Its elements, if it is short, holds integers and depends on no run's data.
    elements: tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> "Static":
        """For a constant. A weight's data is not read."""
        static = cls(tuple(tensor.shape.numpy()), tensor.dtype)
        if static._can_be_known() and not isinstance(tensor, ir.ExternalTensor):
            return static._replace(elements=tuple(tensor.numpy().ravel().tolist()))
        return static

    def _can_be_known(self) -> bool:
        return self.size <= _LONGEST_KNOWN and self.dtype in _KNOWN_TYPES

    def _array(self) -> np.ndarray:
        return np.array(self.elements, self.dtype.numpy()).reshape(self.shape)


def infer(node: ir.Node, inputs: Sequence[Static | None]) -> list[Static]:
    """The outputs of a standard operator. None stands for an optional input that is left out."""
    given = {f"in{index}": static for index, static in enumerate(inputs) if static}
    if node.op_type == "Shape":
        start = node.attributes.get_int("start", 0)
        sizes = given["in0"].shape[start : node.attributes.get_int("end")]
        return [Static((len(sizes),), ir.DataType.INT64, sizes)]
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        # The plugin's functions take only floats as attributes, and read each by a Constant.
        return [Static((), ir.DataType.FLOAT)]

    proto = onnx.helper.make_node(
        node.op_type,
        [f"in{index}" if static else "" for index, static in enumerate(inputs)],
        [f"out{index}" for index in range(len(node.outputs))],
    )
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    known = {name: s._array() for name, s in given.items() if s.elements is not None}
    types = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, names.OPSET),
        proto,
        {name: onnx.helper.make_tensor_type_proto(s.dtype, s.shape) for name, s in given.items()},
        {name: onnx.numpy_helper.from_array(array) for name, array in known.items()},
    )
    outputs = [_read_type(node, types[name].tensor_type) for name in proto.output]
    if len(known) == len(given) and all(output._can_be_known() for output in outputs):
        arrays = ReferenceEvaluator(proto, opsets={"": names.OPSET}).run(None, known)
        return [Static.of(ir.tensor(np.asarray(array))) for array in arrays]
    return outputs


def _read_type(node: ir.Node, tensor: onnx.TypeProto.Tensor) -> Static:
    if not (
        tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    ):
        raise ValueError(f"the shape of {node.op_type} (node {node.name}) is not fixed")
    return Static(tuple(dim.dim_value for dim in tensor.shape.dim), ir.DataType(tensor.elem_type))
