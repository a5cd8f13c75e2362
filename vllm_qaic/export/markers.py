"""How Python code leaves a node of our own in the traced graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names

# Arguments that transformers passes down, and that have no bearing on a result.
_BYSTANDERS = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict"}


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


def refuse_arguments(caller: str, arguments: Mapping[str, Any]) -> None:
    """For those that a stand-in of ours was given and does not use."""
    for name, given in arguments.items():
        if name not in _BYSTANDERS and given is not None and given is not False:
            raise UnsupportedError(f"{caller} has {name}, which is not implemented.")


def select_tokens(head: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    """A hook before the LM head, so that it runs on one token of each row."""
    (states,) = args
    return mark(names.SELECT_TOKENS, [states], (states.shape[0], 1, states.shape[2]))
