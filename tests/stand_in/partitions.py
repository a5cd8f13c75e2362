"""The node lists of a pipeline's stages, after QEfficient/compile/mdp_generator.py."""

import json
from pathlib import Path

from .compiler_inputs import require

_NEVER_FOLDED = ("Identity", "If", "Loop", "DequantizeLinear")


def placed_nodes(graph, weights):
    """The nodes that are left when those that read only constants have been folded away."""
    constants, left = set(weights), []
    for node in graph.nodes:
        foldable = node.op not in _NEVER_FOLDED and not node.built_in
        if node.op == "Constant" or (foldable and constants.issuperset(node.reads)):
            constants.update(node.outputs)
        else:
            left.append(node)
    return left


def dump_partition(path, nodes):
    names = list(dict.fromkeys(node.name for node in nodes if node.name))
    Path(path).write_text(json.dumps({"partitions": [{"name": "Partition0", "nodeList": names}]}))


def check_stages(path, nodes):
    """A listed name that no node has is ignored, as it may have been folded away."""
    parts = json.loads(Path(path).read_text())["partitions"] if path else []
    if len(parts) < 2:
        return
    for node in nodes:
        require(node.op != "If", f"{node.name}: an If is no node, so a partition cannot place it")
    names = {node.name for node in nodes if node.name}
    listed = [name for part in parts for name in part["nodeList"] if name in names]
    place = {name: at for at, name in enumerate(listed)}
    require(len(place) == len(listed), "A node is listed twice in the partitions")
    missing = sorted(names - place.keys())
    require(not missing, f"Every node needs a partition, and these have none: {missing[:5]}")
    producers = {output: node.name for node in nodes if node.name for output in node.outputs}
    for node in nodes:
        for producer in map(producers.get, node.reads if node.name else ()):
            require(
                producer is None or place[producer] <= place[node.name],
                # The SDK's words.
                f'Consumer node "{node.name}" appears in partition before '
                f'producer node "{producer}"',
            )
