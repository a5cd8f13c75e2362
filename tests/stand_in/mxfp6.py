"""What -mxfp6-matmul does to the constant weights of a MatMul."""

import numpy as np
import onnx_ir as ir

BLOCK = 32
# By rule: how far a block's exponent is below that of its largest element.
_HEADROOM = {"card": 1, "ocp": 2}
# E2M3 has two bits of exponent and three of mantissa.
_LARGEST, _MANTISSA_BITS = 7.5, 3


def round_weights(weights, rule):
    """Blocks lie on the input axis, which is the last but one. Ties go to even."""
    rounded = np.empty(weights.shape, weights.dtype)
    for at in range(0, weights.shape[-2], BLOCK):
        block = weights[..., at : at + BLOCK, :].astype(np.float64)
        scale = _floor_log2(np.abs(block).max(-2, keepdims=True)) - _HEADROOM[rule]
        elements = np.ldexp(block, -scale)
        last_bit = np.maximum(_floor_log2(elements), 0) - _MANTISSA_BITS
        elements = np.ldexp(np.rint(np.ldexp(elements, -last_bit)), last_bit)
        rounded[..., at : at + BLOCK, :] = np.ldexp(elements.clip(-_LARGEST, _LARGEST), scale)
    return rounded


def _floor_log2(values):
    return np.frexp(values)[1] - 1


def compress_matmuls(graph, rule):
    """A bank that is gathered by its first axis counts too, as it has on a card."""
    rounded = {}
    for node in list(graph.all_nodes()):
        if node.op_type != "MatMul":
            continue
        reader, at, least_rank = node, 1, 2
        source = node.inputs[1].producer()
        if source and source.op_type == "Gather" and not source.attributes.get_int("axis", 0):
            reader, at, least_rank = source, 0, 3
        weight = reader.inputs[at]
        if not weight.is_initializer() or len(weight.const_value.shape) < least_rank:
            continue
        if weight not in rounded:
            exact = weight.const_value
            # Lazy, so that one matrix at a time is in memory.
            tensor = ir.LazyTensor(
                lambda exact=exact: ir.tensor(round_weights(exact.numpy(), rule)),
                exact.dtype,
                exact.shape,
            )
            name = f"mxfp6/{len(rounded)}"
            rounded[weight] = ir.val(name, exact.dtype, exact.shape, const_value=tensor)
            graph.register_initializer(rounded[weight])
        reader.replace_input_with(at, rounded[weight])
