"""A sampler inside the graph, so that logits need not cross the bus.

The inputs have the vendor's names. The steps are in vLLM's order, so a request has one
distribution wherever it is sampled: mask, temperature, min-p, top-k, top-p.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.inputs import NUCLEUS_DRAWS, Per, TensorSpec
from vllm_qaic.graph.ops.nucleus import draw_from_nucleus
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.precision import LARGEST_FP16
from vllm_qaic.graph.shape import Shape


@dataclass(frozen=True)
class DeviceSampler(Pass):
    """The program draws each row's token, and gives it as `next_tokens`."""

    vocab_size: int
    # It draws among so many of the likeliest tokens.
    max_top_k: int
    # Whether it takes a grammar's mask.
    guided: bool = False
    # Whether a row whose top-k is 0 draws from the whole vocabulary.
    without_top_k: bool = False

    shown = None

    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each row's sampling parameters. Together, their fill values choose greedily."""
        mask = TensorSpec(names.TOKEN_BITMASKS, np.bool_, Per.LOGIT, self.vocab_size, fill=True)
        integers = TensorSpec(names.RANDOM_INTEGERS, np.int32, Per.LOGIT, 2 * NUCLEUS_DRAWS, fill=1)
        return (
            *([mask] if self.guided else []),
            *([integers] if self.without_top_k else []),
            TensorSpec(names.TEMPERATURES, np.float32, Per.LOGIT, fill=1),
            TensorSpec(names.MIN_PS, np.float32, Per.LOGIT),
            TensorSpec(names.TOP_KS, np.int32, Per.LOGIT, fill=1),
            TensorSpec(names.TOP_PS, np.float32, Per.LOGIT, fill=1),
            TensorSpec(names.RANDOM_NUMBERS, np.float32, Per.LOGIT, self.max_top_k, fill=0.5),
        )

    def symbols(self, shape: Shape) -> dict[str, int]:
        """Whether the logits come back too."""
        if shape.sampled:
            return {names.HOST_LOGITS: 1, names.LOGITS_WIDTH: 1}
        return {names.HOST_LOGITS: 2, names.LOGITS_WIDTH: self.vocab_size}

    def apply(self, model: ir.Model) -> None:
        """Add `next_tokens`, [batch, num_logits, 1]. A row that has overflowed gets -1."""
        _add_sampler(model, self)


def _add_sampler(model: ir.Model, sampler: DeviceSampler) -> None:
    max_top_k = sampler.max_top_k
    editor = Editor(model, "sampler")
    op = editor.op
    constant = editor.constant
    types = ir.DataType
    logits = model.graph.outputs[0]
    leading = list(logits.shape or ())[:2]
    lowest = constant(-LARGEST_FP16, np.float32)

    declared = {spec.name: spec for spec in sampler.inputs()}

    @functools.cache
    def per_row(name: str) -> ir.Value:
        return op("Unsqueeze", editor.add_declared(declared[name]), constant([1]))

    switch = editor.add_input(names.HOST_LOGITS, types.INT64, [names.HOST_LOGITS])
    cut = op(f"{names.OWN_DOMAIN}::{names.CUT_LOGITS}", logits, switch)
    logits.name = "sampler/logits"
    cut.name = names.LOGITS
    cut.type = logits.type
    cut.shape = ir.Shape([*leading, names.LOGITS_WIDTH])
    model.graph.outputs[0] = cut

    # NaN fails the comparison, so it too becomes the highest number. Every index then stays valid.
    highest = constant(LARGEST_FP16, np.float32)
    logits = op("Where", op("Less", logits, highest), logits, highest)
    logits = op("Where", op("Greater", logits, lowest), logits, lowest)
    is_finite = op("Less", op("Abs", editor.reduce("ReduceMax", logits, [2])), highest)
    if sampler.guided:
        logits = op("Where", per_row(names.TOKEN_BITMASKS), logits, lowest)
    best, ids = editor.multi_op("TopK", [logits, constant([max_top_k])], 2, axis=2)
    # The host asks for a greedy token as the top 1, so no temperature is 0.
    gaps = op("Sub", best, editor.reduce("ReduceMax", best, [2]))
    scores = op("Div", gaps, per_row(names.TEMPERATURES))
    # Exp(scores) would be flushed to zero for tokens that add up to a few percent. So each weight
    # is the square of a root, which is scaled as far as the weights' sum can bear in fp16.
    top = 2.0 ** math.floor(math.log2(LARGEST_FP16 / max_top_k) / 2)
    unscaled_roots = op("Exp", op("Mul", scores, constant(0.5, np.float32)))
    roots = op("Mul", unscaled_roots, constant(top, np.float32))
    weights = op("Mul", roots, roots)
    ranks = constant(np.arange(max_top_k), np.int32)
    likely = op("GreaterOrEqual", scores, op("Log", per_row(names.MIN_PS)))
    kept = op("And", likely, op("Less", ranks, per_row(names.TOP_KS)))
    weights = op("Where", kept, weights, constant(0, np.float32))
    # A card has no exclusive CumSum along this axis.
    ahead = op("Sub", op("CumSum", weights, constant(2)), weights)
    nucleus = op("Mul", editor.reduce("ReduceSum", weights, [2]), per_row(names.TOP_PS))
    kept = op("And", kept, op("LessOrEqual", ahead, nucleus))

    # Gumbel noise turns the largest score into a draw.
    uniform = per_row(names.RANDOM_NUMBERS)
    noisy = op("Sub", scores, op("Log", op("Neg", op("Log", uniform))))
    rank = op("ArgMax", op("Where", kept, noisy, lowest), axis=2)
    tokens = op("GatherElements", ids, rank, axis=2)
    if sampler.without_top_k:
        taken = (names.TEMPERATURES, names.MIN_PS, names.TOP_PS, names.RANDOM_INTEGERS)
        drawn = draw_from_nucleus(model, logits, sampler.vocab_size, *map(per_row, taken))
        has_top_k = op("Greater", per_row(names.TOP_KS), constant(0, np.int32))
        tokens = op("Where", has_top_k, tokens, drawn)
    tokens = op("Where", is_finite, tokens, constant(-1))
    tokens.name = names.NEXT_TOKENS
    tokens.dtype = types.INT64
    tokens.shape = ir.Shape([*leading, 1])
    model.graph.outputs.insert(1, tokens)
    editor.finish()
