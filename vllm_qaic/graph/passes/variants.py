"""Optional inputs. They are added at compile time, so that one export serves every program."""

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of

# The index of `read_count` among the inputs of an attention node.
_READ_COUNT = 8


def keep_several_logits(model: ir.Model) -> None:
    """Add `num_logits_to_keep`, whose length is how many of a row's last tokens get logits."""
    editor = Editor(model, "keep")
    op = editor.op
    zero = editor.constant(0)
    one = editor.constant(1)
    wanted = editor.add_input(names.NUM_LOGITS, ir.DataType.INT64, [names.NUM_LOGITS, 1])
    count = op("Gather", op("Shape", wanted), zero)
    (select,) = editor.nodes(names.SELECT_TOKENS)
    first = op("Max", op("Sub", op("Add", inputs_of(select)[1], one), count), zero)
    select.replace_input_with(1, op("Add", first, op("Range", zero, count, one)))

    # Every value from here on has that many tokens. The list grows as it is walked.
    after = list(select.outputs)
    for value in after:
        if value.shape is not None:
            value.shape = ir.Shape([names.BATCH_SIZE, names.NUM_LOGITS, *value.shape[2:]])
        after += (output for node in value.consumers() for output in node.outputs)
    editor.finish()


def limit_context(model: ir.Model) -> None:
    """Add `comp_ctx_lengths`, whose length is how many positions attention covers."""
    editor = Editor(model, "context")
    length = editor.add_input(names.CONTEXT, ir.DataType.INT64, [names.CONTEXT])
    whole = inputs_of(editor.nodes(names.ATTENTION)[0])[_READ_COUNT]
    editor.replace(whole, editor.op("Gather", editor.op("Shape", length), editor.constant(0)))
    editor.finish()
