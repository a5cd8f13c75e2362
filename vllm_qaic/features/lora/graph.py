"""LoRA in the graph. The matrices are retained state, so loading an adapter is only a write."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import AdapterSpec
from vllm_qaic.features.lora.plan import adapter_widths
from vllm_qaic.graph import inputs, names
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, static_dim
from vllm_qaic.graph.ops.functions import add_functions
from vllm_qaic.graph.signature import LORA_A, LORA_B


class _Routing(NamedTuple):
    """The last inputs of LowRank, which all its calls share. N is min(rows, max_loras)."""

    # [N, 1]: each LoRA index that the run uses, once, and then zeros.
    gathered: ir.Value
    # [N, 1, rank]: the rows of their matrices, and INVALID for the zeros.
    read_at: ir.Value
    # [N, 1, 1, 1]: true for the zeros.
    is_spare: ir.Value
    # [rows, 1, N x rank]: true for the part that is the row's adapter.
    is_own: ir.Value


def add_adapters(model: ir.Model, spec: AdapterSpec, hf_config: PreTrainedConfig) -> None:
    """Add LoRA's A and B matrices as states of each target module, and the input `lora_ids`.

    Each state is [max_loras + 1, 1, rank, width], and `lora_ids` gives each row's index into it.
    """
    modules = adapter_widths(hf_config, spec)
    editor = Editor(model, "lora")
    ids = editor.add_row_input(inputs.LORA_IDS)
    routing = _route(editor, ids, spec)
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
        adapted = editor.op(
            f"{names.OWN_DOMAIN}::{names.LOW_RANK}", states, base, *matrices, ids, *routing
        )
        editor.replace(node.outputs[0], adapted)
    if left:
        raise ValueError(f"The graph has no matmul for {min(left)}.")
    add_functions(model)
    editor.finish()


def _route(editor: Editor, ids: ir.Value, spec: AdapterSpec) -> _Routing:
    """Work out from `lora_ids` which adapters a run reads, so that it reads each only once."""
    op = editor.op
    constant = editor.constant
    zero = constant(0)
    one = constant(1)
    indices = constant(np.arange(1, spec.max_loras + 1))
    matches = op("Equal", ids, indices)
    is_used = editor.reduce("ReduceMax", op("Where", matches, one, zero), [0], keepdims=0)
    # Where each index is among the gathered ones, or -1 if no row has it.
    places = op("Sub", op("Mul", op("CumSum", is_used, zero), is_used), one)

    rows = op("Gather", op("Shape", ids), zero)
    count = op("Min", rows, constant(spec.max_loras))
    every_place = op("Unsqueeze", op("Range", zero, count, one), constant([1]))
    placed = op("Where", op("Equal", every_place, places), indices, zero)
    gathered = editor.reduce("ReduceMax", placed, [1])

    is_spare = op("Equal", gathered, zero)
    read_at = op("Where", is_spare, constant(names.INVALID), constant(np.arange(spec.rank)))
    owners = op("Where", is_spare, constant(np.full(spec.rank, -1)), gathered)
    is_own = op("Equal", ids, op("Reshape", owners, constant([-1])))
    return _Routing(
        gathered,
        op("Unsqueeze", read_at, constant([1])),
        op("Unsqueeze", is_spare, constant([2, 3])),
        op("Unsqueeze", is_own, constant([1])),
    )
