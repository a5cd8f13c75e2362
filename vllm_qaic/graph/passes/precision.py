"""Which nodes a card must compute in float32. It computes all the others in fp16."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import yaml

from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names

LARGEST_FP16 = 65504.0
# A card is taken to flush anything smaller to zero.
SMALLEST_NORMAL_FP16 = 2.0**-14
# In the metadata of a stored weight that has an element beyond fp16.
BEYOND_FP16 = "beyond_fp16"

_MARK = "float32"
_NORMS = (names.RMS_NORM, "LayerNormalization")


def keep_in_float32(nodes: Iterable[ir.Node]) -> None:
    """Mark nodes to be computed in float32."""
    for node in nodes:
        node.meta[_MARK] = True


def keep_residuals_in_float32(model: ir.Model) -> None:
    """Mark the norms, and the residual sums that feed them, to be computed in float32.

    The vendor's own lists do the same.
    """
    pending = [node for node in model.graph if node.op_type in _NORMS]
    while pending:
        node = pending.pop()
        if not node.meta.get(_MARK):
            node.meta[_MARK] = True
            sources = node.predecessors() if node.op_type == "Add" else _data_source(node)
            pending += (source for source in sources if source.op_type == "Add")


def _data_source(norm: ir.Node) -> list[ir.Node]:
    source = norm.inputs[0].producer() if norm.inputs[0] else None
    return [source] if source else []


def float32_outputs(model: ir.Model, listed: Sequence[str], with_marked: bool) -> list[str]:
    """The names of the values to compute in float32, for the compiler's node_precision_info.

    They are the `listed` ones, those of the marked nodes if `with_marked`, and those of each node
    that reads a constant which fp16 cannot hold. That node's successors count too, since its result
    may be just as small or as large.
    """
    chosen = {node for node in model.graph if with_marked and node.meta.get(_MARK)}
    for node in model.graph:
        if any(value is not None and _fp16_cannot_hold(value) for value in node.inputs):
            chosen.update([node, *node.successors()])
    outputs = {str(value.name): node for node in model.graph.all_nodes() for value in node.outputs}
    if unknown := sorted(set(listed) - outputs.keys()):
        raise ConfigError(f"node_precision_info names {unknown[0]!r}, which the graph lacks.")
    return sorted({*listed, *(name for name, node in outputs.items() if node in chosen)})


def _fp16_cannot_hold(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return False
    if isinstance(tensor, ir.ExternalTensor):
        return BEYOND_FP16 in value.meta
    sizes = np.abs(tensor.numpy())
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    return bool(largest > LARGEST_FP16 or 0 < largest < SMALLEST_NORMAL_FP16)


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
