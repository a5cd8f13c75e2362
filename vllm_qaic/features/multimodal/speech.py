"""Give each request to Whisper the decoding rules that transformers applies to its prompt."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from vllm_qaic.features.multimodal.speech_config import SpeechConfig
from vllm_qaic.runtime.sampling.kernel import MASKED
from vllm_qaic.runtime.sampling.whisper_rules import WHISPER_ARGUMENT, WhisperRules

if TYPE_CHECKING:
    from vllm import RequestOutput
    from vllm.config import ModelConfig
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine import EngineCoreRequest


class WhisperTokens:
    """The ids of Whisper's special tokens."""

    def __init__(self, tokenizer: "TokenizerLike") -> None:
        names = "startoftranscript startofprev translate transcribe notimestamps"
        ids = tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names.split()])
        self.start, self.earlier, self.translate, self.transcribe, self.no_timestamps = ids
        self.end: int = tokenizer.eos_token_id
        # Older tokenizers have no tokens for the timestamps.
        self.first_timestamp: int = self.no_timestamps + 1
        self.languages = range(self.start + 1, self.translate)


def rules_for(prompt: Sequence[int], config: SpeechConfig, ids: WhisperTokens) -> WhisperRules:
    """The rules for a prompt. A whole header with no <|notimestamps|> asks for timestamps."""
    tasks = [ids.translate, ids.transcribe]
    may_follow = [*ids.languages, *tasks, ids.no_timestamps]
    at = max((at + 1 for at, token in enumerate(prompt) if token == ids.start), default=0)
    header = []
    while at < len(prompt) and prompt[at] in may_follow:
        header.append(prompt[at])
        at += 1
    written = list(prompt[at:])
    is_whole = not config.is_multilingual or not {*tasks, ids.no_timestamps}.isdisjoint(header)
    opens_segment = written[0] >= ids.first_timestamp if written else is_whole
    return WhisperRules(
        ids.end,
        ids.first_timestamp,
        list(config.suppress_tokens),
        list(config.begin_suppress_tokens),
        written,
        header=[] if is_whole else may_follow,
        has_timestamps=opens_segment and ids.no_timestamps not in header,
        latest_start=config.max_initial_timestamp_index,
    )


def decode_as_transformers(
    request: "EngineCoreRequest", config: SpeechConfig, tokenizer: "TokenizerLike"
) -> None:
    """Mend the start of an EngineCoreRequest's prompt, and give the request its rules."""
    ids = WhisperTokens(tokenizer)
    # vLLM puts the start token before any prompt. Earlier speech must come before that token.
    if list(request.prompt_token_ids[:2]) == [ids.start, ids.earlier]:
        request.prompt_token_ids = request.prompt_token_ids[1:]
    params = request.sampling_params = copy.copy(request.sampling_params)
    rules = rules_for(request.prompt_token_ids, config, ids)
    if params.structured_outputs or params.allowed_token_ids:
        # The caller has chosen the tokens, and JSON needs some of those that are suppressed.
        rules.suppressed = rules.suppressed_first = []
    params.extra_args = (params.extra_args or {}) | {WHISPER_ARGUMENT: msgspec.to_builtins(rules)}


def drop_masked_candidates(
    step: "RequestOutput", model: "ModelConfig", tokenizer: "TokenizerLike"
) -> None:
    """Apply the rules to a step of beam search, which chooses by the raw logprobs."""
    output = step.outputs[0]
    if not output.logprobs:
        return
    candidates = output.logprobs[0]
    drawn = output.token_ids[0]
    rules = rules_for(step.prompt_token_ids, model.qaic_speech, WhisperTokens(tokenizer))
    row = np.full(model.get_vocab_size(), MASKED, np.float32)
    row[list(candidates)] = [entry.logprob for entry in candidates.values()]
    rules.apply(row, [])
    # Only the worker saw every timestamp, and so knows whether together they outweigh the text.
    if rules.has_timestamps and drawn >= rules.first_timestamp:
        row[: rules.first_timestamp] = MASKED
    for token in [token for token in candidates if row[token] == MASKED and token != drawn]:
        del candidates[token]
