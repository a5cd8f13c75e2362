"""Make the server give the text that transformers' Whisper gives, for audio of any length."""

import asyncio
import dataclasses
import functools
from contextlib import aclosing
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_qaic.patch.base import Overlay, Patch
from vllm_qaic.patch.engines import SPEECH

if TYPE_CHECKING:
    from vllm.config.speech_to_text import SpeechToTextParams
    from vllm.entrypoints.serve.engine.typing import SpeechToTextRequest
    from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing as Serving

    from vllm_qaic.features.multimodal.transcription import Results, Transcription


class _Route:
    """Stands in for the steps of vLLM's route that cut audio and decode it, for one request.

    vLLM still checks the request, reads the file and forms the reply.
    """

    _job: "Transcription"
    _samples: np.ndarray

    def __init__(self, serving: "Serving") -> None:
        self._serving = serving
        self._tokenizer = serving.renderer.get_tokenizer()

    def overlay(self) -> Overlay:
        """vLLM's handler, with those steps replaced."""
        serving = self._serving
        return Overlay(
            serving,
            _preprocess_speech_to_text=self._preprocess,
            engine_client=Overlay(serving.engine_client, generate=self._generate),
            beam_search=self._beam_search,
            _get_verbose_segments=self._segments,
            # Later releases would draw a greedy request again, at random, if it looks unlikely.
            model_cls=Overlay(serving.model_cls, supports_temperature_fallback=False),
        )

    async def _preprocess(
        self, request: "SpeechToTextRequest", audio_data: bytes, request_id: str, **routing: Any
    ) -> tuple[list[object], float, list[float]]:
        from vllm.transformers_utils.processor import cached_processor_from_config

        from vllm_qaic.features.multimodal.speech_prompts import check_speech_request
        from vllm_qaic.features.multimodal.speech_windows import Recording
        from vllm_qaic.features.multimodal.transcription import Transcription

        serving = self._serving
        model = self._serving.model_config
        check_speech_request(request, serving.task_type)
        model_cls = Overlay(
            serving.model_cls,
            supports_explicit_language_detection=False,
            get_generation_prompt=self._any_prompt,
        )
        first_only = Overlay(
            serving, model_cls=model_cls, _decode_and_chunk_speech_async=self._read
        )
        (first,), duration, starts = await type(serving)._preprocess_speech_to_text(
            first_only, request, audio_data, request_id, **routing
        )
        extractor = cached_processor_from_config(model).feature_extractor
        recording = await asyncio.get_running_loop().run_in_executor(
            serving._preprocess_executor, Recording, self._samples, first, extractor
        )
        self._job = Transcription(request, model, self._tokenizer, recording)
        decode = functools.partial(serving.engine_client.generate, **routing)
        return [await self._job.begin(serving.task_type, decode, request_id)], duration, starts

    async def _read(self, audio_data: bytes) -> tuple[list[np.ndarray], float]:
        """Keep all of the audio, and give vLLM its first window."""
        chunks, duration = await self._serving._decode_and_chunk_speech_async(audio_data)
        self._samples = np.concatenate(chunks)
        config = self._serving.asr_config
        return [self._samples[: int(config.max_audio_clip_s * config.sample_rate)]], duration

    def _any_prompt(self, params: "SpeechToTextParams") -> object:
        """A prompt around the audio. Its tokens are replaced."""
        plain = dataclasses.replace(params, language="en", request_prompt="")
        return self._serving.model_cls.get_generation_prompt(plain)

    def _generate(
        self, prompt: object, params: object, request_id: str, **options: Any
    ) -> "Results":
        decode = functools.partial(self._serving.engine_client.generate, **options)
        return self._job.results(decode, params, request_id)

    def _beam_search(
        self, prompt: object, params: object, request_id: str, **options: Any
    ) -> "Results":
        serving = self._serving
        ruled = Overlay(serving, engine_client=Overlay(serving.engine_client, generate=self._step))

        def decode(window: object, params: object, request_id: str) -> "Results":
            return type(serving).beam_search(ruled, window, request_id, params, **options)

        return self._job.results(decode, params, request_id)

    async def _step(self, *args: Any, **kwargs: Any) -> "Results":
        from vllm_qaic.features.multimodal.speech import drop_masked_candidates

        async with aclosing(self._serving.engine_client.generate(*args, **kwargs)) as results:
            async for result in results:
                drop_masked_candidates(result, self._serving.model_config, self._tokenizer)
                yield result

    def _segments(self, segment_class: type, **_: object) -> list[object]:
        return [segment_class(**fields) for fields in self._job.segments]


def _build(serving: ModuleType) -> dict[str, object]:
    stock = serving.SpeechToTextBaseServing._create_speech_to_text

    @functools.wraps(stock)
    async def create(self: "Serving", *args: Any, **kwargs: Any) -> object:
        reply = await stock(_Route(self).overlay(), *args, **kwargs)
        if segments := getattr(reply, "segments", None):
            # vLLM joins them with spaces, and they have their own.
            reply.text = "".join(segment.text for segment in segments)
        return reply

    return {"SpeechToTextBaseServing._create_speech_to_text": create}


PATCH = Patch(
    name="patch_transcription",
    module="vllm.entrypoints.speech_to_text.base.serving",
    targets={
        "SpeechToTextBaseServing._create_speech_to_text": None,
        "SpeechToTextBaseServing._preprocess_speech_to_text": None,
        "SpeechToTextBaseServing._decode_and_chunk_speech": "self audio_data",
        "SpeechToTextBaseServing._get_verbose_segments": (
            "self tokens log_probs request segment_class start_time"
        ),
        "SpeechToTextBaseServing.beam_search": None,
    },
    why="vLLM cuts long audio before it is heard, and loses the text after the last timestamp",
    remove_when="vLLM starts each window at the last timestamp, and follows the generation config",
    build=_build,
    required=True,
    used_by=SPEECH.served(),
)
