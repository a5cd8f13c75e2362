"""Trace an unmodified transformers model, on the meta device, into a graph with no weights."""

import contextlib
import json
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

import onnx_ir as ir
import onnxscript.optimizer
import torch

from vllm_qaic.checkpoints.lazy import on_meta
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.export.fusions import name_norms_and_rotations
from vllm_qaic.export.layers import LayerStack
from vllm_qaic.export.lowering import TRACED_OPSET, lower_operators
from vllm_qaic.export.swap import swapped
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor

# The name of a weight in the graph is this, then its name in the model.
WEIGHT_PREFIX = "lm."
# Any sizes above 1 serve: they only show the tracer which axes vary.
_EXAMPLE_SIZES = {names.BATCH_SIZE: 2, names.SEQ_LEN: 3}


class Input(NamedTuple):
    """The shape and type of a graph input. A string in the shape is a symbolic dimension."""

    shape: Sequence[int | str] = (names.BATCH_SIZE, names.SEQ_LEN)
    dtype: torch.dtype = torch.int64


class Traced(torch.nn.Module):
    """A wrapper round a transformers model that defines a graph's inputs and its one output.

    `forward` takes the inputs in the order of `inputs`.
    """

    inputs: dict[str, Input]
    output: str

    def __init__(self, lm: torch.nn.Module) -> None:
        super().__init__()
        self.lm = lm


def trace(module: Traced, layered: torch.nn.Module) -> ir.Model:
    """Trace `module` into a graph whose weights are inputs, and move it to the meta device.

    `layered` is the submodule that holds the layers.
    """
    _move_to_meta(module)
    example = tuple(map(_example, module.inputs.values()))
    try:
        stack = LayerStack(module, layered, lambda: module(*example))
    except RuntimeError as error:
        raise UnsupportedError(
            f"In transformers {version('transformers')}, {type(module.lm).__name__} cannot run "
            f"without its data ({_first_sentence(error)}), so it cannot be exported. Try a newer "
            "transformers."
        ) from error
    axes = torch.export.ShapesCollection()
    for tensor, given in zip(example, module.inputs.values(), strict=True):
        axes[tensor] = {at: size for at, size in enumerate(given.shape) if isinstance(size, str)}
    with _quiet(), _scalars_kept():
        model: ir.Model = torch.onnx.export(
            module,
            example,
            dynamo=True,
            opset_version=TRACED_OPSET,
            input_names=list(module.inputs),
            output_names=[module.output],
            dynamic_shapes=axes.dynamic_shapes(module, example),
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
    between = stack.expand(editor, lambda name, like: _declare(model.graph, name, like))
    model.metadata_props[names.LAYER_INPUTS] = json.dumps([value.name for value in between])
    lower_operators(editor)
    editor.finish()
    return model


def _first_sentence(error: Exception) -> str:
    return re.split(r"[.,]\s", str(error))[0]


def _example(given: Input) -> torch.Tensor:
    sizes = [_EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in given.shape]
    return torch.zeros(sizes, dtype=given.dtype, device="meta")


def _move_to_meta(module: torch.nn.Module) -> None:
    for part in module.eval().modules():
        # It would read the values of the inputs.
        part.warn_if_padding_and_no_attention_mask = lambda *_: None
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(on_meta(weight), requires_grad=False))
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, on_meta(buffer))


def _make_weights_inputs(graph: ir.Graph) -> None:
    """Turn the weights into graph inputs.

    The optimiser reads initializers, and meta tensors have nothing to read.
    """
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


def _scalars_kept() -> contextlib.AbstractContextManager[None]:
    """Make `torch.tensor(number)` keep its value, which it would lose on the meta device."""
    stock = torch.tensor

    def tensor(data: object, *args: object, **kwargs: object) -> torch.Tensor:
        is_number = isinstance(data, int | float) and not args
        return torch.full((), data, **kwargs) if is_number else stock(data, *args, **kwargs)

    return swapped(torch, tensor=tensor)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence torch's exporter, whose warnings are about its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
