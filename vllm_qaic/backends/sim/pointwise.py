"""Norms and SwiGLU. A Linear kernel takes in those beside it, and onnxruntime runs the others."""

import onnx_ir as ir

from vllm_qaic.backends.sim.names import DOMAIN
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by

RMS_NORM = "RmsNorm"
SWIGLU = "SwiGlu"


def mark_pointwise(editor: Editor) -> None:
    """Make each RMS norm and each SwiGLU one node."""
    for node in editor.nodes(names.RMS_NORM):
        epsilon = node.attributes["epsilon"].as_float()
        normed = editor.op(f"{DOMAIN}::{RMS_NORM}", *node.inputs, epsilon=epsilon)
        editor.replace(node.outputs[0], normed)
    for node in editor.nodes("Mul"):
        activated, up = inputs_of(node)
        silu = made_by(activated, "Mul")
        if silu is None or not _alike(activated, up):
            continue
        gate, factor = inputs_of(silu)
        sigmoid = made_by(factor, "Sigmoid")
        if sigmoid and sigmoid.inputs[0] is gate:
            editor.replace(node.outputs[0], editor.op(f"{DOMAIN}::{SWIGLU}", gate, up))


def lower_pointwise(editor: Editor) -> None:
    """Give the marked nodes that remain to onnxruntime's own operators."""
    for node in editor.nodes(RMS_NORM):
        epsilon = node.attributes["epsilon"].as_float()
        normed = editor.op("SimplifiedLayerNormalization", *node.inputs, epsilon=epsilon)
        editor.replace(node.outputs[0], normed)
    for node in editor.nodes(SWIGLU):
        gate, up = inputs_of(node)
        silu = editor.op("com.microsoft::QuickGelu", gate, alpha=1.0)
        editor.replace(node.outputs[0], editor.op("Mul", silu, up))
    editor.finish()


def _alike(first: ir.Value, second: ir.Value) -> bool:
    return first.shape is not None and first.shape == second.shape
