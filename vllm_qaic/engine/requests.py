"""Refuse, before it reaches the engine, any request that the worker could not serve."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

REFUSED_PARAMS = {
    "thinking_token_budget": "thinking budgets",
}
_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# Requests travel to the engine as MessagePack, whose integers have 64 bits.
_INTEGERS = ("seed", "top_k", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs")


def check_request(request: Any, vocab_size: int) -> None:
    """`request` is vLLM's EngineCoreRequest, as it is about to be sent."""
    params = request.sampling_params
    if request.resumable:
        _refuse("prompt", "vllm-qaic does not support streaming input.")
    if request.prompt_token_ids is None or request.prompt_embeds is not None:
        _refuse("prompt_embeds", "vllm-qaic does not support prompt embeddings.")
    for name, feature in REFUSED_PARAMS.items():
        if getattr(params, name, None) is not None:
            _refuse(name, f"vllm-qaic does not support {feature}: leave {name} unset.")
    for name in _NUMBERS:
        if not math.isfinite(getattr(params, name)):
            _refuse(name, f"{name} must be a finite number.")
    for name in _INTEGERS:
        value = getattr(params, name)
        if value is not None and not (type(value) is int and -(2**63) <= value < 2**63):
            _refuse(name, f"{name} must be an integer that fits in 64 bits.")
    if not all(math.isfinite(bias) for bias in (params.logit_bias or {}).values()):
        _refuse("logit_bias", "Every logit_bias must be a finite number.")

    # vLLM checks some of these against the tokenizer, which may be absent or outgrow the model.
    for name, token_ids in (
        ("prompt", request.prompt_token_ids),
        ("allowed_token_ids", params.allowed_token_ids),
        ("logit_bias", params.logit_bias),
        ("logprob_token_ids", params.logprob_token_ids),
        ("stop_token_ids", params.stop_token_ids),
    ):
        _check_token_ids(name, token_ids or (), vocab_size)
    if params.bad_words and params.bad_words_token_ids is None:
        _refuse("bad_words", "bad_words needs a tokenizer, and skip_tokenizer_init is set.")
    _check_travel(request)


def _check_travel(request: Any) -> None:
    """The engine checks a request again as it decodes it, and a failure there hangs it."""
    try:
        MsgpackDecoder(type(request)).decode(MsgpackEncoder().encode(request))
    except Exception as error:  # vLLM's own checks raise several unrelated types.
        _refuse("sampling_params", f"The request is not valid: {error}")


def _check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if type(token_id) is not int or not 0 <= token_id < vocab_size:
            _refuse(
                name,
                f"Token id {token_id!r} in {name} is out of vocabulary: "
                f"ids are plain integers from 0 to {vocab_size - 1}.",
            )


def _refuse(parameter: str, message: str) -> NoReturn:
    raise VLLMValidationError(message, parameter=parameter)
