"""Make Whisper's `prompt` and `verbose_json` give the text that transformers gives."""

import functools
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError

from vllm_qaic.patch.base import Overlay, Patch

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.typing import SpeechToTextRequest
    from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing
    from vllm.logprobs import SampleLogprobs

# How many seconds each window of this request's audio lasts, by the second at which it starts.
_windows: ContextVar[dict[float, float]] = ContextVar("windows")


def _build(serving: ModuleType) -> dict[str, object]:
    base = serving.SpeechToTextBaseServing
    stock_preprocess = base._preprocess_speech_to_text
    stock_segments = base._get_verbose_segments

    @functools.wraps(stock_preprocess)
    async def preprocess(
        self: "SpeechToTextBaseServing", request: "SpeechToTextRequest", *args: Any, **kwargs: Any
    ) -> tuple[list[object], float, list[float]]:
        from vllm_qaic.multimodal.speech import prompt_with_context

        if request.use_beam_search and request.response_format == "verbose_json":
            message = "use_beam_search cannot honour verbose_json. Leave one of them out."
            raise VLLMValidationError(message, parameter="response_format")
        make = functools.partial(
            prompt_with_context, self.model_cls.get_generation_prompt, self.tokenizer
        )
        mended = Overlay(self, model_cls=Overlay(self.model_cls, get_generation_prompt=make))
        inputs, duration, starts = await stock_preprocess(mended, request, *args, **kwargs)
        ends = [*starts[1:], duration]
        _windows.set({start: end - start for start, end in zip(starts, ends, strict=True)})
        return inputs, duration, starts

    @functools.wraps(stock_segments)
    def segments(
        self: "SpeechToTextBaseServing",
        tokens: tuple[int, ...],
        log_probs: "SampleLogprobs",
        request: "SpeechToTextRequest",
        segment_class: type,
        start_time: float,
    ) -> list[object]:
        from vllm_qaic.multimodal.speech import close_last_segment

        seconds = _windows.get()[start_time]
        tokens, log_probs = close_last_segment(tokens, log_probs, self.tokenizer, seconds)
        if not tokens:
            return []
        return stock_segments(self, tokens, log_probs, request, segment_class, start_time)

    return {
        "SpeechToTextBaseServing._preprocess_speech_to_text": preprocess,
        "SpeechToTextBaseServing._get_verbose_segments": segments,
    }


PATCH = Patch(
    name="patch_transcription",
    module="vllm.entrypoints.speech_to_text.base.serving",
    targets={
        "SpeechToTextBaseServing._preprocess_speech_to_text": None,
        "SpeechToTextBaseServing._get_verbose_segments": (
            "self tokens log_probs request segment_class start_time"
        ),
    },
    why="vLLM 0.28 misspells the token before a prompt, and text after the last timestamp is lost",
    remove_when="no supported vLLM has these faults",
    build=_build,
    required=True,
)
