"""Trace an unmodified transformers model, on the meta device, into a graph with no weights."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import onnx_ir as ir
import onnxscript.optimizer
import torch
from transformers import AttentionInterface

from vllm_qaic.export import markers
from vllm_qaic.export.fusions import name_norms_and_rotations
from vllm_qaic.export.layers import LayerStack
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor

# The name of a weight in the graph is this, then its name in the model.
WEIGHT_PREFIX = "lm."


class _Logits(torch.nn.Module):
    def __init__(self, lm: torch.nn.Module) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        positions = torch.where(position_ids < 0, 0, position_ids)
        return self.lm(input_ids=input_ids, position_ids=positions, use_cache=False).logits


def trace(lm: torch.nn.Module) -> ir.Model:
    """Give a graph whose weights are inputs. This empties the model that it is given."""
    AttentionInterface.register(names.OWN_DOMAIN, markers.attention)
    lm.set_attn_implementation(names.OWN_DOMAIN)
    lm.get_output_embeddings().register_forward_pre_hook(markers.select_tokens)
    module = _Logits(lm).to("meta", torch.float32).eval().requires_grad_(False)

    # Any sizes above 1 serve: they only show the tracer which axes vary.
    example = tuple(torch.zeros(2, 3, dtype=torch.int64, device="meta") for _ in range(2))
    stack = LayerStack(module, lm.config.num_hidden_layers, lambda: module(*example))
    axes = {0: names.BATCH_SIZE, 1: names.SEQ_LEN}
    with _quiet():
        model: ir.Model = torch.onnx.export(
            module,
            example,
            dynamo=True,
            opset_version=names.OPSET,
            input_names=[names.INPUT_IDS, names.POSITION_IDS],
            output_names=[names.LOGITS],
            dynamic_shapes=(axes, axes),
            optimize=False,
            verbose=False,
        ).model
        _make_weights_inputs(model.graph)
        onnxscript.optimizer.optimize(model)
    name_norms_and_rotations(model)
    for node in model.graph:
        # These hold stack traces with the paths of the exporting machine.
        node.metadata_props.clear()

    editor = Editor(model, "layers")
    stack.expand(editor, lambda name, like: _declare(model.graph, name, like))
    editor.finish()
    return model


def _make_weights_inputs(graph: ir.Graph) -> None:
    """The optimiser reads initializers, and meta tensors have nothing to read."""
    for name in [name for name in graph.initializers if name.startswith(WEIGHT_PREFIX)]:
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)


def _declare(graph: ir.Graph, name: str, like: ir.Value) -> ir.Value:
    known = next((value for value in graph.inputs if value.name == name), None)
    if known is None:
        known = ir.Value(name=name, type=like.type, shape=like.shape)
        graph.inputs.append(known)
    return known


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's warnings are about its own internals, and users can act on none."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
