"""Prepare a text in the frontend as sentence-transformers does, around vLLM's tokenising."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from vllm.exceptions import VLLMValidationError

from vllm_qaic.features.pooling.colbert import Expansion
from vllm_qaic.features.pooling.layout import LAYOUT, Layout
from vllm_qaic.features.pooling.modules import Pooling

if TYPE_CHECKING:
    from vllm.renderers import TokenizeParams
    from vllm.tokenizers import TokenizerLike

# The field of a request, or the key of extra_kwargs, that chooses one of the saved prompts.
PROMPT_NAME = "prompt_name"
# In vLLM's record of a text to render: whether it is a score's "query" or its "document".
ROLE = "qaic_role"

# vLLM's records of a text to render, and of the engine's input that it becomes.
Record = dict[str, Any]


class TextRenderer:
    """Adds the model's prompt to a text, and applies ColBERT's rules to it."""

    def __init__(self, pooling: Pooling, tokenizer: "TokenizerLike") -> None:
        self._pooling = pooling
        self._prompts = pooling.modules.prompts
        self._colbert = pooling.modules.late_interaction
        self._tokenizer = tokenizer
        self._vocabulary = tokenizer.get_vocab() if self._colbert else {}

    def render(self, stock: Callable[[Record], Record], given: Record) -> Record:
        """Render one input with vLLM's `stock`. Token ids and chats stay as they are."""
        extra = dict(given["params"].extra_kwargs or {})
        name = extra.pop(PROMPT_NAME, given.get(PROMPT_NAME))
        source = given.get("prompts")
        if not isinstance(source, dict) or "prompt" not in source or "prompt_token_ids" in source:
            if name is not None:
                message = f"{PROMPT_NAME} applies to a text, and not to token ids or messages."
                raise VLLMValidationError(message, parameter=PROMPT_NAME)
            return stock(given)
        role = given.get(ROLE, name) if self._colbert else None
        prompt, text = self._with_prompt(source["prompt"], name, role)
        tokenizing = self._cut_for(role, given["tok_params"])
        marker = self._split_marker(text, role, tokenizing)
        if marker and (limit := tokenizing.truncate_prompt_tokens):
            limit = tokenizing.max_input_tokens if limit < 0 else limit
            tokenizing = dataclasses.replace(tokenizing, truncate_prompt_tokens=limit - 1)
        source = source | {"prompt": text.removeprefix(marker)}
        rendered = stock(given | {"prompts": source, "tok_params": tokenizing})

        tokens = list(rendered["prompts"]["prompt_token_ids"])
        layout = Layout(skipped=self._skipped(role))
        if marker:
            tokens.insert(self._leading_specials(tokenizing), self._vocabulary[marker])
        if role == "query" and self._colbert and self._colbert.query_expansion:
            tokens, layout.unattended = self._expand(tokens, self._colbert.query_expansion)
        if prompt and not self._prompts.are_pooled:
            layout.prompt = tokens[: self._unpooled_length(prompt, tokenizing)]
        if layout != Layout():
            extra[LAYOUT] = msgspec.to_builtins(layout)
        rendered["prompts"]["prompt_token_ids"] = tokens
        # The texts of a request share one object.
        rendered["params"] = msgspec.structs.replace(rendered["params"], extra_kwargs=extra or None)
        return rendered

    def _with_prompt(self, text: str, name: object, role: str | None) -> tuple[str, str]:
        """The text's prompt, and the text with that prompt before it."""
        saved = self._prompts.by_name
        if name is not None:
            if not isinstance(name, str) or name not in saved:
                message = f"{PROMPT_NAME}={name!r} is not among the model's: {sorted(saved)}."
                raise VLLMValidationError(message, parameter=PROMPT_NAME)
            prompt = saved[name]
        elif not self._pooling.adds_prompt:
            return max(filter(text.startswith, saved.values()), key=len, default=""), text
        else:
            prompt = saved[role] if role else self._prompts.default
        return prompt, prompt + text

    def _cut_for(self, role: str | None, tokenizing: "TokenizeParams") -> "TokenizeParams":
        """Cut a text to its role's length. One that the engine is too short for is refused."""
        length = self._colbert and self._colbert.length(role)
        asked = tokenizing.truncate_prompt_tokens
        if not length or length > tokenizing.max_input_tokens or 0 < (asked or 0) < length:
            return tokenizing
        return dataclasses.replace(tokenizing, truncate_prompt_tokens=length)

    def _split_marker(self, text: str, role: str | None, tokenizing: "TokenizeParams") -> str:
        """The marker token that starts the text, if the tokenizer would not find it."""
        marker = self._colbert.markers.get(role or "", "") if self._colbert else ""
        token = next((t for t in (marker, *marker.split()[:1]) if t in self._vocabulary), "")
        if not (token and text.startswith(token)):
            return ""
        found = self._encode(token, tokenizing, add_special_tokens=False)
        return "" if found == [self._vocabulary[token]] else token

    def _leading_specials(self, tokenizing: "TokenizeParams") -> int:
        """How many special tokens the tokenizer puts before a text."""
        (first, *_) = self._encode("a", tokenizing, add_special_tokens=False)
        return self._encode("a", tokenizing).index(first)

    def _expand(self, tokens: list[int], expansion: Expansion) -> tuple[list[int], int]:
        """A query with its padding, and how many of its last tokens are not attended to."""
        tokenizer = self._tokenizer
        name = expansion.token or tokenizer.mask_token or tokenizer.eos_token
        if name not in self._vocabulary:
            raise VLLMValidationError(
                f"The tokenizer has no token {name!r} to expand a query with. Name one of its "
                "tokens in the model's query_expansion."
            )
        padding = [self._vocabulary[name]] * (expansion.length - len(tokens))
        if (expansion.strategy, tokenizer.padding_side) != ("fixed", "left"):
            return [*tokens, *padding], 0 if expansion.attend else len(padding)
        if not expansion.attend:
            raise VLLMValidationError(
                "The model pads a query on the left with tokens that are not attended to, and a "
                "program can hide only the last tokens. Use a model that pads on the right."
            )
        return [*padding, *tokens], 0

    def _skipped(self, role: str | None) -> list[int]:
        if not self._colbert or (role or "document") not in self._colbert.skiplist_tasks:
            return []
        return [self._vocabulary[w] for w in self._colbert.skiplist_words if w in self._vocabulary]

    def _unpooled_length(self, prompt: str, tokenizing: "TokenizeParams") -> int:
        """The number of a prompt's tokens, with any special ones before it."""
        if self._pooling.method != "LAST" and not self._pooling.gives_every_token:
            raise VLLMValidationError(
                "The model leaves its prompt out of the pooling, and this program pools every "
                "token. Compile it with pooling_device='cpu'."
            )
        tokens = self._encode(prompt, tokenizing)
        return len(tokens) - bool(tokens and tokens[-1] in self._tokenizer.all_special_ids)

    def _encode(self, text: str, tokenizing: "TokenizeParams", **options: bool) -> list[int]:
        options = {"add_special_tokens": tokenizing.add_special_tokens} | options
        return self._tokenizer.encode(text.lower() if tokenizing.do_lower_case else text, **options)


def pair_as_saved(pooling: Pooling, first: str, second: str, lowers: bool) -> tuple[str, str]:
    """A cross-encoder's two texts, with its prompt before the first, in lower case if `lowers`."""
    if pooling.adds_prompt:
        first = pooling.modules.prompts.default + first
    return (first.lower(), second.lower()) if lowers else (first, second)
