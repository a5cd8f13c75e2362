"""The vendor's two inputs of which only the length counts."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, values_after
from vllm_qaic.graph.passes.base import Pass, Phase
from vllm_qaic.graph.shape import Shape


@dataclass(frozen=True)
class SeveralLogits(Pass):
    """The length of `num_logits_to_keep` is how many of a row's last tokens get logits."""

    phase = Phase.OUTPUTS
    shown = "QEff's graphs for speculation"

    def apply(self, model: ir.Model) -> None:
        """Select that many tokens before the LM head."""
        editor = Editor(model, "keep")
        op = editor.op
        zero = editor.constant(0)
        one = editor.constant(1)
        wanted = editor.add_input(names.NUM_LOGITS, ir.DataType.INT64, [names.NUM_LOGITS, 1])
        count = editor.length(wanted, axis=0)
        (select,) = editor.nodes(names.SELECT_TOKENS)
        states, last = inputs_of(select)
        first = op("Max", op("Sub", op("Add", last, one), count), zero)
        editor.connect(select, [states, op("Add", first, op("Range", zero, count, one))])
        for value, shape in values_after(select):
            value.shape = ir.Shape([names.BATCH_SIZE, names.NUM_LOGITS, *shape[2:]])
        editor.finish()


@dataclass(frozen=True)
class ContextLengths(Pass):
    """The length of `comp_ctx_lengths` is how many positions attention covers."""

    shown = "QEff `blocking/attention_blocking.py`"

    def symbols(self, shape: Shape) -> dict[str, int]:
        """That length."""
        return {names.CONTEXT: shape.context}

    def apply(self, model: ir.Model) -> None:
        """Add the input, which attention reads as it is lowered."""
        Editor(model, "context").add_input(names.CONTEXT, ir.DataType.INT64, [names.CONTEXT])
