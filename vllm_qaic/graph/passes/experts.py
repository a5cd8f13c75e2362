"""Give a mixture of experts the bodies that read only the experts which a run needs."""

from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, static_dim
from vllm_qaic.graph.ops.experts import Projection, cast_to_uint4, expert_matmul
from vllm_qaic.graph.ops.functions import add_function
from vllm_qaic.graph.stored_weights import FourBitWeight

# In a node's `meta`: the ExpertSpec that it was given.
_FORMS = "expert_forms"


class ExpertSpec(NamedTuple):
    """How a program applies its experts."""

    # Runs of at most so many tokens gather their experts. None: every run does.
    gather_up_to: int | None

    def gathers(self, tokens: int) -> bool:
        """Whether a run of so many tokens, padding included, gathers its experts."""
        return self.gather_up_to is None or tokens <= self.gather_up_to

    @property
    def summary(self) -> str:
        """The forms in words, for a report."""
        if self.gather_up_to is None:
            return "every run gathers the chosen experts"
        if self.gather_up_to == 0:
            return "every run reads all the experts"
        return (
            f"runs of up to {self.gather_up_to} token(s) gather the chosen experts, and larger "
            "ones read each expert once"
        )


def use_sparse_experts(model: ir.Model, experts: ExpertSpec) -> None:
    """Give each ExpertMatMul the overload that `experts` asks for. Its inputs stay as they are."""
    bodies: dict[Projection, ir.Function] = {}
    for node in model.graph:
        if node.op_type != names.EXPERTS:
            continue
        rows, weights, _ = inputs_of(node)
        projection = Projection(static_dim(weights, 0), _repeats_one_row(rows))
        if projection not in bodies:
            bodies[projection] = expert_matmul(projection, experts.gather_up_to)
            add_function(model, bodies[projection])
        node.overload = bodies[projection].overload
        node.meta[_FORMS] = experts
    passes.RemoveUnusedFunctionsPass()(model)


def use_four_bit_banks(editor: Editor) -> None:
    """Give each ExpertMatMul of a 4-bit bank the bank's parts, and a body of the same forms."""
    bodies: dict[Projection, ir.Function] = {}
    for node in editor.nodes(names.EXPERTS):
        rows, weights, *_ = inputs_of(node)
        bank = weights.const_value
        if not isinstance(bank, FourBitWeight):
            continue
        projection = Projection(bank.layout.experts, _repeats_one_row(rows), bank.layout.block)
        if projection not in bodies:
            forms = node.meta.get(_FORMS, ExpertSpec(0))
            bodies[projection] = expert_matmul(projection, forms.gather_up_to)
            add_function(editor.model, bodies[projection])
        node.overload = bodies[projection].overload
        node.resize_inputs(5)
        stored = editor.graph.initializers
        for at, part in zip((1, 3, 4), bank.parts, strict=True):
            node.replace_input_with(at, stored.get(str(part.name)) or editor.initializer(part))
        if not weights.uses():
            del stored[str(weights.name)]
    if bodies:
        add_function(editor.model, cast_to_uint4())
        passes.RemoveUnusedFunctionsPass()(editor.model)


def _repeats_one_row(rows: ir.Value) -> bool:
    expand = made_by(rows, "Expand")
    shape = inputs_of(expand)[0].shape if expand else None
    return shape is not None and len(shape) == 3 and shape[1] == 1
