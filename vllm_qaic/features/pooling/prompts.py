"""The prompts that sentence-transformers puts before a model's texts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_qaic.errors import CheckpointError


@dataclass(frozen=True)
class Prompts:
    """A model's saved prompts."""

    by_name: Mapping[str, str] = field(default_factory=dict)
    # The text of the one that is added when a request names none.
    default: str = ""
    # False if the Pooling module leaves a prompt's tokens out.
    are_pooled: bool = True


def read_prompts(general: Mapping[str, Any], markers: Mapping[str, str], pooled: bool) -> Prompts:
    """The prompts in config_sentence_transformers.json. ColBERT's `markers` go before theirs."""
    saved = {"query": "", "document": ""} | (general.get("prompts") or {})
    by_name = {name: "" if text is None else text for name, text in saved.items()}
    if not all(isinstance(text, str) for text in by_name.values()):
        raise CheckpointError(f"prompts={general['prompts']!r} must give a text for each name.")
    by_name |= {name: mark + by_name[name].removeprefix(mark) for name, mark in markers.items()}
    name = general.get("default_prompt_name")
    if name is not None and name not in by_name:
        raise CheckpointError(f"default_prompt_name={name!r} is none of the model's prompts.")
    return Prompts(by_name, "" if name is None else by_name[name], pooled)
