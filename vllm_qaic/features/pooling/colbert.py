"""How a late-interaction model marks, pads and cuts its texts, and which tokens it skips.

Stanford's checkpoints, PyLate's and sentence-transformers' own each save this in another form.
"""

import string
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

_Length = Annotated[int, msgspec.Meta(gt=0)]
_QUERY_LENGTH = 32
# Any of these in config_sentence_transformers.json shows that PyLate has saved the model.
PYLATE_FIELDS = """query_prefix document_prefix query_length document_length query_expansion
    do_query_expansion attend_to_expansion_tokens attend_to_mask_tokens skiplist_words"""
_TRANSFORMER_FIELDS = ("query_length", "document_length", "query_expansion")


class Expansion(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A query is padded to `length` with a token whose vectors count in the score."""

    # With "fixed", a longer query is cut to that length too.
    strategy: Literal["fixed", "min"]
    length: _Length
    attend: bool = False
    # By default the tokenizer's mask token, or else its end token.
    token: str | None = None


class Colbert(msgspec.Struct, frozen=True):
    """The settings of late interaction. A text's role is "query" or "document"."""

    # By role. A marker is one token, even if the tokenizer would split it.
    markers: dict[str, str] = {}
    query_length: _Length | None = None
    document_length: _Length | None = None
    query_expansion: Expansion | None = None
    skiplist_words: tuple[str, ...] = ()
    skiplist_tasks: tuple[str, ...] = ("document",)

    def length(self, role: str | None) -> int | None:
        """The number of tokens to which a text in this role is cut."""
        expansion = self.query_expansion
        if role == "query" and expansion and expansion.strategy == "fixed":
            return expansion.length
        return {"query": self.query_length, "document": self.document_length}.get(role or "")


def from_metadata(metadata: Mapping[str, Any]) -> Colbert:
    """The settings of one of Stanford's checkpoints, from its artifact.metadata."""
    query = metadata.get("query_token_id") or "[unused0]"
    document = metadata.get("doc_token_id") or "[unused1]"
    settings = {
        "markers": {"query": f"{query} ", "document": f"{document} "},
        "document_length": metadata.get("doc_maxlen"),
        "query_expansion": _fixed(
            metadata.get("query_maxlen"), metadata.get("attend_to_mask_tokens")
        ),
        "skiplist_words": list(string.punctuation * bool(metadata.get("mask_punctuation", True))),
    }
    return msgspec.convert(settings, Colbert)


def from_modules(
    general: Mapping[str, Any], transformer: Mapping[str, Any], mask: Mapping[str, Any] | None
) -> Colbert:
    """The settings in the files of the model, its Transformer and any MultiVectorMask."""
    roles = [role for role in ("query", "document") if f"{role}_prefix" in general]
    settings: dict[str, Any] = {"markers": {r: general[f"{r}_prefix"] or "" for r in roles}}
    is_pylates = any(name in general for name in PYLATE_FIELDS.split())
    if is_pylates and general.get("do_query_expansion") is not False:
        attend = general.get("attend_to_expansion_tokens", general.get("attend_to_mask_tokens"))
        settings["query_expansion"] = _fixed(general.get("query_length"), attend)
    for file in (general, transformer):
        settings |= {name: file[name] for name in _TRANSFORMER_FIELDS if name in file}
    if mask is not None:
        settings["skiplist_words"] = mask.get("skiplist_words") or ()
        if (tasks := mask.get("skiplist_tasks")) is not None:
            settings["skiplist_tasks"] = [tasks] if isinstance(tasks, str) else tasks
    elif general.get("skiplist_words") is not None:
        settings["skiplist_words"] = general["skiplist_words"]
    elif roles or general.get("model_type") == "ColBERT":
        settings["skiplist_words"] = list(string.punctuation)
    return msgspec.convert(settings, Colbert)


def _fixed(length: object, attend: object) -> dict[str, object]:
    return {"strategy": "fixed", "length": length or _QUERY_LENGTH, "attend": bool(attend)}
