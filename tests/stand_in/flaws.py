"""Make the stand-in a card that cannot take some pattern.

`sdk.configure(flaws={pattern: "rejects" or "miscomputes"})`. A pattern is a regular expression
for a value's name, then a space and its operator; or for one of the compiler's flags.
"""

import re

import numpy as np
import onnx_ir as ir

from .compiler_inputs import RETAINED, require


def _label(value):
    return f"{value.name} {value.producer().op_type if value.producer() else 'input'}"


def _found(graph, flaws, flags, kind):
    """The values that a flaw of one kind matches. A flag stands for the first output."""
    values = [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
    for pattern in (pattern for pattern, how in flaws.items() if how == kind):
        yield from (value for value in values if re.search(pattern, _label(value)))
        if any(re.search(pattern, f"-{flag}={value}") for flag, value in flags.items()):
            yield graph.outputs[0]


def reject(graph, flaws, flags):
    for value in _found(graph, flaws, flags, "rejects"):
        require(False, f"Internal error at {value.name}")


def miscompute(graph, flaws, flags):
    """Negate the first result of floats that is found, or else the first that follows from one."""
    spoilt = set(_found(graph, flaws, flags, "miscomputes"))
    for node in graph.all_nodes():
        if node.op_type != "Shape" and spoilt.intersection(node.inputs):
            spoilt.update(node.outputs)
    if not spoilt:
        return
    floats = (v for node in graph.all_nodes() for v in node.outputs if v.dtype == ir.DataType.FLOAT)
    computed = (v for v in floats if v.producer().op_type != "Constant" and RETAINED not in v.name)
    value = next((v for v in computed if v in spoilt), graph.outputs[0])
    factor = ir.node("Constant", [], {"value": ir.tensor(np.float32(-1))})
    wrong = ir.node("Mul", [value, factor.outputs[0]])
    value.producer().append([factor, wrong])
    (result,) = wrong.outputs
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    wrong.replace_input_with(0, value)
    result.type, result.shape, name = value.type, value.shape, value.name
    value.name, factor.outputs[0].name = "flaw/right", "flaw/factor"
    result.name = name
