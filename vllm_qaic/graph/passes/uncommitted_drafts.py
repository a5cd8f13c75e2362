"""Keep drafts out of a hybrid's recurrent state, which could not take a rejected one back.

Each recurrent node gets a twin to which drafts are padding. The node gives the tokens' results, and
the twin the new state. The next run then begins with the drafts that were accepted.
"""

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of

RECURRENT_NODES = (names.CONVOLUTION, names.RECURRENCE, names.SELECTIVE_SCAN)


def leave_drafts_uncommitted(model: ir.Model) -> None:
    """Add the input `is_draft`, [batch, tokens, 1]. A row's drafts must be its last tokens."""
    editor = Editor(model, "drafts")
    nodes = [node for kind in RECURRENT_NODES for node in editor.nodes(kind)]
    if not nodes:
        return
    op = editor.op
    flags = editor.add_input(
        names.IS_DRAFT, ir.DataType.INT64, [names.BATCH_SIZE, names.SEQ_LEN, 1]
    )
    is_draft = op("Greater", op("Squeeze", flags, editor.constant([2])), editor.constant(0))
    known = op("Where", is_draft, editor.constant(names.PADDING), editor.input(names.POSITION_IDS))
    for node in nodes:
        state, slots, _, *others = inputs_of(node)
        kind = f"{node.domain}::{node.op_type}"
        _, new_state = editor.multi_op(kind, [state, slots, known, *others], 2)
        twin = new_state.producer()
        assert twin is not None
        twin.overload = node.overload
        editor.replace(node.outputs[1], new_state)
    editor.finish()
