"""Fix every shape for one specialisation, and work out the small values that follow from them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from .compiler_inputs import Rejected, require
from .operator_rules import check_node

# Larger values decide no shape, so it is enough to know that they are constant.
_SMALL = 64


@dataclass(frozen=True)
class Known:
    """What the compiler knows of a tensor. It is `fixed` if no input's data can change it."""

    dtype: str
    shape: tuple
    fixed: bool = False
    data: bytes | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, tensor):
        dtype = tensor.dtype if isinstance(tensor, np.ndarray) else tensor.dtype.numpy()
        shape = tuple(tensor.shape)
        return cls(
            dtype.name, shape, True, tensor.tobytes() if math.prod(shape) <= _SMALL else None
        )

    @property
    def rank(self):
        return len(self.shape)

    @property
    def value(self):
        return (
            None if self.data is None else np.frombuffer(self.data, self.dtype).reshape(self.shape)
        )


class Folder:
    """Walks a graph and checks each node that it meets. Of an If, that is the chosen branch."""

    def __init__(self, graph, weights, opset):
        self._graph, self._opset = graph, opset
        self._weights = {name: Known.constant(tensor) for name, tensor in weights.items()}
        # Layers repeat, and so do specialisations.
        self._results = {}

    def fold(self, inputs):
        """Give what is known of each tensor, by name."""
        known = self._weights | inputs
        self._walk(self._graph, known)
        return known

    def _walk(self, graph, known):
        for node in graph.nodes:
            missing = [name for name in node.inputs if name and name not in known]
            require(not missing, f"{node.name} reads {missing}, which no earlier node gives")
            inputs = tuple(known[name] if name else None for name in node.inputs)
            if node.function == "CustomRMSNorm":
                inputs = _in_one_type(inputs)
            if node.branches:
                check_node(node, inputs)
                require(node.op == "If", f"The stand-in cannot compile {node.op}")
                branch = node.branches["then_branch" if inputs[0].value.all() else "else_branch"]
                self._walk(branch, known)
                results = [known[name] for name in branch.outputs]
            else:
                attributes = tuple(a.SerializeToString() for a in node.attributes.values())
                key = (node.op, node.function, node.built_in, len(node.outputs), attributes, inputs)
                if key not in self._results:
                    check_node(node, inputs)
                    self._results[key] = self._apply(node, inputs)
                results = self._results[key]
            known.update(zip(node.outputs, results, strict=True))

    def _apply(self, node, inputs):
        if node.op == "Constant":
            return [Known.constant(node.literal())]
        if node.op == "Shape":
            sizes = inputs[0].shape[node.get("start") : node.get("end")]
            return [Known.constant(np.array(sizes, np.int64))]
        if node.op == "MatMulNBits":
            return [Known(inputs[0].dtype, (*inputs[0].shape[:-1], node.get("N")))]
        # The vendor's graphs have these two in an opset that lacks them.
        if node.built_in and node.op == "Cast" and node.get("to") == onnx.TensorProto.UINT4:
            return [Known("uint4", inputs[0].shape, inputs[0].fixed)]
        if node.op == "DequantizeLinear" and node.get("block_size"):
            return [Known(inputs[1].dtype, inputs[0].shape)]
        if node.op == "Range":
            # The vendor's functions give it vectors of one element, which ONNX does not allow.
            inputs = [replace(tensor, shape=()) for tensor in inputs]

        given = {f"in{at}": tensor for at, tensor in enumerate(inputs) if tensor}
        names = [f"in{at}" if tensor else "" for at, tensor in enumerate(inputs)]
        proto = helper.make_node(node.op, names, [f"out{at}" for at in range(len(node.outputs))])
        proto.attribute.extend(node.attributes.values())
        try:
            results = self._infer(proto, given)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise Rejected(f"{node.op}: {error} (node {node.name})") from None
        small = all(None in r.shape or math.prod(r.shape) <= _SMALL for r in results)
        if small and all(tensor.data is not None for tensor in given.values()):
            return [Known.constant(array) for array in self._compute(proto, given)]
        unknown = any(None in result.shape for result in results)
        require(not unknown, f"{node.op}: the shape of the result is not fixed (node {node.name})")
        return results

    def _infer(self, proto, given):
        types = {name: _type(tensor) for name, tensor in given.items()}
        values = {
            name: onnx.numpy_helper.from_array(tensor.value)
            for name, tensor in given.items()
            if tensor.data is not None
        }
        schema = onnx.defs.get_schema(proto.op_type, self._opset)
        imports = [helper.make_opsetid("", self._opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, values, None, imports)
        fixed = all(tensor.fixed for tensor in given.values())
        return [_known(found[name].tensor_type, fixed) for name in proto.output]

    def _compute(self, proto, given):
        inputs = [helper.make_value_info(name, _type(tensor)) for name, tensor in given.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
        model = helper.make_model(
            helper.make_graph([proto], "fold", inputs, outputs),
            opset_imports=[helper.make_opsetid("", self._opset)],
            ir_version=8,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return session.run(None, {name: tensor.value for name, tensor in given.items()})


def _in_one_type(inputs):
    """The vendor's fp16 graphs mix types in the norm's body, so the compiler cannot mind that."""
    if all(tensor.dtype != "float16" for tensor in inputs):
        return inputs
    return tuple(Known("float16", t.shape) if t.dtype == "float32" else t for t in inputs)


def _type(tensor):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_type_proto(element, tensor.shape)


def _known(kind, fixed):
    sizes = tuple(d.dim_value if d.HasField("dim_value") else None for d in kind.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return Known(dtype, sizes if kind.HasField("shape") else (None,), fixed)
