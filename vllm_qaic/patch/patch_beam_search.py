"""Refuse the fields of a request that the server's beam search would drop."""

import functools
from types import ModuleType
from typing import Any

from vllm_qaic.patch.base import Patch

_DROPPED = """allowed_token_ids bad_words frequency_penalty logit_bias min_tokens presence_penalty
    stop stop_token_ids structured_outputs"""


def _build(chat: ModuleType) -> dict[str, object]:
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    # Set here, since a patch swaps names in one module only.
    CompletionRequest.to_beam_search_params = _checked(CompletionRequest.to_beam_search_params)
    stock = chat.ChatCompletionRequest.to_beam_search_params
    return {"ChatCompletionRequest.to_beam_search_params": _checked(stock)}


def _checked(stock: Any) -> Any:
    @functools.wraps(stock)
    def to_beam_search_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        params = stock(self, *args, **kwargs)
        given = [name for name in _DROPPED.split() if getattr(self, name, None)]
        if getattr(self.response_format, "type", "text") != "text":
            given.append("response_format")
        if dropped := [name for name in given if not getattr(params, name, None)]:
            raise ValueError(f"use_beam_search cannot honour {dropped[0]}. Leave one of them out.")
        return params

    return to_beam_search_params


PATCH = Patch(
    name="patch_beam_search",
    module="vllm.entrypoints.openai.chat_completion.protocol",
    targets={"ChatCompletionRequest.to_beam_search_params": None},
    why="the server's beam search ignores grammars and rules about tokens, and says nothing",
    remove_when="vLLM honours or refuses them",
    build=_build,
)
