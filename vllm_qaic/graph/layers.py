"""Find a decoder's layers by the structure of its graph, whatever the nodes are named."""

import bisect
from collections.abc import Collection

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import made_by, output_of, states_of


def find_layers(graph: ir.Graph, left_out: Collection[ir.Node] = ()) -> list[list[ir.Node]]:
    """List the nodes of each layer in order, but for those that are `left_out`.

    A layer begins with the residual block that writes a state. What several layers read, such as a
    mask, is in none. A graph with one layer gives none, since only a second shows where one ends.
    """
    blocks = _number_blocks(graph)
    retained = [output_of(graph, name) for name in states_of(graph)]
    starts = sorted({blocks[node] for value in retained if (node := value.producer()) in blocks})
    if len(starts) < 2:
        return []
    starts.append(2 * starts[-1] - starts[-2])
    homes = {node: bisect.bisect_right(starts, block) - 1 for node, block in blocks.items()}

    # Any other node belongs to a layer if that layer alone reads it.
    readers: dict[ir.Value, set[int]] = {}
    for node in reversed(graph):
        places = {place for value in node.outputs for place in readers.get(value, ())}
        if node not in left_out:
            if node not in homes and len(places) == 1:
                (homes[node],) = places
            places = {homes.get(node, -1)} if node in homes or places else places
        for value in reads_of(node):
            readers.setdefault(value, set()).update(places)
    # A state that runs only read is handed on by the layer that reads it.
    for handing_on in filter(None, (made_by(value, "Identity") for value in retained)):
        places = readers[reads_of(handing_on)[0]]
        if handing_on not in homes and len(places) == 1:
            (homes[handing_on],) = places

    layers: list[list[ir.Node]] = [[] for _ in starts[1:]]
    for node in graph:
        if 0 <= homes.get(node, -1) < len(layers) and node not in left_out:
            layers[homes[node]].append(node)
    return layers


def branches_of(node: ir.Node) -> list[ir.Graph]:
    """A node's subgraphs."""
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def reads_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs read."""
    reads = [value for value in node.inputs if value is not None]
    for branch in branches_of(node):
        reads += (v for inner in branch for v in reads_of(inner) if v.graph is not branch)
    return reads


def _number_blocks(graph: ir.Graph) -> dict[ir.Node, int]:
    """For each node that follows from the tokens: how many of `_cuts` come before it."""
    levels = {value: number for number, value in enumerate(_cuts(graph), 1)}
    blocks = {node: 0 for value in levels if (node := value.producer())}
    for node in graph:
        if known := [levels[value] for value in reads_of(node) if value in levels]:
            blocks[node] = max(known)
            for value in node.outputs:
                levels.setdefault(value, blocks[node])
    return blocks


def _cuts(graph: ir.Graph) -> list[ir.Value]:
    """The values, in order, that every path of data from the tokens to the results goes through."""
    tokens = {value for value in graph.inputs if value.name == names.INPUT_IDS}
    for node in graph:
        if node.op_type != "Shape" and tokens.intersection(reads_of(node)):
            tokens.update(node.outputs)
    live = {value for value in graph.outputs if value.name in names.RESULTS} & tokens
    cuts: list[ir.Value] = []
    for node in reversed(graph):
        if live.intersection(node.outputs):
            cuts += live if len(live) == 1 else ()
            live = live.difference(node.outputs) | tokens.intersection(reads_of(node))
    return cuts[::-1]
