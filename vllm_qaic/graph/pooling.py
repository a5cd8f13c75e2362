"""Pool inside the graph, so that one vector of each row crosses the bus."""

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, static_dim


def add_pooling(model: ir.Model, method: str) -> None:
    if len(model.graph.outputs[0].shape or ()) < 3:
        return  # The model's head has pooled already.
    editor = Editor(model, "pooling")
    op, constant = editor.op, editor.constant
    states, tokens = model.graph.outputs[0], constant([1])
    mask = editor.input(names.ATTENTION_MASK)
    # An idle row counts as one token.
    count = op("Max", op("ReduceSum", mask, tokens), constant(1))
    if method == "CLS":
        pooled = op("Gather", states, constant(0), axis=1)
    elif method == "LAST":
        pooled = op("GatherND", states, op("Sub", count, constant(1)), batch_dims=1)
    else:
        real = op("Unsqueeze", op("Greater", mask, constant(0)), constant([2]))
        if method == "MAX":
            kept = op("Where", real, states, constant(-np.inf, np.float32))
            pooled = op("ReduceMax", kept, tokens, keepdims=0)
        else:
            # Divided first, so that the sum stays within fp16.
            divisor = op("Unsqueeze", op("Cast", count, to=ir.DataType.FLOAT), tokens)
            kept = op("Where", real, op("Div", states, divisor), constant(0, np.float32))
            pooled = op("ReduceSum", kept, tokens, keepdims=0)
    pooled.type, pooled.shape = states.type, ir.Shape([names.BATCH_SIZE, static_dim(states, 2)])
    name, states.name = states.name, "pooling/states"
    pooled.name, model.graph.outputs[0] = name, pooled
    editor.finish()
