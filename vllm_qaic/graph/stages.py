"""Partitions: cut a decoder between its layers, for a pipeline over several chips."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from vllm_qaic.errors import CompileError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import states_of
from vllm_qaic.graph.folding import INLINED_BELOW, is_layer_call
from vllm_qaic.graph.signature import CONVOLUTION, KEY, RING_KEY, retained_output

_KNOWN_BY_NAME = (names.RMS_NORM, names.CAST_TO_UINT4)
_NORMS = (names.RMS_NORM, "LayerNormalization")


def cut_into_stages(model: ir.Model, stages: int) -> list[list[str]]:
    """Divide the layers evenly among `stages`, and list each stage's nodes in order.

    The names are those that the nodes have after the compiler has inlined the functions.
    """
    nodes = list(model.graph)
    starts = [at for at, node in enumerate(nodes) if is_layer_call(node)] or _layer_starts(model)
    if len(starts) < stages:
        raise CompileError(f"stages={stages} is more than the {len(starts)} layers to divide.")
    cuts = [0, *(starts[len(starts) * n // stages] for n in range(1, stages)), len(nodes)]
    return [
        [name for node in nodes[start:stop] for name in _compiler_names(model, node)]
        for start, stop in itertools.pairwise(cuts)
    ]


def _layer_starts(model: ir.Model) -> list[int]:
    """The index of the first node of each layer with attention, in a flat graph.

    In a model that has none, the layers with a convolution count.
    """
    after_residual = 0
    starts: list[int] = []
    states = states_of(model.graph)
    counted = {KEY, RING_KEY}.intersection(states.values()) or {CONVOLUTION}
    written = {retained_output(name) for name, kind in states.items() if kind in counted}
    for index, node in enumerate(model.graph):
        if node.op_type == "Add" and any(n.op_type in _NORMS for n in node.successors()):
            after_residual = index + 1
        elif node.op_type == names.SCATTER and node.outputs[0].name in written:
            starts.append(after_residual if starts and after_residual > starts[-1] else index)
    return starts


def check_stages(model: ir.Model, stages: Sequence[Sequence[str]]) -> None:
    """Raise a CompileError if a user's partition is out of order, or lists an inlined call.

    A name that the graph lacks is ignored, as the compiler ignores it.
    """
    order = {name: at for at, name in enumerate(itertools.chain(*stages))}
    last: dict[ir.Node, int] = {}
    for node in model.graph:
        own = _compiler_names(model, node)
        indices = [order[name] for name in own if name in order]
        if not indices and node.name in order:
            raise CompileError(
                f"mdp_load_partition_config lists {node.name}, a call that the compiler inlines. "
                f"List the nodes of its body, such as {own[0]}."
            )
        if not indices:
            continue
        last[node] = max(indices)
        for source in node.predecessors():
            if last.get(source, -1) > last[node]:
                raise CompileError(
                    f"mdp_load_partition_config lists {node.name} before {source.name}, whose "
                    "result it reads. List the nodes in the graph's order."
                )


def _compiler_names(model: ir.Model, node: ir.Node) -> list[str]:
    """The names that the compiler has for a node. It inlines small functions that it lacks."""
    function = model.functions.get(node.op_identifier())
    if function is None or node.op_type in _KNOWN_BY_NAME or len(function) >= INLINED_BELOW:
        return [str(node.name)]
    return [f"{node.name}/{inner.name}" for inner in function]
