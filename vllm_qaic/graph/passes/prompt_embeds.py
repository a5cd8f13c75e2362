"""Let a decoder take a vector in place of any token, as transformers takes `inputs_embeds`.

The inputs are those by which a vision-language decoder takes an image's vectors.
"""

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of

# How the model types begin that scale their embeddings. In the first, a vector that is given
# counts as scaled already. The second scale it too.
_SCALE_ONLY_TOKENS = ("biogpt", "falcon_h1", "gemma", "minicpm3", "vaultgemma", "xglm")
_SCALE_EVERY_VECTOR = ("afmoe", "granite", "hrm_text", "hyperclovax")


def take_embeddings(model: ir.Model, width: int, model_type: str) -> None:
    """Add `image_embeds` [batch, tokens, width], which counts wherever `is_image` is not 0."""
    editor = Editor(model, "embeds")
    if any(value.name == names.IMAGE_EMBEDS for value in model.graph.inputs):
        return
    embedded = _embedded_tokens(editor, width, model_type)
    if embedded is None:
        raise UnsupportedError(
            f"{model_type} does more with its tokens than look up their embeddings: leave "
            "enable_prompt_embeds unset."
        )
    grid = [names.BATCH_SIZE, names.SEQ_LEN]
    given = editor.add_input(names.IMAGE_EMBEDS, ir.DataType.FLOAT, [*grid, width])
    flags = editor.add_input(names.IS_IMAGE, ir.DataType.INT64, [*grid, 1])
    chosen = editor.op("Where", editor.op("Greater", flags, editor.constant(0)), given, None)
    editor.replace(embedded, chosen)
    where = chosen.producer()
    assert where is not None
    where.replace_input_with(2, embedded)
    editor.finish()


def _embedded_tokens(editor: Editor, width: int, model_type: str) -> ir.Value | None:
    """The value that transformers calls `inputs_embeds`, or None if that is not certain."""
    lookup = _only_reader(editor.input(names.INPUT_IDS))
    if lookup is None or lookup.op_type != "Gather":
        return None
    table = inputs_of(lookup)[0]
    if table.shape is None or table.shape[-1] != width:
        return None
    # Such as a norm within the embedding's module.
    inner = names.module_of(str(table.name)) + "."
    weights = editor.graph.initializers
    if any(name.startswith(inner) and "." in name.removeprefix(inner) for name in weights):
        return None
    vectors = lookup.outputs[0]
    scaling = _only_reader(vectors)
    if scaling is None or scaling.op_type != "Mul" or model_type.startswith(_SCALE_EVERY_VECTOR):
        return vectors
    return scaling.outputs[0] if model_type.startswith(_SCALE_ONLY_TOKENS) else None


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 else None
