"""The rules by which transformers decodes Whisper: suppressed tokens, and timestamps."""

from collections.abc import Sequence

import msgspec

from vllm_qaic.runtime.sampling.kernel import MASKED, Floats
from vllm_qaic.runtime.sampling.timestamps import Timestamps

# The key in extra_args under which the frontend gives these rules. No caller may set it.
WHISPER_ARGUMENT = "qaic_whisper"


class WhisperRules(msgspec.Struct):
    """The rules of one request.

    Whisper's ids are in this order: text, the end token, the tokens of a prompt's header (start,
    language, task and others, with <|notimestamps|> last), and the timestamps.
    """

    end_token: int
    first_timestamp: int
    suppressed: list[int]
    suppressed_first: list[int]
    # The prompt's tokens after its header.
    written: list[int]
    # The tokens with which the model may go on, if the prompt stops within its header.
    header: list[int]
    has_timestamps: bool
    # How many timestamps after <|0.00|> the first segment may open.
    latest_start: int | None

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Mask the tokens that may not come next."""
        tokens = [*self.written, *output_token_ids]
        is_first = all(token in self.header for token in tokens)
        masked = [*self.suppressed, *(self.suppressed_first if is_first else ())]
        spared = self.header if is_first else ()
        row[[token for token in masked if token < len(row) and token not in spared]] = MASKED
        if self.has_timestamps:
            Timestamps(self.end_token, self.first_timestamp, self.latest_start).apply(row, tokens)


def whisper_rules(given: object) -> Sequence[WhisperRules]:
    """The rules that the frontend has put in a request's extra_args, if any."""
    return [msgspec.convert(given, WhisperRules)] if given else []
