"""The nodes of each of a decoder's layers. The export has tagged those that it traced."""

from collections.abc import Collection

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import made_by, output_of, states_of


def layer_nodes(graph: ir.Graph, left_out: Collection[ir.Node] = ()) -> list[list[ir.Node]]:
    """List the nodes of each layer of a finalised graph, but for those that are `left_out`.

    A node that was added later belongs to a layer if that layer alone reads it. What several layers
    read, such as a mask, is in none.
    """
    homes = {node: int(node.meta[names.LAYER]) for node in graph if names.LAYER in node.meta}
    embedding = _before_layers(graph, homes)
    readers: dict[ir.Value, set[int | None]] = {}
    for node in reversed(graph):
        layers = {layer for value in node.outputs for layer in readers.get(value, ())}
        if node not in left_out:
            only = next(iter(layers)) if len(layers) == 1 else None
            if only is not None and node not in embedding:
                homes.setdefault(node, only)
            layers = {homes.get(node)} if node in homes or layers else layers
        for value in reads_of(node):
            readers.setdefault(value, set()).update(layers)
    # A state that runs only read is handed on by the layer that reads it.
    for state in states_of(graph):
        if handing_on := made_by(output_of(graph, state), "Identity"):
            layers = readers[reads_of(handing_on)[0]]
            if len(layers) == 1 and (only := next(iter(layers))) is not None:
                homes.setdefault(handing_on, only)
    nodes: dict[int, list[ir.Node]] = {layer: [] for layer in sorted(homes.values())}
    for node in graph:
        if node in homes and node not in left_out:
            nodes[homes[node]].append(node)
    return list(nodes.values())


def _before_layers(graph: ir.Graph, tagged: Collection[ir.Node]) -> set[ir.Node]:
    """The nodes that make the first layer's input from the tokens."""
    values = {value for value in graph.inputs if value.name == names.INPUT_IDS}
    nodes = set()
    for node in graph:
        if node not in tagged and node.op_type != "Shape" and values.intersection(reads_of(node)):
            nodes.add(node)
            values.update(node.outputs)
    return nodes


def branches_of(node: ir.Node) -> list[ir.Graph]:
    """A node's subgraphs."""
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def reads_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs read."""
    reads = [value for value in node.inputs if value is not None]
    for branch in branches_of(node):
        reads += (v for inner in branch for v in reads_of(inner) if v.graph is not branch)
    return reads
