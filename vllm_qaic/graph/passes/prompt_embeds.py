"""Let a decoder take a vector in place of any token, as transformers takes `inputs_embeds`.

The inputs are those by which a vision-language decoder takes an image's vectors.
"""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.inputs import TensorSpec, token_input
from vllm_qaic.graph.passes.base import Pass, Phase


@dataclass(frozen=True)
class PromptEmbeddings(Pass):
    """`image_embeds` replaces a token's embedding wherever `is_image` is not 0."""

    width: int
    # If the model scales its embeddings: whether a given vector counts as scaled already.
    # None if that is not known.
    is_scaled: bool | None = None

    phase = Phase.INPUTS
    shown = None

    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those two inputs."""
        return token_input(names.IMAGE_EMBEDS, self.width), token_input(names.IS_IMAGE, 1)

    def apply(self, model: ir.Model) -> None:
        """Choose between the two vectors, before anything reads the embedding."""
        editor = Editor(model, "embeds")
        embedded = _embedded_tokens(editor, self.width, self.is_scaled)
        if embedded is None:
            raise UnsupportedError(
                "The model does more with its tokens than look up their embeddings: leave "
                "enable_prompt_embeds unset."
            )
        given, flags = map(editor.add_declared, self.inputs())
        chosen = editor.op("Where", editor.op("Greater", flags, editor.constant(0)), given, None)
        editor.replace(embedded, chosen)
        where = chosen.producer()
        assert where is not None
        where.replace_input_with(2, embedded)
        editor.finish()


def _embedded_tokens(editor: Editor, width: int, is_scaled: bool | None) -> ir.Value | None:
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
    if scaling is None or scaling.op_type != "Mul" or is_scaled is False:
        return vectors
    return scaling.outputs[0] if is_scaled else None


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 else None
