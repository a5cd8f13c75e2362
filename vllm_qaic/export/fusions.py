"""Turn the traced arithmetic of RMS norm and RoPE back into single nodes.

A form that matches neither pattern stays as it was traced: slower, and just as right.
"""

import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.pattern import (
    OpsetPatternBuilder,
    RewriterContext,
    RewriteRuleClassBase,
    Var,
)

from vllm_qaic.graph import names


def _number(value: ir.Value) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


class _RmsNorm(RewriteRuleClassBase):
    """Rewrites weight * x / sqrt(mean(x ** 2) + epsilon) as CustomRMSNorm."""

    def __init__(self, weight_first: bool) -> None:
        super().__init__()
        self._weight_first = weight_first

    def pattern(self, op: OpsetPatternBuilder, x: Var, weight: Var, epsilon: Var) -> object:
        mean = op.ReduceMean(op.Pow(x, 2.0), [-1], keepdims=1)
        unit = op.Mul(x, op.Reciprocal(op.Sqrt(op.Add(mean, epsilon))))
        return op.Mul(weight, unit) if self._weight_first else op.Mul(unit, weight)

    def check(self, context: object, x: ir.Value, weight: ir.Value, epsilon: ir.Value) -> bool:
        fits = x.shape is not None and weight.shape == ir.Shape(x.shape[-1:])
        return fits and _number(epsilon) is not None

    def rewrite(
        self, op: RewriterContext, x: ir.Value, weight: ir.Value, epsilon: ir.Value
    ) -> ir.Value:
        return op.CustomRMSNorm(x, weight, epsilon=_number(epsilon), _domain=names.NORM_DOMAIN)


class _Rotary(RewriteRuleClassBase):
    """Rewrites x * cos + rotate_half(x) * sin as Rotary."""

    def pattern(
        self, op: OpsetPatternBuilder, x: Var, cos: Var, sin: Var, middle: Var, split: Var, end: Var
    ) -> object:
        low = op.Slice(x, [0], middle, [3], [1])
        high = op.Slice(x, split, end, [3], [1])
        turned = op.Concat(op.Neg(high), low, axis=-1)
        return op.Add(op.Mul(x, op.Unsqueeze(cos, [1])), op.Mul(turned, op.Unsqueeze(sin, [1])))

    def check(
        self,
        context: object,
        x: ir.Value,
        middle: ir.Value,
        split: ir.Value,
        end: ir.Value,
        **_: object,
    ) -> bool:
        size = x.shape[-1] if x.shape is not None else None
        if not isinstance(size, int):
            return False
        return _number(middle) == _number(split) == size / 2 and (_number(end) or 0) >= size

    def rewrite(
        self, op: RewriterContext, x: ir.Value, cos: ir.Value, sin: ir.Value, **_: object
    ) -> ir.Value:
        return op.Rotary(x, cos, sin, _domain=names.OWN_DOMAIN)


def name_norms_and_rotations(model: ir.Model) -> None:
    """Fuse each RMS norm and each application of RoPE into one node."""
    # Queries and keys share their cos and sin nodes, so a match may not remove what it spans.
    rules = [_RmsNorm.rule(True), _RmsNorm.rule(False), _Rotary.rule(remove_nodes=False)]
    rewriter.rewrite(model, rules)
