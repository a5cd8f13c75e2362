"""From an ONNX file to what the reference back end runs, through every rule about a graph."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.backends.reference.semantics import Numerics, write_executable

from . import flaws, fp16, interface, mxfp6, partitions, unshown
from .compiler_inputs import read_node_precision, require
from .folding import Folder
from .inlining import Inliner, inline_subfunctions, subfunction_outputs
from .operator_rules import check_supported


def translate(machine, flags, specializations, folder):
    """Fill `folder`, and give the program's inputs and outputs, and its groups of heads."""
    path = Path(flags["m"])
    proto = onnx.load(path, load_external_data=False)
    opset = _check_versions(proto, machine.version)
    inliner = Inliner(proto, path.parent, "sub-functions" in flags)
    graph, weights = inliner.graph, inliner.weights
    check_supported(graph.walk())

    model = ir.load(path)
    node_outputs = {value.name for node in model.graph.all_nodes() for value in node.outputs}
    if "sub-functions" in flags:
        node_outputs |= subfunction_outputs(model)
    float32 = read_node_precision(flags.get("node-precision-info"), node_outputs)
    shapes = Folder(graph, weights, opset)
    tensors, known = interface.describe(model.graph, graph.reads, specializations, flags, shapes)
    unshown.check_graph(graph, weights, known, float32, machine.version)
    placed = partitions.placed_nodes(graph, weights)
    partitions.check_stages(flags.get("mdp-load-partition-config"), placed)
    if dump := flags.get("mdp-dump-partition-config"):
        partitions.dump_partition(dump, placed)

    if "convert-to-fp16" in flags:
        fp16.check_range(graph, weights, float32)
    flaws.reject(model.graph, machine.state["flaws"], flags)
    if "sub-functions" in flags:
        float32 = inline_subfunctions(model, float32)
    _prune_inputs(model, {tensor["name"] for tensor in tensors})
    fp16.widen(model)
    flaws.miscompute(model.graph, machine.state["flaws"], flags)
    if "convert-to-fp16" in flags:
        fp16.flush_subnormals(model.graph, float32)
        if machine.state["fp16"]:
            fp16.round_results(model, float32)
    if "mxfp6-matmul" in flags:
        mxfp6.compress_matmuls(model.graph, machine.state["mxfp6_rule"])
    mxint8 = frozenset(t["name"] for t in tensors if t["input"] and t["precision"] == "mxint8")
    write_executable(model, Numerics(mxint8=mxint8), folder)
    return tensors, unshown.head_groups(graph, weights)


def _check_versions(model, sdk_version):
    """Give the opset. The vendor's exporter first wrote a newer graph in release 1.22.8."""
    newest_opset, newest_ir = (18, 10) if sdk_version >= (1, 22, 8) else (17, 8)
    require(model.ir_version <= newest_ir, f"Unsupported IR version {model.ir_version}")
    opsets = [
        next((entry.version for entry in owner.opset_import if not entry.domain), 0)
        for owner in (model, *model.functions)
    ]
    for opset in (opsets[0], *filter(None, opsets)):
        require(13 <= opset <= newest_opset, f"Unsupported opset {opset}")
    return opsets[0]


def _prune_inputs(model, kept):
    passes.RemoveUnusedNodesPass()(model)
    for value in list(model.graph.inputs):
        if value.name not in kept:
            if not value.is_initializer():
                # What still takes it is a function that ignores it.
                for node, at in list(value.uses()):
                    node.replace_input_with(at, None)
            model.graph.inputs.remove(value)
