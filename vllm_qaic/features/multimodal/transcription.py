"""Transcribe or translate one recording for the server, window by window, as transformers does."""

import copy
import zlib
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.exceptions import VLLMServerError
from vllm.sampling_params import RequestOutputKind

from vllm_qaic.features.multimodal.speech_prompts import WhisperPrompts
from vllm_qaic.features.multimodal.speech_segments import Segment, closed_segments, split_window
from vllm_qaic.features.multimodal.speech_windows import Recording

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.entrypoints.serve.engine.typing import SpeechToTextRequest
    from vllm.inputs import EncoderDecoderInput
    from vllm.sampling_params import BeamSearchParams
    from vllm.tokenizers import TokenizerLike

Results = AsyncGenerator[RequestOutput, None]
# Decodes one window, given the engine's input, the parameters and a request id.
Decode = Callable[["EncoderDecoderInput", Any, str], Results]
# Above this temperature, transformers does not let one window's text steer the next.
_CONDITIONS_BELOW = 0.5


class Transcription:
    """One request. To vLLM's route, all of its windows look like one request to the engine."""

    def __init__(
        self,
        request: "SpeechToTextRequest",
        model: "ModelConfig",
        tokenizer: "TokenizerLike",
        recording: Recording,
    ) -> None:
        self._request = request
        self._config = model.qaic_speech
        self._max_model_len = model.max_model_len
        self._tokenizer = tokenizer
        self._recording = recording
        self._prompts = WhisperPrompts(
            self._config, tokenizer, model.max_model_len, request.prompt or ""
        )
        is_verbose = request.response_format == "verbose_json"
        self._has_timestamps = is_verbose or recording.is_long or self._config.return_timestamps
        self._header: list[int] = []
        # The tokens of the segments so far, with their timestamps.
        self._heard: list[int] = []
        # The fields of each segment of verbose_json.
        self.segments: list[dict[str, Any]] = []

    async def begin(self, task: str, decode: Decode, request_id: str) -> "EncoderDecoderInput":
        """Settle the request's language, and give the input of the first window."""
        prompts = self._prompts
        language = prompts.language(self._request.language)
        if language is None:
            params = SamplingParams(
                max_tokens=1, temperature=0, allowed_token_ids=prompts.languages
            )
            probe = self._recording.engine_input(0, [prompts.ids.start])
            results = [result async for result in decode(probe, params, f"{request_id}-language")]
            language = prompts.code_of(_unless_aborted(results[-1]).token_ids[0])
        self._request.language = language
        self._header = prompts.header(language, task, self._has_timestamps)
        return self._input_at(0)

    def results(
        self, decode: Decode, params: "SamplingParams | BeamSearchParams", request_id: str
    ) -> Results:
        """The text in pieces if the request streams, and otherwise in one result."""
        params = copy.copy(params)
        if self._request.max_completion_tokens is None:
            params.max_tokens = min(params.max_tokens, self._config.max_length or params.max_tokens)
        elif self._has_timestamps:
            # The timestamp that opens a window does not count against the request's limit.
            params.max_tokens += 1
        if not self._has_timestamps:
            return decode(self._input_at(0), params, request_id)
        pieces = self._windows(decode, params, request_id)
        return pieces if self._request.stream else _joined(pieces)

    def _input_at(self, start: int) -> "EncoderDecoderInput":
        heard = self._heard if (self._request.temperature or 0) < _CONDITIONS_BELOW else []
        return self._recording.engine_input(start, [*self._prompts.earlier(heard), *self._header])

    async def _windows(
        self, decode: Decode, params: "SamplingParams | BeamSearchParams", request_id: str
    ) -> Results:
        """Yield each segment's text once it is final, and then a result that is finished."""
        ids = self._prompts.ids
        recording = self._recording
        if isinstance(params, SamplingParams):
            params.output_kind = RequestOutputKind.DELTA
            params.detokenize = False
        start = 0
        while start < recording.frames:
            tokens: list[int] = []
            logprobs: list[float] = []
            sent = 0
            given = self._input_at(start)
            room = self._max_model_len - len(given["decoder_prompt"]["prompt_token_ids"])
            own = copy.copy(params)
            own.max_tokens = max(1, min(params.max_tokens, room))
            window = decode(given, own, f"{request_id}-{start}")
            # Closing vLLM's generator is what aborts the request of a client that has left.
            async with aclosing(window) as results:
                async for result in results:
                    output = _unless_aborted(result)
                    tokens += [token for token in output.token_ids if token != ids.end]
                    scored = zip(output.token_ids, output.logprobs or (), strict=False)
                    logprobs += [entry[token].logprob for token, entry in scored]
                    segments = closed_segments(tokens, ids.first_timestamp)
                    if result.finished:
                        frames = min(recording.window, recording.frames - start)
                        segments, advance = split_window(tokens, ids.first_timestamp, frames)
                    text = "".join(self._keep(s, start, tokens, logprobs) for s in segments[sent:])
                    sent = len(segments)
                    yield _piece(result, text, output.token_ids, None)
            start += advance
        yield _piece(result, "", [], output.finish_reason)

    def _keep(self, segment: Segment, start: int, tokens: list[int], logprobs: list[float]) -> str:
        """Record a segment of the window that starts at the frame `start`, and give its text."""
        own = tokens[segment.span]
        scores = logprobs[segment.span]
        self._heard += own
        words = [token for token in own if token < self._prompts.ids.end]
        text = self._tokenizer.decode(words)
        seconds = self._recording.seconds_per_frame
        if words and scores:
            self.segments.append({
                "id": len(self.segments),
                "seek": int(start * seconds),
                "start": round((start + segment.start) * seconds, 2),
                "end": round((start + segment.end) * seconds, 2),
                "text": text,
                "tokens": words,
                "temperature": self._request.temperature,
                "avg_logprob": sum(scores) / len(scores),
                "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
            })  # fmt: skip
        return text


def _unless_aborted(result: RequestOutput) -> CompletionOutput:
    """A window's output. One that was cut short would leave a gap in the text."""
    output = result.outputs[0]
    if output.finish_reason in ("abort", "error"):
        raise VLLMServerError("The engine ended the request before the audio's end. Send it again.")
    return output


def _piece(
    source: RequestOutput, text: str, tokens: Sequence[int], finish_reason: str | None
) -> RequestOutput:
    result = copy.copy(source)
    logprobs = source.outputs[0].logprobs
    result.outputs = [
        CompletionOutput(0, text, list(tokens), None, logprobs, finish_reason=finish_reason)
    ]
    result.finished = finish_reason is not None
    return result


async def _joined(pieces: Results) -> Results:
    async with aclosing(pieces):
        results = [piece async for piece in pieces]
    outputs = [result.outputs[0] for result in results]
    text = "".join(output.text for output in outputs)
    tokens = [token for output in outputs for token in output.token_ids]
    yield _piece(results[-1], text, tokens, outputs[-1].finish_reason)
