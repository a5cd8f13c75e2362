"""Rewrite the exported graph into a simulator program."""

import json
from pathlib import Path

import onnx_ir as ir
from onnxscript.rewriter.ort_fusions.erfgelu import fuse_erfgelu
from onnxscript.rewriter.ort_fusions.gelu import fuse_gelu

from vllm_qaic.backends.sim.attention import InPlaceAttention, fuse_whole_attention
from vllm_qaic.backends.sim.linear_fusions import fuse_into_linears
from vllm_qaic.backends.sim.linears import (
    linear,
    pack_experts,
    round_batched_weights,
    use_linear_kernels,
)
from vllm_qaic.backends.sim.names import DOMAIN, VERSION, VERSION_KEY
from vllm_qaic.backends.sim.packing import LOGIT_TOKENS
from vllm_qaic.backends.sim.pointwise import lower_pointwise, mark_pointwise
from vllm_qaic.graph import names
from vllm_qaic.graph.attention.markers import attention_layers
from vllm_qaic.graph.editor import (
    Editor,
    inputs_of,
    output_of,
    shape_at,
    states_of,
    static_dim,
)
from vllm_qaic.graph.passes.uncommitted_drafts import RECURRENT_NODES
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec
from vllm_qaic.graph.weight_file import WeightFile


def compile_program(model: ir.Model, spec: ProgramSpec, folder: Path) -> None:
    """Write a decoder's program, which takes packed tokens and updates its state in place."""
    editor = Editor(model, "sim")
    attention = InPlaceAttention(editor, spec)
    for layer in attention_layers(editor):
        attention.swap(layer)
    for node in editor.nodes(names.CROSS_ATTENTION):
        attention.swap_cross(node)
    _select_packed_tokens(editor)
    _use_recurrent_kernels(editor, spec, *attention.slots_and_positions)
    for node in editor.nodes(names.LOW_RANK):
        # The kernel needs no input after `lora_ids`.
        editor.replace(node.outputs[0], editor.op(f"{DOMAIN}::LowRank", *node.inputs[:5]))
    states = _keep_in_place(editor, spec)
    model.metadata_props["vocab_size"] = str(static_dim(model.graph.outputs[0], 2))
    model.metadata_props["caches"] = json.dumps(attention.caches)
    model.metadata_props["longest_write"] = str(attention.longest_write)
    model.metadata_props["states"] = json.dumps(states)
    _use_kernels(editor, spec.formats.mxfp6, folder)
    _forget_shapes(model.graph)
    ir.save(model, folder / names.GRAPH_FILE)


def compile_encoder(model: ir.Model, spec: EncoderSpec, folder: Path) -> None:
    """Write a program with no state."""
    editor = Editor(model, "sim")
    for node in editor.nodes(names.WHOLE_ATTENTION):
        fuse_whole_attention(editor, node)
    _use_kernels(editor, spec.formats.mxfp6, folder)
    ir.save(model, folder / names.GRAPH_FILE)


def _use_recurrent_kernels(
    editor: Editor, spec: ProgramSpec, slots: ir.Value, positions: ir.Value
) -> None:
    op = editor.op
    if spec.input(names.IS_DRAFT):
        # The kernels undo what a draft writes. They know one by its slot, given as -1 - slot.
        flags = op("Reshape", editor.input(names.IS_DRAFT), editor.constant([-1]))
        is_draft = op("Greater", flags, editor.constant(0))
        slots = op("Where", is_draft, op("Sub", editor.constant(-1), slots), slots)
    for node in [node for kind in RECURRENT_NODES for node in editor.nodes(kind)]:
        state, _, _, *inputs = inputs_of(node)
        # A twin that only gives the new state is not needed.
        if node.outputs[0].uses():
            result = op(f"{DOMAIN}::{node.op_type}", state, slots, positions, *inputs)
            editor.replace(node.outputs[0], result)


def _use_kernels(editor: Editor, mxfp6: bool, folder: Path) -> None:
    file = WeightFile(folder)
    graph = editor.graph
    mark_pointwise(editor)
    for node in editor.nodes(names.EXPERTS):
        rows, weights, chosen, *four_bit = inputs_of(node)
        bank, width = pack_experts([weights, *four_bit], mxfp6, file)
        (product,) = linear(editor, rows, [width], [editor.initializer(bank)], chosen, routes=1.0)
        editor.replace(node.outputs[0], product)
    editor.finish()
    fuse_erfgelu(editor.model)
    fuse_gelu(editor.model)
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    use_linear_kernels(editor, mxfp6, file)
    if mxfp6:
        round_batched_weights(editor, file)
    editor.finish()
    fuse_into_linears(editor)
    lower_pointwise(editor)
    file.adopt(graph)
    editor.model.metadata_props[VERSION_KEY] = str(VERSION)


def _keep_in_place(editor: Editor, spec: ProgramSpec) -> dict[str, list[int]]:
    """Remove the outputs of the remaining states, so that no run copies them. Gives shapes."""
    symbols = spec.symbols(spec.shapes[0])
    shapes = {}
    for name in states_of(editor.graph):
        output = output_of(editor.graph, name)
        shapes[name] = list(shape_at(output, symbols))
        editor.graph.outputs.remove(output)
    return shapes


def _select_packed_tokens(editor: Editor) -> None:
    logit_tokens = editor.add_input(LOGIT_TOKENS, ir.DataType.INT64, ["kept", 1])
    for node in editor.nodes(names.SELECT_TOKENS):
        tokens = editor.op("Squeeze", inputs_of(node)[0], editor.constant([0]))
        editor.replace(node.outputs[0], editor.op("Gather", tokens, logit_tokens))
    # There is no bus to spare, so the device cuts the logits after the run.
    for node in editor.nodes(names.CUT_LOGITS):
        whole = inputs_of(node)[0]
        shape = whole.shape
        editor.replace(node.outputs[0], whole)
        whole.shape = shape


def _forget_shapes(graph: ir.Graph) -> None:
    """Clear the traced shapes: they are of padded runs, and onnxruntime would plan by them."""
    for value in (value for node in graph for value in node.outputs):
        if not value.is_graph_output():
            value.shape = None
            value.type = None
    for value in (*graph.inputs, *graph.outputs):
        value.shape = ir.Shape([None] * len(value.shape or ()))
