"""Add the model-local functions to a graph, and inline them for the card's compiler."""

import itertools

import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.ops import attention, cache, recurrent


def add_functions(model: ir.Model) -> None:
    """Store every function in the model, and import their domains."""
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
    passes.RemoveUnusedFunctionsPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)


def _build_functions() -> list[ir.Function]:
    # onnxscript is slow to import, which a warm start should not pay for.
    from onnxscript import TapeBuilder

    from vllm_qaic.graph.ops.scripts import scripted_functions

    both = (False, True)
    return [
        cache.scatter_function(TapeBuilder()),
        cache.gather_function(TapeBuilder()),
        *scripted_functions(),
        *(attention.whole(TapeBuilder(), biased) for biased in both),
        recurrent.convolution(TapeBuilder()),
        *(recurrent.recurrence(TapeBuilder(), delta) for delta in both),
        recurrent.delta_by_key(TapeBuilder()),
        recurrent.selective_scan(TapeBuilder()),
        *(attention.cached(TapeBuilder(), *flags) for flags in itertools.product(both, both)),
    ]
