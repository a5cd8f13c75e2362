"""How Python code leaves a node of our own in the traced graph."""

from collections.abc import Mapping, Sequence

import torch

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names

# Arguments that transformers passes down, and that have no bearing on a result.
_HARMLESS_ARGUMENTS = {
    "dropout",
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
}


def mark(
    op_type: str,
    inputs: Sequence[torch.Tensor],
    shape: Sequence[int | torch.SymInt] | None = None,
    **attributes: int | float,
) -> torch.Tensor:
    """Emit a node of the plugin's domain. Its result is like its first input, or has `shape`."""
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


def refuse_arguments(caller: str, arguments: Mapping[str, object]) -> None:
    """Raise an UnsupportedError for an argument that is set, and that a marker would ignore."""
    for name, given in arguments.items():
        if name not in _HARMLESS_ARGUMENTS and given is not None and given is not False:
            raise UnsupportedError(f"{caller} has {name}, which is not implemented.")


def select_tokens(head: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    """Emit a SelectTokens node, as a hook before the LM head: the result is [batch, 1, width]."""
    (states,) = args
    return mark(names.SELECT_TOKENS, [states], (states.shape[0], 1, states.shape[2]))
