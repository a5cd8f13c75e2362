"""Whisper's prompts and timestamps, as transformers has them."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError
from vllm.logprobs import Logprob

from vllm_qaic.sampling.timestamps import TIMESTAMPS_ARGUMENT

if TYPE_CHECKING:
    from vllm.config.speech_to_text import SpeechToTextParams
    from vllm.inputs import PromptType
    from vllm.logprobs import SampleLogprobs
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine import EngineCoreRequest

SECONDS_PER_TIMESTAMP = 0.02


def prompt_with_context(
    make_prompt: Callable[["SpeechToTextParams"], "PromptType"],
    tokenizer: "TokenizerLike",
    params: "SpeechToTextParams",
) -> "PromptType":
    """vLLM's prompt for a clip, with the request's `prompt` before it as earlier speech."""
    prompt = make_prompt(dataclasses.replace(params, request_prompt=""))
    if text := (params.request_prompt or "").strip():
        # Every id from the end token up is a special token or a timestamp.
        if max(tokenizer.encode(text, add_special_tokens=False)) >= tokenizer.eos_token_id:
            message = "prompt must be plain text, with none of Whisper's special tokens."
            raise VLLMValidationError(message, parameter="prompt")
        decoder = prompt["decoder_prompt"]
        decoder["prompt"] = f"<|startofprev|> {text}{decoder['prompt']}"
    return prompt


def decode_as_transformers(request: "EngineCoreRequest", tokenizer: "TokenizerLike") -> None:
    """Mend the start of an EngineCoreRequest's prompt, and switch on the rules for timestamps."""
    start, earlier, zero = tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|startofprev|>", "<|0.00|>"]
    )
    prompt = request.prompt_token_ids
    # vLLM puts the start token before any prompt. Earlier speech must come before that token.
    if list(prompt[:2]) == [start, earlier]:
        request.prompt_token_ids = prompt[1:]
    if prompt[-1] == zero != tokenizer.unk_token_id:
        params = request.sampling_params = copy.copy(request.sampling_params)
        rule = {TIMESTAMPS_ARGUMENT: [tokenizer.eos_token_id, zero]}
        params.extra_args = (params.extra_args or {}) | rule


def close_last_segment(
    tokens: Sequence[int], logprobs: "SampleLogprobs", tokenizer: "TokenizerLike", seconds: float
) -> tuple[tuple[int, ...], list[dict[int, Logprob]]]:
    """If a window of `seconds` ends in text, add the timestamp of its end, with a logprob of 0."""
    zero = tokenizer.convert_tokens_to_ids("<|0.00|>")
    kept = [token for token in tokens if token != tokenizer.eos_token_id]
    entries = [logprobs[index] for index in range(len(kept))]
    if kept and kept[-1] < zero:
        end = max(zero + round(seconds / SECONDS_PER_TIMESTAMP), *kept)
        kept.append(end)
        entries.append({end: Logprob(0.0)})
    return tuple(kept), entries
