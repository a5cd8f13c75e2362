"""Refuse, before it reaches the engine, any request that the worker could not serve."""

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

import msgspec
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from vllm_qaic.compat import custom_logits_processors
from vllm_qaic.features.pooling.requests import (
    POOLING_PARAMS,
    check_extra_kwargs,
    check_token_types,
)
from vllm_qaic.frontend.grammars import check_grammar, check_schema
from vllm_qaic.frontend.json_values import check_value
from vllm_qaic.frontend.prompt_logprobs import LogprobBudget
from vllm_qaic.runtime.batching.request_data import ADAPTER_ARGUMENT
from vllm_qaic.runtime.sampling.whisper_rules import WHISPER_ARGUMENT

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.engine import EngineCoreRequest

# The fields of SamplingParams, in every release that was tested. Any other must keep its default.
HONOURED_PARAMS = frozenset({
    # By the worker.
    "allowed_token_ids", "bad_words", "frequency_penalty", "logit_bias", "logprob_token_ids",
    "logprobs", "min_p", "min_tokens", "presence_penalty", "prompt_logprobs", "repetition_penalty",
    "seed", "structured_outputs", "temperature", "thinking_token_budget", "top_k", "top_p",
    # By vLLM's scheduler and front end.
    "detokenize", "extra_args", "flat_logprobs", "ignore_eos", "include_stop_str_in_output",
    "max_tokens", "n", "output_kind", "repetition_detection", "skip_clone",
    "skip_reading_prefix_cache", "skip_special_tokens", "spaces_between_special_tokens", "stop",
    "stop_token_ids", "stream_interval",
    # vLLM works this out from the others, as it does every field that starts with an underscore.
    "output_text_buffer_length",
})  # fmt: skip
REFUSED_PARAMS = {
    "late_chunking_params": "late chunking",
    "late_interaction_params": "late interaction",
    "prompt_logprob_start": "scoring part of a prompt",
    "prompt_logprob_token_ids": "scoring chosen tokens in a prompt",
    "routed_experts_prompt_start": "routed experts in the output",
    "trace_decode_token_ids": "replaying tokens",
    "watermarking": "watermarks",
}
# The keys of extra_args that vLLM reads with no connector and no custom logits processor.
_EXTRA_ARGS = ("kv_cache_report_mode", "session_id")
# Those that a custom logits processor cannot have either.
_RESERVED_ARGS = ("kv_transfer_params", "ec_transfer_params", ADAPTER_ARGUMENT, WHISPER_ARGUMENT)
_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# Requests travel to the engine as MessagePack, whose integers have 64 bits.
_INTEGERS = (
    "seed",
    "top_k",
    "max_tokens",
    "min_tokens",
    "logprobs",
    "prompt_logprobs",
    "stream_interval",
    "thinking_token_budget",
)


def has_processors(model: "ModelConfig") -> bool:
    """Whether the engine has custom logits processors, which may read any key of extra_args."""
    return bool(model.logits_processors) or _has_installed_processors()


@functools.cache
def _has_installed_processors() -> bool:
    return bool(custom_logits_processors(None))


def check_params(
    params: SamplingParams | PoolingParams,
    has_connector: bool = False,
    has_processors: bool = False,
) -> None:
    """Check a request's parameters as the caller gave them, before vLLM has worked on them.

    Raises a VLLMValidationError that names the field.
    """
    kind: type = type(params)
    for name, default in _unhonoured_fields(kind).items():
        value = getattr(params, name)
        # vLLM turns an unset `watermarking` into False.
        if value is default or (value is False and default is None):
            continue
        if type(value) is not type(default) or value != default:
            feature = REFUSED_PARAMS.get(name, "this field, which is newer than the plugin")
            _refuse(name, f"vllm-qaic does not support {feature}: leave {name} unset.")
    if isinstance(params, PoolingParams):
        check_extra_kwargs(params)
        return
    for name in ("bad_words", "stop", "extra_args"):
        check_value(name, getattr(params, name))
    if params.structured_outputs:
        check_value("structured_outputs", list(vars(params.structured_outputs).values()))
        check_schema(params.structured_outputs)
    for key in params.extra_args or ():
        if key == "kv_transfer_params" and has_connector:
            if not isinstance(params.extra_args[key], dict):
                _refuse(key, f"{key} must be a dict.")
        elif key not in _EXTRA_ARGS and (key in _RESERVED_ARGS or not has_processors):
            _refuse(
                key if key in ("kv_transfer_params", "ec_transfer_params") else "extra_args",
                f"{key} is not valid in extra_args or vllm_xargs: vllm-qaic has no connector "
                "or custom logits processor to read it.",
            )
    if any(not word.strip() for word in params.bad_words or ()):
        _refuse("bad_words", "Each entry of bad_words must hold more than white space.")


