"""How Python code leaves a node of our own in the traced graph."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names

# Arguments that reach an attention function and have no bearing on its result.
_BYSTANDERS = {"dropout", "position_ids", "cache_position", "use_cache"}


def mark(
    op_type: str,
    inputs: Sequence[torch.Tensor],
    shape: Sequence[Any] | None = None,
    **attributes: int | float,
) -> torch.Tensor:
    """One node whose result is like its first input, or has the given shape."""
    first = inputs[0]
    result = torch.onnx.ops.symbolic(
        f"{names.OWN_DOMAIN}::{op_type}",
        inputs,
        attributes,
        dtype=first.dtype,
        shape=first.shape if shape is None else shape,
        version=1,
    )
    return result.to(first.device)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function that transformers calls. The cache is wired in after the trace."""
    others["attention_mask"] = attention_mask
    for name, given in others.items():
        if name not in _BYSTANDERS and given is not None and given is not False:
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}` to attention, which is not implemented."
            )
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    attended = mark(names.ATTENTION, [query, key, value], scale=scale, window=sliding_window or 0)
    return attended.transpose(1, 2), None


def select_tokens(head: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    """A hook before the LM head, so that it runs on one token of each row."""
    (states,) = args
    return mark(names.SELECT_TOKENS, [states], (states.shape[0], 1, states.shape[2]))
