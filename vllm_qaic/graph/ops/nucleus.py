"""Draw from a whole vocabulary inside the graph, with top-p and no sort.

As on the host, a token is drawn from all of them, and then again from those ahead of it while it is
outside the nucleus. The number of such redraws is Poisson with a mean of ln(1 / top_p).
"""

import math

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.inputs import NUCLEUS_DRAWS, RANDOM_INTEGER_LIMIT
from vllm_qaic.graph.precision import keep_in_float32

# From here up, all of the draws fail with a chance under 2^-24, which is float32's own rounding.
SMALLEST_TOP_P = 0.65


def draw_from_nucleus(
    model: ir.Model,
    logits: ir.Value,
    vocab_size: int,
    temperatures: ir.Value,
    min_ps: ir.Value,
    top_ps: ir.Value,
    random_integers: ir.Value,
) -> ir.Value:
    """Add the nodes that draw a token, [batch, num_logits, 1]. The inputs have three axes too."""
    editor = Editor(model, "nucleus")
    op = editor.op
    constant = editor.constant
    before = len(model.graph)
    zero = constant(0, np.float32)
    # A token is found by its block and then its place, so that no running sum is long.
    width = math.isqrt(vocab_size - 1) + 1
    blocks = -(-vocab_size // width)

    gaps = op("Sub", logits, editor.reduce("ReduceMax", logits, [2]))
    weights = op("Exp", op("Div", gaps, temperatures))
    weights = op("Where", op("Less", weights, min_ps), zero, weights)
    weights = op("Pad", weights, constant([0] * 5 + [blocks * width - vocab_size]))
    ids = constant(np.arange(blocks * width))
    uniforms = op("Cast", random_integers, to=ir.DataType.FLOAT)
    uniforms = op("Div", uniforms, constant(RANDOM_INTEGER_LIMIT, np.float32))
    numbers = iter(editor.multi_op("Split", [uniforms], 2 * NUCLEUS_DRAWS, axis=2))

    def invert_cdf(masses: ir.Value) -> ir.Value:
        """Draw an index on the last axis. A number in (0, 1] keeps it within that axis."""
        sums = op("CumSum", masses, constant(2))
        point = op("Mul", editor.reduce("ReduceMax", sums, [2]), next(numbers))
        passed = op("Cast", op("Less", sums, point), to=ir.DataType.FLOAT)
        return op("Cast", editor.reduce("ReduceSum", passed, [2]), to=ir.DataType.INT64)

    def draw(candidates: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A token, and the mass that it was drawn from."""
        grid = op("Reshape", candidates, constant([0, 0, blocks, width]))
        masses = editor.reduce("ReduceSum", grid, [3], keepdims=0)
        start = op("Mul", invert_cdf(masses), constant(width))
        block = op("GatherElements", candidates, op("Add", start, constant(range(width))), axis=2)
        return op("Add", start, invert_cdf(block)), editor.reduce("ReduceSum", masses, [2])

    token, total = draw(weights)
    nucleus = op("Mul", total, top_ps)
    for _ in range(NUCLEUS_DRAWS - 1):
        own = op("GatherElements", weights, token, axis=2)
        # Logits in fp16 often tie. The lower id is then ahead, as on the host.
        wins_tie = op("And", op("Equal", weights, own), op("Less", ids, token))
        is_ahead = op("Or", op("Greater", weights, own), wins_tie)
        other, ahead = draw(op("Where", is_ahead, weights, zero))
        token = op("Where", op("Less", ahead, nucleus), token, other)
    # In fp16, the weights of a long tail would be flushed to zero.
    keep_in_float32(list(model.graph)[before:])
    return token
