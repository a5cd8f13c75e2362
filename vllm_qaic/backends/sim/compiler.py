"""Rewrite the exported graph into a simulator program."""

from pathlib import Path

import onnx_ir as ir

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.backends.sim.attention import InPlaceAttention
from vllm_qaic.backends.sim.matmuls import use_int8_matmuls
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.weight_file import WeightFile


def compile_program(model: ir.Model, spec: ProgramSpec, folder: Path) -> None:
    editor, file = Editor(model, "sim"), WeightFile(folder)

    attention = InPlaceAttention(editor, spec.mxint8_kv)
    for node in editor.nodes(names.ATTENTION):
        attention.swap(node)
    _select_packed_tokens(editor)
    _use_norm_kernel(editor)
    editor.finish()
    for unused in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(unused)
    if spec.mxfp6:
        use_int8_matmuls(editor, file)
        editor.finish()

    _forget_shapes(model.graph)
    file.adopt(model.graph)
    ir.save(model, folder / names.GRAPH_FILE)


def _select_packed_tokens(editor: Editor) -> None:
    kept = editor.add_input("logit_tokens", ir.DataType.INT64, ["kept"])
    for node in editor.nodes(names.SELECT_TOKENS):
        editor.replace(node.outputs[0], editor.op("Gather", inputs_of(node)[0], kept, axis=1))


def _use_norm_kernel(editor: Editor) -> None:
    for node in editor.nodes(names.RMS_NORM):
        epsilon = node.attributes["epsilon"].as_float()
        normed = editor.op("SimplifiedLayerNormalization", *node.inputs, axis=-1, epsilon=epsilon)
        editor.replace(node.outputs[0], normed)


def _forget_shapes(graph: ir.Graph) -> None:
    """The traced shapes are those of padded runs, and onnxruntime would plan memory by them."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
    logits = graph.outputs[0]
    logits.shape = ir.Shape([1, "kept", *(logits.shape or ())[2:]])
