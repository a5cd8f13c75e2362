"""What -convert-to-fp16 does. Unless the setting `fp16` is on, the arithmetic is float32."""

import itertools

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .compiler_inputs import RETAINED, require

LARGEST, SMALLEST_NORMAL = 65504, np.float32(2**-14)
_PIECE = 2**22


def check_range(graph, weights, float32):
    """Infinities are kept, but a finite constant must fit unless all its readers are float32."""
    nodes = [node for node in graph.walk() if not node.built_in]
    narrow = {name for node in nodes if float32.isdisjoint(node.origin) for name in node.inputs}
    literals = {n.outputs[0]: n.literal() for n in nodes if n.op.startswith("Constant")}
    for name in sorted(narrow & (weights.keys() | literals.keys())):
        values = (literals[name] if name in literals else weights[name].numpy()).reshape(-1)
        for at in range(0, values.size if values.dtype == np.float32 else 0, _PIECE):
            sizes = np.abs(values[at : at + _PIECE])
            beyond = sizes[(sizes > LARGEST) & (sizes < np.inf)]
            require(not beyond.size, f"The constant {name} is beyond float16: {beyond[:1]}")


def widen(model):
    """Compute the float16 parts of a graph in float32 too."""
    half, wide = ir.DataType.FLOAT16, ir.DataType.FLOAT
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    for value in values:
        if (stored := value.const_value).dtype == half:
            value.const_value = ir.LazyTensor(
                lambda stored=stored: ir.tensor(stored.numpy().astype(np.float32)),
                wide,
                stored.shape,
                name=stored.name,
            )
    for owner in (model.graph, *model.functions.values()):
        values.extend(owner.inputs)
        for node in owner.all_nodes():
            values.extend(node.outputs)
            if node.op_type == "Cast" and node.attributes["to"].value == half:
                node.attributes["to"] = ir.AttrInt64("to", wide)
            if (
                literal := node.attributes.get_tensor("value")
            ) is not None and literal.dtype == half:
                wider = ir.tensor(literal.numpy().astype(np.float32))
                node.attributes["value"] = ir.AttrTensor("value", wider)
    for value in values:
        if value.dtype == half:
            value.type = ir.TensorType(wide)


def flush_subnormals(graph, float32):
    """In inputs, scalars and vectors. A weight matrix loses too little to be worth a copy."""
    retained = {output.name.removesuffix(RETAINED) for output in graph.outputs}
    names = (f"flushed/{number}" for number in itertools.count())
    nodes = list(graph.all_nodes())

    def constant(array):
        value = ir.val(next(names), const_value=ir.tensor(array))
        graph.register_initializer(value)
        return value

    def op(op_type, *inputs):
        node = ir.node(op_type, inputs)
        node.outputs[0].name = next(names)
        graph.append(node)
        return node.outputs[0]

    def flushed(value):
        if value.is_graph_input() and not value.is_initializer():
            if value.dtype != ir.DataType.FLOAT or value.name in retained:
                return value
            tiny = op("Less", op("Abs", value), constant(np.array(SMALLEST_NORMAL)))
            return op("Where", tiny, constant(np.zeros((), np.float32)), value)
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or tensor.dtype != ir.DataType.FLOAT:
            return value
        if sum(size > 1 for size in tensor.shape) > 1:
            return value
        array = tensor.numpy()
        tiny = (np.abs(array) < SMALLEST_NORMAL) & (array != 0)
        return constant(np.where(tiny, np.float32(0), array)) if tiny.any() else value

    replacements = {None: None}
    for node in nodes:
        if float32.isdisjoint(output.name for output in node.outputs):
            for at, value in enumerate(node.inputs):
                if value not in replacements:
                    replacements[value] = flushed(value)
                if replacements[value] is not value:
                    node.replace_input_with(at, replacements[value])
    graph.sort()


def round_results(model, float32):
    """Each node that is not listed takes and gives fp16, in which a large value is infinite."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    names = (f"rounded/{number}" for number in itertools.count())

    def rounded(value, before):
        for to in (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            cast = ir.node("Cast", [value], {"to": to})
            before.prepend(cast)
            (value,) = cast.outputs
            value.name = next(names)
        return value

    def is_listed(node):
        return not float32.isdisjoint(output.name for output in node.outputs)

    for node in list(model.graph.all_nodes()):
        for at, value in enumerate(node.inputs):
            source = value and value.producer()
            if not source or source.op_type == "Constant" or value.dtype != ir.DataType.FLOAT:
                continue
            if not (is_listed(source) and is_listed(node)):
                node.replace_input_with(at, rounded(value, node))
