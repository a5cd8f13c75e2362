"""LoRA in the graph. The matrices are retained state, so loading an adapter is only a write."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, static_dim
from vllm_qaic.graph.inputs import Per, TensorSpec
from vllm_qaic.graph.passes.base import Pass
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


@dataclass(frozen=True)
class Adapters(Pass):
    """Room for LoRA adapters. The input `lora_ids` says which one each row has.

    With `max_loras` 0, it describes a program of the vendor's whose adapters are built in.
    """

    max_loras: int = 0
    rank: int = 0
    # The last parts of the names of the modules that can be adapted.
    kinds: tuple[str, ...] = ()

    shown = None

    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each row's index into the matrices. Index 0 is for no adapter."""
        return (TensorSpec(names.LORA_IDS, np.int64, Per.ROW),)

    def adapts(self, module: str) -> bool:
        """Whether an adapter may change this linear module."""
        return module.rpartition(".")[2] in self.kinds

    def apply(self, model: ir.Model) -> None:
        """Give each such module the states A and B, both [max_loras + 1, 1, rank, width]."""
        _add_adapters(model, self)


def _add_adapters(model: ir.Model, spec: Adapters) -> None:
    modules = set(filter(spec.adapts, json.loads(model.metadata_props[names.PROJECTIONS])))
    editor = Editor(model, "lora")
    ids = editor.add_declared(*spec.inputs())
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
    editor.finish()


def _route(editor: Editor, ids: ir.Value, spec: Adapters) -> _Routing:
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

    rows = editor.length(ids, axis=0)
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
