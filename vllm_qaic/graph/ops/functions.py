"""Add the model-local functions to a graph, and inline them for the card's compiler."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.attention.bodies import whole
from vllm_qaic.graph.ops import cache, recurrent
from vllm_qaic.graph.ops.builder import new_tape


def add_functions(model: ir.Model) -> None:
    """Store the functions that are always the same in the model, and import their domains."""
    for function in _build_functions():
        add_function(model, function)


def add_function(model: ir.Model, function: ir.Function) -> None:
    """Store one function in the model, and import its domain."""
    # A partition names the nodes of a body too.
    for index, node in enumerate(function):
        node.name = f"n{index}"
    model.opset_imports[function.domain] = 1
    model.functions[function.identifier()] = function


def inline_own_functions(model: ir.Model) -> None:
    """Inline the plugin's functions, so that only the vendor's remain."""
    passes.InlinePass(criteria=lambda function: function.domain == names.OWN_DOMAIN)(model)
    # An inliner does not see a branch's names, and the next one could give them to other values.
    for branch in model.graph.subgraphs():
        for value in (value for node in branch for value in node.outputs):
            if "/" not in str(value.name):
                value.name = f"{branch.name}/{value.name}"
    passes.RemoveUnusedFunctionsPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)


def _build_functions() -> list[ir.Function]:
    from vllm_qaic.graph.ops.scripts import scripted_functions

    both = (False, True)
    return [
        cache.scatter_function(new_tape()),
        cache.gather_function(new_tape()),
        *scripted_functions(),
        *(whole(new_tape(), biased) for biased in both),
        recurrent.convolution(new_tape()),
        *(recurrent.recurrence(new_tape(), delta) for delta in both),
        recurrent.delta_by_key(new_tape()),
        recurrent.selective_scan(new_tape()),
    ]
