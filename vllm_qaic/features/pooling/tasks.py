"""Choose a pooling engine's task, and which of transformers' models its program is made from."""

from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.models.architectures import meta_model
from vllm_qaic.models.pooling_types import COLBERT_ARCHITECTURES, REWARD_LABELS

if TYPE_CHECKING:
    from vllm.config import ModelConfig

TOKEN_TASKS = ("token_embed", "token_classify")
CLASSIFYING_TASKS = ("classify", "token_classify")
_TASKS = ("embed", "classify", *TOKEN_TASKS)


def label_tokens(model: "ModelConfig") -> list[str] | None:
    """The tokens whose logits serve as a classifier's, as in Qwen3-Reranker."""
    return getattr(model.hf_config, "classifier_from_token", None)


def reward_labels(model: "ModelConfig") -> int:
    """How many scores a token gets from a reward head that transformers lacks. 0 for no head."""
    return max((REWARD_LABELS.get(name, 0) for name in model.architectures), default=0)


def is_colbert(model: "ModelConfig") -> bool:
    """Whether config.json names a ColBERT architecture."""
    return not COLBERT_ARCHITECTURES.isdisjoint(model.architectures)


def choose_task(model: "ModelConfig", config: QaicConfig, late_interaction: bool) -> str:
    """The task that requests have: the one that is asked for, or else the model's own."""
    asked = model.pooler_config.task
    if asked not in (None, *_TASKS):
        raise UnsupportedError(f"vllm-qaic pools for the tasks {', '.join(_TASKS)} only.")
    possible = possible_tasks(model, late_interaction)
    task = asked or possible[0]
    classifies = config.task in ("classify", "score")
    rewards = config.task == "reward" and task == "token_classify"
    if config.task and not rewards and classifies != (task in CLASSIFYING_TASKS):
        if asked:
            raise ConfigError(f"task={config.task!r} disagrees with pooler_config's {asked!r}.")
        task = "classify" if classifies else "embed"
    # The check of the checkpoint's tensors finds out whether an embedder has a classifier.
    if task not in possible and (task, possible[0]) != ("classify", "embed"):
        raise ConfigError(
            f"{model.architecture} has no head for the task {task}. Its tasks are "
            f"{', '.join(possible)}: set one of them, or none."
        )
    if label_tokens(model) is not None and model.convert_type != "classify":
        raise ConfigError("classifier_from_token makes a classifier: set convert='classify'.")
    return task


def program_task(model: "ModelConfig", task: str, in_chunks: bool) -> str:
    """The task of the program. With "embed" it gives hidden states, and the host has any head."""
    has_own_head = label_tokens(model) is None and not reward_labels(model)
    if task not in CLASSIFYING_TASKS or in_chunks or not has_own_head:
        return "embed"
    if _is_for(model, "TokenClassification"):
        return "token_classify"
    # An encoder's graph picks one token before its classifier.
    if task == "token_classify" and not hasattr(meta_model(model.hf_config, "classify"), "score"):
        return "embed"
    return "classify"


def offered_tasks(task: str, possible: tuple[str, ...]) -> tuple[str, ...]:
    """The tasks to report to vLLM: the same head's for whole texts and for tokens.

    vLLM serves the engine's, and names the setting to whoever asks for the other.
    """
    pair = CLASSIFYING_TASKS if task in CLASSIFYING_TASKS else ("embed", "token_embed")
    return tuple(name for name in pair if name == task or name in possible)


def advice_for_task(asked: str, task: str, possible: tuple[str, ...]) -> str:
    """What to tell a caller who has asked an engine of one task for another."""
    if asked not in possible:
        return f"The model has no head for {asked}. Ask for this engine's task, {task}."
    return (
        f"This engine's task is {task}. For {asked}, start it with "
        f'PoolerConfig(task="{asked}"), or --pooler-config.task {asked}.'
    )


def possible_tasks(model: "ModelConfig", late_interaction: bool) -> tuple[str, ...]:
    """The tasks that an engine of this model can have. The model's own comes first."""
    if late_interaction:
        return ("token_embed",)
    if reward_labels(model):
        return ("token_classify",)
    if label_tokens(model) is not None:
        return CLASSIFYING_TASKS
    if _is_for(model, "TokenClassification"):
        return ("token_classify", "embed", "token_embed")
    if model.convert_type == "classify" or _is_for(model, "SequenceClassification"):
        return (*CLASSIFYING_TASKS, "embed", "token_embed")
    return ("embed", "token_embed")


def _is_for(model: "ModelConfig", head: str) -> bool:
    return any(name.endswith(f"For{head}") for name in model.architectures)
