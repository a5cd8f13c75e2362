"""Check a pooling request in the frontend."""

from typing import TYPE_CHECKING

import msgspec
from vllm.exceptions import VLLMValidationError

from vllm_qaic.compat import TOKEN_TYPES, second_text
from vllm_qaic.features.pooling.layout import LAYOUT, layout_of
from vllm_qaic.features.pooling.tasks import advice_for_task
from vllm_qaic.models.pooling_heads import count_labels

if TYPE_CHECKING:
    from vllm import PoolingParams
    from vllm.config import ModelConfig

    from vllm_qaic.features.pooling.modules import Pooling

# The fields of PoolingParams that are honoured.
POOLING_PARAMS = {
    "dimensions", "extra_kwargs", "requires_token_ids", "task", "use_activation",
    "step_tag_id", "returned_token_ids",
}  # fmt: skip


def check_extra_kwargs(params: "PoolingParams") -> None:
    """Refuse every key of `extra_kwargs` but a pair's token types and a text's layout."""
    for key in (params.extra_kwargs or {}).keys() - {TOKEN_TYPES, LAYOUT}:
        message = f"vllm-qaic has no use for {key} in extra_kwargs."
        raise VLLMValidationError(message, parameter="extra_kwargs")
    try:
        layout_of(params)
    except msgspec.ValidationError as error:
        message = f"{LAYOUT} is the plugin's own, and is malformed: {error}."
        raise VLLMValidationError(message, parameter="extra_kwargs") from None


def settle_task(params: "PoolingParams", pooling: "Pooling | None") -> None:
    """Give a request its engine's task, and refuse another, which a bare client can send."""
    # An engine that only encodes images gives their vectors as embeddings.
    task, tasks = (pooling.task, pooling.tasks) if pooling else ("embed", ("embed",))
    params.task = params.task or task
    if params.task != task:
        advice = advice_for_task(params.task, task, tasks)
        raise VLLMValidationError(advice, parameter="task")


def check_step_params(params: "PoolingParams", model: "ModelConfig") -> None:
    """Refuse options of STEP pooling that name no token, or no label, of the model."""
    if params.step_tag_id is not None and not _is_below(params.step_tag_id, model.get_vocab_size()):
        message = "step_tag_id must be the id of a token in the vocabulary."
        raise VLLMValidationError(message, parameter="step_tag_id")
    if (kept := params.returned_token_ids) is None:
        return
    labels = 0
    if params.task == "token_classify":
        labels = count_labels(model)
    if not isinstance(kept, list) or not all(_is_below(label, labels) for label in kept):
        message = f"returned_token_ids must list labels, of which {params.task} has {labels}."
        raise VLLMValidationError(message, parameter="returned_token_ids")


def _is_below(index: object, count: int) -> bool:
    return type(index) is int and 0 <= index < count


def check_token_types(params: "PoolingParams") -> None:
    """Refuse token types from which the worker could not tell where a pair's second text is."""
    try:
        second_text(params).indices(0)
    except (TypeError, ValueError):
        message = f"{TOKEN_TYPES} must be as vLLM's scoring makes it."
        raise VLLMValidationError(message, parameter="extra_kwargs") from None
