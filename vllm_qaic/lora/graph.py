"""LoRA in the graph. The matrices are retained state, so loading an adapter is only a write."""

import onnx_ir as ir
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import AdapterSpec
from vllm_qaic.graph import inputs, names
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, static_dim
from vllm_qaic.graph.ops.functions import add_functions
from vllm_qaic.graph.signature import LORA_A, LORA_B
from vllm_qaic.lora.plan import adapter_widths


def add_adapters(model: ir.Model, spec: AdapterSpec, hf_config: PreTrainedConfig) -> None:
    """Add LoRA's A and B matrices as states of each target module, and the input `lora_ids`.

    Each state is [max_loras + 1, 1, rank, width], and `lora_ids` gives each row's index into it.
    """
    modules = adapter_widths(hf_config, spec)
    editor = Editor(model, "lora")
    ids = editor.add_row_input(inputs.LORA_IDS)
    left = set(modules)
    for node in constant_matmuls(editor):
        states, weight = inputs_of(node)
        module = names.module_of(str(weight.name))
        if module not in modules:
            continue
        left.discard(module)
        matrices = [
            editor.add_state(
                kind.name(module), [spec.max_loras + 1, 1, spec.rank, static_dim(weight, axis)]
            )
            for axis, kind in enumerate((LORA_A, LORA_B))
        ]
        base = editor.op("MatMul", states, weight)
        adapted = editor.op(f"{names.OWN_DOMAIN}::{names.LOW_RANK}", states, base, *matrices, ids)
        editor.replace(node.outputs[0], adapted)
    if left:
        raise ValueError(f"The graph has no matmul for {min(left)}.")
    add_functions(model)
    editor.finish()
