"""LoRA in the graph. The matrices are retained state, so loading an adapter is only a write."""

from collections.abc import Collection

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, static_dim
from vllm_qaic.graph.ops.functions import add_functions


def add_adapters(model: ir.Model, modules: Collection[str], places: int, rank: int) -> None:
    """Each of `modules` gains two matrices in every place, which `lora_ids` picks row by row."""
    editor = Editor(model, "lora")
    ids = editor.add_input(names.LORA_IDS, ir.DataType.INT64, [names.BATCH_SIZE, 1])
    left = set(modules)
    for node in constant_matmuls(editor):
        states, weight = inputs_of(node)
        module = names.module_of(str(weight.name))
        if module not in modules:
            continue
        left.discard(module)
        matrices = [
            editor.add_state(name, [places + 1, 1, rank, static_dim(weight, axis)])
            for axis, name in enumerate(names.adapter_names(module))
        ]
        base = editor.op("MatMul", states, weight)
        adapted = editor.op(f"{names.OWN_DOMAIN}::{names.LOW_RANK}", states, base, *matrices, ids)
        editor.replace(node.outputs[0], adapted)
    if left:
        raise ValueError(f"The graph has no matmul for {min(left)}.")
    add_functions(model)
    editor.finish()
