"""The graph pass of `mxfp6_refine`: give each matmul the rounding error of its outlier channels.

`x @ w` becomes `[x[channels], x] @ [error[channels]; w]`. It is still one matmul by a constant, so
the card's compiler rounds it like any other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, constant_matmuls, inputs_of, static_dim
from vllm_qaic.graph.microscaling import BLOCK, mxfp6_steps, nearest_eighths
from vllm_qaic.graph.passes.base import Pass, Phase
from vllm_qaic.graph.stored_weights import FourBitWeight
from vllm_qaic.graph.weight_file import DerivedWeight, read_weight

# By the name of a linear module: the indices of its channels, in rising order.
Channels = Mapping[str, Sequence[int]]
# The key of the model's Channels in its `meta`. They are measured, so they are no field.
CHANNELS = "outlier_channels"
# In eighths. The next element would raise its block's scale, and so be rounded again.
_LARGEST_IN_SCALE = 30


def with_errors(weight: np.ndarray, channels: Sequence[int]) -> np.ndarray:
    """A [depth, columns] weight, below a row for the rounding error of each of the channels.

    Those channels are rounded here. So the sum is right on a card that rounds more finely, too.
    """
    count = len(channels)
    refined = np.empty((count + len(weight), weight.shape[1]), weight.dtype)
    refined[count:] = weight
    for row, channel in enumerate(channels):
        block = refined[count + channel // BLOCK * BLOCK :][:BLOCK]
        if not row or channel // BLOCK != channels[row - 1] // BLOCK:
            steps = mxfp6_steps(np.abs(block.astype(np.float32)).max(0))
        exact = refined[count + channel].astype(np.float32)
        rounded = steps * nearest_eighths(exact / steps, _LARGEST_IN_SCALE)
        refined[row] = exact - rounded
        refined[count + channel] = rounded
    return refined


class _RefinedWeight(DerivedWeight):
    """The result of `with_errors`, which is worked out when a back end writes it."""

    def __init__(self, source: ir.Value, channels: Sequence[int]) -> None:
        tensor = source.const_value
        assert tensor is not None
        dtype = ir.DataType.FLOAT16 if isinstance(tensor, FourBitWeight) else tensor.dtype
        shape = (len(channels) + static_dim(source, 0), static_dim(source, 1))
        super().__init__(f"{source.name}{names.REFINED}", dtype, shape, [])
        self._source = source
        self._channels = channels

    def numpy(self) -> np.ndarray:
        """The rows of errors, and then the weight."""
        weight = read_weight(self._source).astype(self.dtype.numpy(), copy=False)
        return with_errors(weight, self._channels)


@dataclass(frozen=True)
class Refine(Pass):
    """Each matmul also corrects the MXFP6 rounding of its outlier channels."""

    phase = Phase.FORMS
    shown = None

    def apply(self, model: ir.Model) -> None:
        """Widen the matmuls by the channels in the model's `meta`."""
        _refine_matmuls(model, model.meta[CHANNELS])


def _refine_matmuls(model: ir.Model, channels: Channels) -> None:
    """Refine the matmul of each module that has channels. Those with one input still share it."""
    editor = Editor(model, "refine")
    widened: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    refined: dict[ir.Value, ir.Value] = {}
    for node in constant_matmuls(editor):
        states, weight = inputs_of(node)
        if not (own := tuple(channels.get(names.module_of(str(weight.name)), ()))):
            continue
        if (states, own) not in widened:
            outliers = editor.op("Gather", states, editor.constant(own), axis=-1)
            widened[states, own] = editor.op("Concat", outliers, states, axis=-1)
        if weight not in refined:
            refined[weight] = editor.initializer(_RefinedWeight(weight, own))
            refined[weight].metadata_props.update(weight.metadata_props)
        node.replace_input_with(0, widened[states, own])
        node.replace_input_with(1, refined[weight])
    editor.finish()
