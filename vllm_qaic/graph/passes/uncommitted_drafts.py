"""Keep drafts out of a hybrid's recurrent state, which could not take a rejected one back.

Each recurrent node gets a twin to which drafts are padding. The node gives the tokens' results, and
the twin the new state. The next run then begins with the drafts that were accepted.
"""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.inputs import TensorSpec, token_input
from vllm_qaic.graph.passes.base import Pass

RECURRENT_NODES = (names.CONVOLUTION, names.RECURRENCE, names.SELECTIVE_SCAN)


@dataclass(frozen=True)
class UncommittedDrafts(Pass):
    """The input `is_draft` says which of a row's last tokens the recurrent state leaves out."""

    shown = None

    def inputs(self) -> tuple[TensorSpec, ...]:
        """That input."""
        return (token_input(names.IS_DRAFT, 1),)

    def apply(self, model: ir.Model) -> None:
        """Add the twins."""
        editor = Editor(model, "drafts")
        nodes = [node for kind in RECURRENT_NODES for node in editor.nodes(kind)]
        op = editor.op
        flags = editor.add_declared(*self.inputs())
        is_draft = op("Greater", op("Squeeze", flags, editor.constant([2])), editor.constant(0))
        known = op(
            "Where", is_draft, editor.constant(names.PADDING), editor.input(names.POSITION_IDS)
        )
        for node in nodes:
            state, slots, _, *others = inputs_of(node)
            kind = f"{node.domain}::{node.op_type}"
            _, new_state = editor.multi_op(kind, [state, slots, known, *others], 2)
            twin = new_state.producer()
            assert twin is not None
            twin.overload = node.overload
            twin.metadata_props.update(node.metadata_props)
            editor.replace(node.outputs[1], new_state)
        editor.finish()
