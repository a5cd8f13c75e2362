"""Write each node in the way that the vendor's exporter does, where ONNX has several.

The card's compiler descends from Glow, which ignores or misreads the other ways.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import inputs_of
from vllm_qaic.graph.operators import constant_numbers

_LITERALS = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}
_BEYOND_ANY_RANK = 64


def respell(model: ir.Model) -> None:
    """Change a flat graph whose shapes are inferred, and its cache functions. No name is lost."""
    speller = _Speller()
    functions = (f for f in model.functions.values() if f.domain == names.CACHE_DOMAIN)
    for owner in (model.graph, *(function.graph for function in functions)):
        for node in list(owner.all_nodes()):
            if fix := getattr(speller, node.op_type.lower(), None):
                fix(node)


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _length(vector: ir.Value) -> int | None:
    length = vector.shape[0] if vector.shape else len(constant_numbers(vector))
    return length if isinstance(length, int) and length else None


class _Speller:
    """Has a method for each operator that may need another spelling."""

    def __init__(self) -> None:
        self._names = (f"spelling/{number}" for number in itertools.count())

    def constant(self, node: ir.Node) -> None:
        """A tensor in `value`."""
        for name in _LITERALS.keys() & node.attributes.keys():
            numbers = np.array(node.attributes.pop(name).value, _LITERALS[name])
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(numbers))

    def reshape(self, node: ir.Node) -> None:
        """No `allowzero`, which matters only for empty tensors."""
        node.attributes.pop("allowzero", None)

    def shape(self, node: ir.Node) -> None:
        """The whole shape, and then the sizes that are wanted."""
        if not node.attributes:
            return
        (data,) = inputs_of(node)
        start = node.attributes.get_int("start", 0)
        end = node.attributes.get_int("end", _BEYOND_ANY_RANK)
        rank = _rank(data) or (end if 0 <= start < end < _BEYOND_ANY_RANK else None)
        whole = self._before(node, "Shape", [data], ir.DataType.INT64)
        node.attributes.clear()
        node.op_type = "Gather" if rank else "Slice"
        bounds = [range(rank)[start:end]] if rank else [[start], [end], [0]]
        self._connect(node, [whole, *(self._integers(node, numbers) for numbers in bounds)])

    def slice(self, node: ir.Node) -> None:
        """With its axes."""
        data, starts, ends, axes, steps = (*node.inputs, None, None)[:5]
        if axes is None and starts is not None and (count := _length(starts)):
            axes = self._integers(node, range(count))
            self._connect(node, [data, starts, ends, axes, *([steps] if steps else [])])

    def expand(self, node: ir.Node) -> None:
        """To a shape that has every axis of the data."""
        data, sizes = inputs_of(node)
        if (length := _length(sizes)) and (missing := (_rank(data) or 0) - length) > 0:
            parts = [self._integers(node, [1] * missing), sizes]
            node.replace_input_with(1, self._before(node, "Concat", parts, sizes.dtype, axis=0))

    def matmul(self, node: ir.Node) -> None:
        """Of equal ranks, but for a linear layer."""
        factors = inputs_of(node)
        first, second = map(_rank, factors)
        is_linear = second == 2 and (first == 3 or factors[1].is_initializer())
        if first and second and min(first, second) > 1 and second != first and not is_linear:
            at = int(second < first)
            inputs = [factors[at], self._integers(node, range(abs(first - second)))]
            node.replace_input_with(at, self._before(node, "Unsqueeze", inputs, factors[at].dtype))

    def _integers(self, reader: ir.Node, numbers: Sequence[int]) -> ir.Value:
        tensor = ir.tensor(np.array(numbers, np.int64))
        return self._before(reader, "Constant", [], ir.DataType.INT64, value=tensor)

    def _before(
        self,
        reader: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value],
        dtype: ir.DataType | None,
        **attributes: int | ir.TensorProtocol,
    ) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=next(self._names))
        (output,) = node.outputs
        output.name = f"{node.name}.0"
        output.type = None if dtype is None else ir.TensorType(dtype)
        reader.prepend(node)
        return output

    def _connect(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
        node.resize_inputs(len(inputs))
        for at, value in enumerate(inputs):
            node.replace_input_with(at, value)
