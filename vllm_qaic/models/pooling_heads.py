"""Which head a pooling model has, by its config."""

from typing import TYPE_CHECKING

from vllm_qaic.models.architectures import meta_model
from vllm_qaic.models.pooling_types import COLBERT_ARCHITECTURES, REWARD_LABELS

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def label_tokens(model: "ModelConfig") -> list[str] | None:
    """The tokens whose logits serve as a classifier's, as in Qwen3-Reranker."""
    return getattr(model.hf_config, "classifier_from_token", None)


def reward_labels(model: "ModelConfig") -> int:
    """How many scores a token gets from a reward head that transformers lacks. 0 for no head."""
    return max((REWARD_LABELS.get(name, 0) for name in model.architectures), default=0)


def is_colbert(model: "ModelConfig") -> bool:
    """Whether config.json names a ColBERT architecture."""
    return not COLBERT_ARCHITECTURES.isdisjoint(model.architectures)


def count_labels(model: "ModelConfig") -> int:
    """How many scores its classifier gives."""
    return reward_labels(model) or model.hf_config.num_labels


def saved_activation(model: "ModelConfig") -> str | None:
    """The class name of the activation that an older cross-encoder has in its config.json."""
    config = model.hf_config
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    return named or getattr(config, "sbert_ce_default_activation_function", None)


def classifier_task(model: "ModelConfig", task: str) -> str | None:
    """The task of transformers' model that has the head for a classifying task, if any has."""
    if label_tokens(model) is not None or reward_labels(model):
        return None
    if _is_for(model, "TokenClassification"):
        return "token_classify"
    # An encoder's graph picks one token before its classifier.
    if task == "token_classify" and not hasattr(meta_model(model.hf_config, "classify"), "score"):
        return None
    return "classify"


def possible_tasks(model: "ModelConfig", late_interaction: bool) -> tuple[str, ...]:
    """The tasks that an engine of this model can have. The model's own comes first."""
    if late_interaction:
        return ("token_embed",)
    if reward_labels(model):
        return ("token_classify",)
    if label_tokens(model) is not None:
        return ("classify", "token_classify")
    if _is_for(model, "TokenClassification"):
        return ("token_classify", "embed", "token_embed")
    if model.convert_type == "classify" or _is_for(model, "SequenceClassification"):
        return ("classify", "token_classify", "embed", "token_embed")
    return ("embed", "token_embed")


def _is_for(model: "ModelConfig", head: str) -> bool:
    return any(name.endswith(f"For{head}") for name in model.architectures)
