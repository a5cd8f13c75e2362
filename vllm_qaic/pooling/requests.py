"""Check a pooling request in the frontend."""

from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError

from vllm_qaic.compat import TOKEN_TYPES, second_text

if TYPE_CHECKING:
    from vllm import PoolingParams

# The fields of PoolingParams that are honoured.
POOLING_PARAMS = {"dimensions", "extra_kwargs", "requires_token_ids", "task", "use_activation"}


def check_extra_kwargs(params: "PoolingParams") -> None:
    """Refuse every key of `extra_kwargs` but the token types, which scoring a pair needs."""
    for key in (params.extra_kwargs or {}).keys() - {TOKEN_TYPES}:
        message = f"vllm-qaic has no use for {key} in extra_kwargs."
        raise VLLMValidationError(message, parameter="extra_kwargs")


def check_token_types(params: "PoolingParams") -> None:
    """Refuse token types from which the worker could not tell where a pair's second text is."""
    try:
        second_text(params).indices(0)
    except (TypeError, ValueError):
        message = f"{TOKEN_TYPES} must be as vLLM's scoring makes it."
        raise VLLMValidationError(message, parameter="extra_kwargs") from None
