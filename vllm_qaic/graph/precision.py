"""Which nodes a card must compute in float32. It computes all the others in fp16."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import yaml

from vllm_qaic.config import CompilerOptions
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names
from vllm_qaic.graph.layers import branches_of

LARGEST_FP16 = 65504.0
# A card is taken to flush anything smaller to zero.
SMALLEST_NORMAL_FP16 = 2.0**-14
# In the metadata of a stored weight that would overflow fp16, or lose its precision there.
BEYOND_FP16 = "beyond_fp16"

# These only pick or arrange elements, and make no new numbers.
MOVERS = {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
MOVERS |= {"Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}

_FLOAT = ir.DataType.FLOAT
_OTHER_PROGRAMS = ("draft:", "encoder:")
_MARK = "float32"
_REPLACES = "replaces"


def keep_in_float32(nodes: Iterable[ir.Node]) -> None:
    """Mark nodes to be computed in float32."""
    for node in nodes:
        node.meta[_MARK] = True


def stand_for(new: Iterable[ir.Node], old: Iterable[ir.Node]) -> None:
    """Make all the new nodes float32 if a user lists a value of the nodes that they replace."""
    replaced = frozenset(str(value.name) for node in old for value in node.outputs)
    for node in new:
        node.meta[_REPLACES] = replaced


def float32_outputs(model: ir.Model, options: CompilerOptions) -> list[str]:
    """The names of the values to compute in float32, for the compiler's node_precision_info.

    They are those that the user lists, those of the marked nodes unless the user has switched them
    off, and those of each node that reads a constant which fp16 cannot hold. That node's successors
    count too, since its result may be just as small or as large.
    """
    listed = listed_values(options)
    with_marked = options.node_precision_info is not False
    chosen = {node for node in model.graph.all_nodes() if with_marked and node.meta.get(_MARK)}
    for node in model.graph.all_nodes():
        if any(value is not None and _fp16_cannot_hold(value) for value in node.inputs):
            chosen.update([node, *node.successors()])
    outputs = {str(value.name): node for node in model.graph.all_nodes() for value in node.outputs}
    replaced: set[str] = set()
    for node in model.graph if listed else ():
        if own := node.meta.get(_REPLACES, frozenset()).intersection(listed):
            chosen.add(node)
            replaced |= own
    if unknown := sorted(set(listed) - outputs.keys() - replaced):
        graph = f"{options.role}'s graph" if options.role else "graph"
        raise ConfigError(f"node_precision_info names {unknown[0]!r}, which the {graph} lacks.")
    chosen.update(outputs[name] for name in listed if name not in replaced)
    chosen.update([inner for node in chosen for branch in branches_of(node) for inner in branch])
    _add_movers(model.graph, chosen)
    return sorted(name for name, node in outputs.items() if node in chosen)


def _add_movers(graph: ir.Graph, chosen: set[ir.Node]) -> None:
    """Add the nodes that only carry a float32 result on to another float32 node."""
    carrying = []
    reached = set(chosen)
    for node in graph.all_nodes():
        sources = (value.producer() for value in node.inputs if value and value.dtype == _FLOAT)
        if node.op_type in MOVERS and reached.intersection(sources):
            reached.add(node)
            carrying.append(node)
    for node in reversed(carrying):
        if chosen.intersection(node.successors()):
            chosen.add(node)


def _fp16_cannot_hold(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return False
    if isinstance(tensor, ir.ExternalTensor):
        return BEYOND_FP16 in value.meta
    sizes = np.abs(tensor.numpy())
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    return bool(largest > LARGEST_FP16 or 0 < largest < SMALLEST_NORMAL_FP16)


def listed_values(options: CompilerOptions) -> list[str]:
    """The values that the user's lists name for one program.

    In the main program's list, a draft's or an encoder's names start with `draft:` or `encoder:`.
    """
    own = read_float32_list(options.node_precision_info) if options.node_precision_info else []
    main = read_float32_list(options.main_float32_list) if options.main_float32_list else []
    prefix = f"{options.role}:"
    named = {name.removeprefix(prefix) for name in (*own, *main) if name.startswith(prefix)}
    return sorted(named | {name for name in own if not name.startswith(_OTHER_PROGRAMS)})


def read_float32_list(file: Path) -> list[str]:
    """Read the list of values in a user's node_precision_info file."""
    try:
        nodes = yaml.safe_load(file.read_bytes())[names.FLOAT32_NODES]
        if isinstance(nodes, list):
            return sorted(map(str, nodes))
    except (yaml.YAMLError, KeyError, TypeError):
        pass
    raise ConfigError(
        f"node_precision_info: {file} must be YAML with a list under {names.FLOAT32_NODES}."
    )
