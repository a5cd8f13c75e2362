"""The last passes, which give the graph that the card's compiler gets."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.check import Specialisations, check_for_compiler, has_identifying_input
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.folding import avoid_invalid_reads
from vllm_qaic.graph.ops.functions import inline_own_functions
from vllm_qaic.graph.spelling import respell


def finalise(model: ir.Model, specialisations: Specialisations, subfunctions: bool = False) -> None:
    """Turn a graph into what the card's compiler takes, with our functions inlined.

    With `subfunctions` the result is still flat, and ready for `fold_layers`.
    Raises a CompileError if the result breaks one of the compiler's known rules.
    """
    if not has_identifying_input(model.graph, specialisations):
        _add_tag(model)
    inline_own_functions(model)
    # A call may have had an output that nothing reads, even a write of state.
    passes.RemoveUnusedNodesPass()(model)
    if subfunctions:
        avoid_invalid_reads(model)
    # Partitions and float32 lists name nodes and values, so each needs a name of its own.
    passes.NameFixPass()(model)
    _lower_ir_version(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    respell(model)
    check_for_compiler(model, specialisations)


def _add_tag(model: ir.Model) -> None:
    """Add an input of zeros whose length is the number of the specialisation.

    The compiler would prune an input that nothing reads, so its first element is added to another.
    """
    editor = Editor(model, "tag")
    carriers = (names.POSITION_IDS, names.ATTENTION_MASK)
    carrier = next(value for value in model.graph.inputs if value.name in carriers)
    uses = [use for use in carrier.uses() if use.node.op_type != "Shape"]
    tag = editor.add_input(names.TAG, ir.DataType.INT32, [names.TAG])
    zero = editor.op("Cast", editor.op("Gather", tag, editor.constant(0)), to=ir.DataType.INT64)
    tagged = editor.op("Add", carrier, zero)
    tagged.type = carrier.type
    tagged.shape = carrier.shape
    for node, index in uses:
        node.replace_input_with(index, tagged)
    editor.finish()


def _lower_ir_version(model: ir.Model) -> None:
    """Set the IR version, and clear the metadata that needs version 10.

    The metadata of nodes and weights moves to `meta`, which is not saved.
    """
    model.ir_version = names.IR_VERSION
    graph = model.graph
    graph.metadata_props.clear()
    for node in graph:
        node.meta.update(node.metadata_props)
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.meta.update(value.metadata_props)
        value.metadata_props.clear()
