"""Cut a decoder between its layers, for a pipeline over several chips."""

import itertools

import onnx_ir as ir

from vllm_qaic.errors import CompileError
from vllm_qaic.graph import names

_NORMS = (names.RMS_NORM, "LayerNormalization")


def cut_into_stages(model: ir.Model, stages: int) -> list[list[str]]:
    """The names of each stage's nodes. No stage reads a value of a later one."""
    nodes, after_residual = list(model.graph), 0
    starts: list[int] = []
    for index, node in enumerate(nodes):
        if node.op_type == "Add" and any(n.op_type in _NORMS for n in node.successors()):
            after_residual = index + 1
        elif node.op_type == names.SCATTER and str(node.outputs[0].name).startswith("past_key."):
            starts.append(after_residual if starts and after_residual > starts[-1] else index)
    if len(starts) < stages:
        raise CompileError(f"stages={stages} is more than the {len(starts)} layers with attention.")
    cuts = [0, *(starts[len(starts) * n // stages] for n in range(1, stages)), len(nodes)]
    return [[str(node.name) for node in nodes[a:b]] for a, b in itertools.pairwise(cuts)]
