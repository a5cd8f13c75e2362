"""Find the values of a card's graph that overflow fp16, by running it in float32 piece by piece.

Only one piece's weights are in memory at a time, so the model may be larger than the host's.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from tqdm import tqdm

from vllm_qaic.backends.reference.half_precision import makes_floats
from vllm_qaic.backends.reference.semantics import make_executable
from vllm_qaic.backends.session import open_session
from vllm_qaic.graph import names
from vllm_qaic.graph.layers import reads_of
from vllm_qaic.graph.precision import LARGEST_FP16, MOVERS
from vllm_qaic.graph.weight_file import read_weight

# A piece ends once it has so many nodes, or so many weights.
_NODES = 200
_WEIGHTS = 2**26


class Overflow(NamedTuple):
    """A value that fp16 cannot hold."""

    value: str
    # The last module whose weight the graph has read by then.
    module: str
    peak: float
    # What must stay float32 for it: itself, and the results of the nodes that read it.
    float32_values: list[str]


def find_overflows(model: ir.Model, runs: Sequence[Mapping[str, np.ndarray]]) -> list[Overflow]:
    """Run a finalised graph on each set of inputs, state included. This changes `model`."""
    watched = _watched(model.graph)
    make_executable(model)
    nodes = list(model.graph)
    last_reader = {value.name: node for node in nodes for value in reads_of(node)}
    alive = [dict(inputs) for inputs in runs]
    peaks = dict.fromkeys(watched, 0.0)
    for piece in tqdm(list(_pieces(nodes)), desc="Looking for overflows", unit="piece", delay=2):
        made = {str(value.name) for node in piece for value in node.outputs if value.name}
        read = {str(v.name): v for node in piece for v in reads_of(node) if v.name not in made}
        weights = {name: _widened(value) for name, value in read.items() if value.is_initializer()}
        wanted = sorted(made & (watched.keys() | last_reader.keys()))
        if not wanted:
            continue
        session = None
        for values in alive:
            given = weights | {name: values[name] for name in read.keys() - weights.keys()}
            session = session or open_session(_as_model(model, piece, given, wanted), None)
            values.update(zip(wanted, session.run(wanted, given), strict=True))
            for name in made & watched.keys():
                sizes = np.abs(values[name])
                # A mask is infinite on purpose, and the state that no run has written is NaN.
                peaks[name] = float(sizes.max(initial=peaks[name], where=np.isfinite(sizes)))
            for name in made | read.keys():
                if last_reader.get(name, piece[0]) in piece:
                    values.pop(name, None)
    return [watched[name]._replace(peak=top) for name, top in peaks.items() if top > LARGEST_FP16]


def _watched(graph: ir.Graph) -> dict[str, Overflow]:
    """Each value that a card computes in fp16, by its name."""
    watched = {}
    module = ""
    readers = defaultdict(list)
    for node in graph:
        for value in reads_of(node):
            readers[value].append(node)

    def reading(value: ir.Value) -> Iterator[ir.Node]:
        """Its readers, and those of any node that only moves it."""
        for node in readers[value]:
            yield node
            if node.op_type in MOVERS:
                yield from (later for moved in node.outputs for later in reading(moved))

    for node in graph:
        for weight in reads_of(node):
            if weight.is_initializer() and ".weight" in str(weight.name):
                module = names.module_of(str(weight.name))
        for value in filter(makes_floats, node.outputs):
            needed = [str(v.name) for own in (node, *reading(value)) for v in own.outputs if v.name]
            watched[str(value.name)] = Overflow(str(value.name), module, 0, needed)
    return watched


def _pieces(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    piece: list[ir.Node] = []
    weights = 0
    for node in nodes:
        piece.append(node)
        weights += sum(v.const_value.size for v in reads_of(node) if v.const_value is not None)
        if len(piece) == _NODES or weights >= _WEIGHTS or node is nodes[-1]:
            yield piece
            piece = []
            weights = 0


def _widened(weight: ir.Value) -> np.ndarray:
    assert weight.dtype is not None
    return np.asarray(read_weight(weight), weight.dtype.numpy(), order="C")


def _as_model(
    model: ir.Model, piece: Sequence[ir.Node], given: Mapping[str, np.ndarray], wanted: list[str]
) -> bytes:
    """The piece as a model of its own, which takes its weights as inputs."""
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in given.items()
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, wanted))
    graph = helper.make_graph(list(map(ir.serde.serialize_node, piece)), "piece", inputs, outputs)
    opsets = [helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    whole = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    return whole.SerializeToString()
