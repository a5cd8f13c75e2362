"""Whisper's rules for timestamps (Radford et al., 2022), which transformers applies too."""

import numpy as np

from vllm_qaic.runtime.sampling.kernel import MASKED, Floats


class Timestamps:
    """Makes each segment text between two timestamps, in order."""

    def __init__(self, end_token: int, first_timestamp: int, latest_start: int | None) -> None:
        """Text has the ids below `end_token`. Timestamps have those from `first_timestamp` up.

        The first segment opens at most `latest_start` timestamps after the window's start.
        """
        self._end = end_token
        self._zero = first_timestamp
        self._latest_start = latest_start

    def apply(self, row: Floats, output_token_ids: list[int]) -> None:
        """Mask the tokens that may not come next."""
        zero = self._zero
        if not output_token_ids:
            row[:zero] = MASKED
            if self._latest_start is not None:
                row[zero + self._latest_start + 1 :] = MASKED
            return
        tokens = [zero, *output_token_ids]
        latest = next(token for token in reversed(tokens) if token >= zero)
        # This id is <|notimestamps|>.
        row[zero - 1] = MASKED
        if tokens[-1] < zero:
            row[zero : latest + 1] = MASKED
        elif tokens[-2] < zero:
            # A segment has closed. The next may open at the same moment.
            row[: self._end] = MASKED
            row[zero:latest] = MASKED
        else:
            row[zero:] = MASKED
        # The chance of a timestamp is spread over many tokens, so they compete as one.
        if np.logaddexp.reduce(row[zero:]) > row[:zero].max():
            row[:zero] = MASKED
