"""Pool inside the graph, so that one vector of each row crosses the bus."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, static_dim
from vllm_qaic.graph.passes.base import Pass

# The method of a program from the vendor's tools, which does not say how it pools.
AS_COMPILED = "as compiled"


@dataclass(frozen=True)
class Pool(Pass):
    """The program gives one vector for each text, and not one for each token."""

    # CLS, LAST, MAX, MEAN, or WEIGHTED_MEAN, in which the nth token has the weight n.
    method: str

    shown = None

    def apply(self, model: ir.Model) -> None:
        """Reduce the output from [batch, tokens, width] to [batch, width]."""
        # A model's head may have pooled already.
        if len(model.graph.outputs[0].shape or ()) == 3:
            _pool(model, self.method)


def _pool(model: ir.Model, method: str) -> None:
    editor = Editor(model, "pooling")
    op = editor.op
    constant = editor.constant
    states = model.graph.outputs[0]
    token_axis = constant([1])
    mask = editor.input(names.ATTENTION_MASK)
    # The card has no ReduceSum of integers. An idle row counts as one token.
    running_count = op("CumSum", mask, constant(1))
    count = op("Max", editor.reduce("ReduceMax", running_count, [1]), constant(1))
    real = op("Unsqueeze", op("Greater", mask, constant(0)), constant([2]))
    if method == "CLS":
        pooled = op("Gather", states, constant(0), axis=1)
    elif method == "LAST":
        pooled = op("GatherND", states, op("Sub", count, constant(1)), batch_dims=1)
    elif method == "MAX":
        kept = op("Where", real, states, constant(-np.inf, np.float32))
        pooled = editor.reduce("ReduceMax", kept, [1], keepdims=0)
    else:
        # In fp16, dividing by the count first would underflow, and dividing last would overflow.
        # So its root divides the terms, inside a matmul, and then their sum.
        length = op("Cast", count, to=ir.DataType.FLOAT)
        root = op("Sqrt", length)
        shares = op("Div", op("Cast", mask, to=ir.DataType.FLOAT), root)
        if method == "WEIGHTED_MEAN":
            # Each weight is taken relative to the mean of them all.
            mean = op("Mul", op("Add", length, constant(1, np.float32)), constant(0.5, np.float32))
            weights = op("Div", op("Cast", running_count, to=ir.DataType.FLOAT), mean)
            shares = op("Mul", shares, weights)
        kept = op("Where", real, states, constant(0, np.float32))
        total = op("MatMul", op("Unsqueeze", shares, token_axis), kept)
        pooled = op("Div", op("Squeeze", total, token_axis), root)
    pooled.type = states.type
    pooled.shape = ir.Shape([names.BATCH_SIZE, static_dim(states, 2)])
    name = states.name
    states.name = "pooling/states"
    pooled.name = name
    model.graph.outputs[0] = pooled
    editor.finish()
