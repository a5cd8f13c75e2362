"""Check a request's prompt embeddings, and put them into the one form that the engine takes."""

from typing import TYPE_CHECKING, NoReturn

import torch
from vllm.exceptions import VLLMValidationError

from vllm_qaic.graph.precision import LARGEST_FP16

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.engine import EngineCoreRequest


def prepare_prompt_embeds(request: "EngineCoreRequest", model: "ModelConfig") -> None:
    """Give the request its own float32 copy of its embeddings [tokens, hidden size], if any.

    Raises a VLLMValidationError unless the engine can take them.
    """
    embeds = request.prompt_embeds
    if embeds is None:
        return
    if not model.enable_prompt_embeds:
        _refuse("needs an engine with enable_prompt_embeds")
    if request.mm_features:
        _refuse("cannot share a prompt with images or video")
    width = model.hf_text_config.hidden_size
    if embeds.ndim != 2 or embeds.shape[1] != width or not len(embeds):
        _refuse(f"must have the shape [tokens, {width}], and has {list(embeds.shape)}")
    if not embeds.is_floating_point() or embeds.layout != torch.strided or embeds.is_meta:
        _refuse("must be a dense tensor of floating-point numbers")
    if request.sampling_params.prompt_logprobs is not None:
        _refuse("has no tokens for prompt_logprobs, or for echo with logprobs, to score")
    embeds = embeds.detach().to(torch.float32, copy=True).contiguous()
    if not (embeds.abs() <= LARGEST_FP16).all():
        _refuse("holds NaN, or a number that is too large for fp16")

    is_token = request.prompt_is_token_ids
    if is_token is not None or request.prompt_token_ids is not None:
        lengths = {len(embeds), len(is_token or ()), len(request.prompt_token_ids or ())}
        if len(lengths) > 1 or any(type(flag) is not bool for flag in is_token):
            _refuse(
                "among tokens cannot be truncated, and needs prompt_is_token_ids, a bool for each "
                "position"
            )
        # Caches know a prompt by its ids and these bytes, so the bytes must show what is a token.
        embeds[torch.tensor(is_token)] = torch.inf
        # In a chat, vLLM marks a vector's place with a new token, which the model may not have.
        vocabulary = range(model.get_vocab_size())
        request.prompt_token_ids = [
            token if flag or token in vocabulary else 0
            for token, flag in zip(request.prompt_token_ids, is_token, strict=True)
        ]
    request.prompt_embeds = embeds


def _refuse(fault: str) -> NoReturn:
    raise VLLMValidationError(f"prompt_embeds {fault}.", parameter="prompt_embeds")