@functools.cache
def _unhonoured_fields(params_type: type[msgspec.Struct]) -> dict[str, object]:
    """The fields that must keep their defaults, with those defaults."""
    plain = params_type()
    return {
        name: getattr(plain, name)
        for name in params_type.__struct_fields__
        if name not in HONOURED_PARAMS | POOLING_PARAMS and not name.startswith("_")
    }


def check_request(request: "EngineCoreRequest", vocab_size: int, budget: LogprobBudget) -> None:
    """Check a tokenised request that is about to be sent to the engine.

    Raises a VLLMValidationError that names the field.
    """
    params = request.sampling_params
    if request.resumable:
        _refuse("prompt", "vllm-qaic does not support streaming input.")
    prompt = request.prompt_token_ids or []
    _check_integer("priority", request.priority)
    check_value("cache_salt", request.cache_salt)
    _check_token_ids("prompt", prompt, vocab_size)
    if params is None:
        check_token_types(request.pooling_params)
    else:
        _check_sampling(params, vocab_size)
        budget.charge(params.prompt_logprobs, params.n, len(prompt), vocab_size)
    _check_serialisable(request)


def _check_sampling(params: SamplingParams, vocab_size: int) -> None:
    for name in _NUMBERS:
        if not math.isfinite(getattr(params, name)):
            _refuse(name, f"{name} must be a finite number.")
    for name in _INTEGERS:
        _check_integer(name, getattr(params, name))
    if not all(math.isfinite(bias) for bias in (params.logit_bias or {}).values()):
        _refuse("logit_bias", "Every logit_bias must be a finite number.")

    # vLLM checks some of these against the tokenizer, which may be absent or outgrow the model.
    for name, token_ids in (
        ("allowed_token_ids", params.allowed_token_ids),
        ("logit_bias", params.logit_bias),
        ("logprob_token_ids", params.logprob_token_ids),
        ("stop_token_ids", params.stop_token_ids),
    ):
        _check_token_ids(name, token_ids or (), vocab_size)
    if params.structured_outputs and (params.ignore_eos or params.min_tokens > 1):
        name = "ignore_eos" if params.ignore_eos else "min_tokens"
        _refuse(name, f"{name} could go on past the end of the structured output.")
    banned = {word[0] for word in params.bad_words_token_ids or () if len(word) == 1}
    banned |= params.all_stop_token_ids if params.min_tokens else set()
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        _refuse("allowed_token_ids", "bad_words or min_tokens forbid all of allowed_token_ids.")
    if params.bad_words and params.bad_words_token_ids is None:
        _refuse("bad_words", "bad_words needs a tokenizer, and skip_tokenizer_init is set.")
    if params.structured_outputs:
        check_grammar(params.structured_outputs)


def _check_serialisable(request: "EngineCoreRequest") -> None:
    """Encode and decode the request as the engine will. A failure there would hang it."""
    request = msgspec.structs.replace(request, mm_features=None, prompt_embeds=None)
    try:
        MsgpackDecoder(type(request)).decode(MsgpackEncoder().encode(request))
    except Exception as error:  # vLLM's own checks raise several unrelated types.
        _refuse("sampling_params", f"The request is not valid: {error}")


def _check_integer(name: str, value: object) -> None:
    if value is not None and not (type(value) is int and -(2**63) <= value < 2**63):
        _refuse(name, f"{name} must be an integer that fits in 64 bits.")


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
