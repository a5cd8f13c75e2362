"""The prompts of the server's requests to Whisper, as transformers builds them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
from vllm.exceptions import VLLMValidationError

from vllm_qaic.features.multimodal.speech import WhisperTokens
from vllm_qaic.features.multimodal.speech_config import SpeechConfig

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.typing import SpeechToTextRequest
    from vllm.tokenizers import TokenizerLike


def check_speech_request(request: "SpeechToTextRequest", task: str) -> None:
    """Refuse the fields that vLLM accepts and Whisper would ignore."""
    if request.use_beam_search and request.response_format == "verbose_json":
        _refuse(
            "response_format", "use_beam_search cannot honour verbose_json. Leave one of them out."
        )
    if "word" in getattr(request, "timestamp_granularities", ()):
        _refuse("timestamp_granularities", "Words get no timestamps: ask for those of segments.")
    if request.hotwords:
        _refuse("hotwords", "Whisper takes no hotwords. Put them in prompt.")
    if request.to_language not in (None, "", "en" if task == "translate" else request.language):
        _refuse("to_language", "Whisper translates only into English, by /v1/audio/translations.")


class WhisperPrompts:
    """Builds each window's prompt: any earlier speech, and then the header."""

    def __init__(
        self, config: SpeechConfig, tokenizer: "TokenizerLike", max_model_len: int, context: str
    ) -> None:
        """`context` is the request's `prompt`."""
        self.ids = WhisperTokens(tokenizer)
        self._config = config
        self._tokenizer = tokenizer
        self._most_earlier = max_model_len // 2 - 1
        text = context.strip()
        self._context = tokenizer.encode(f" {text}", add_special_tokens=False) if text else []
        if max(self._context, default=0) >= self.ids.end:
            _refuse("prompt", "prompt must be plain text, with none of Whisper's special tokens.")
        self.languages = list(config.lang_to_id.values() or self.ids.languages)

    def language(self, asked: str | None) -> str | None:
        """The code of the request's language, or else of the model's. None if neither has one."""
        config = self._config
        if name := asked or config.language:
            return TO_LANGUAGE_CODE.get(name.lower(), name.lower().strip("<|>"))
        forced = dict(config.forced_decoder_ids).get(1)
        if not config.is_multilingual:
            return "en"
        return self.code_of(forced) if forced in self.languages else None

    def code_of(self, token: int) -> str:
        """The code of a language's token."""
        return self._tokenizer.convert_ids_to_tokens([token])[0].strip("<|>")

    def header(self, language: str, task: str, has_timestamps: bool) -> list[int]:
        """The tokens that say what to write."""
        ids = self.ids
        last = [] if has_timestamps else [ids.no_timestamps]
        if not self._config.is_multilingual:
            if (language, task) != ("en", "transcribe"):
                _refuse("language", "This model only transcribes English. Use a multilingual one.")
            return [ids.start, *last]
        token = self._tokenizer.convert_tokens_to_ids(f"<|{language}|>")
        if token not in self.languages:
            _refuse("language", f"This model has no token for the language {language!r}.")
        return [ids.start, token, ids.translate if task == "translate" else ids.transcribe, *last]

    def earlier(self, heard: Sequence[int]) -> list[int]:
        """The tokens before the header, given those of the segments so far."""
        tokens = self._context
        if self._config.condition_on_prev_tokens:
            tokens = [*tokens, *heard][-self._most_earlier :]
        return [self.ids.earlier, *tokens] if tokens else []


def _refuse(parameter: str, message: str) -> NoReturn:
    raise VLLMValidationError(message, parameter=parameter)
