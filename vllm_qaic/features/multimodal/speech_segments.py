"""Split what Whisper writes for a window into segments, and find where the next window starts."""

from collections.abc import Sequence
from typing import NamedTuple

# A timestamp counts the encoder's positions, each of which covers two frames of 10 ms.
FRAMES_PER_TIMESTAMP = 2


class Segment(NamedTuple):
    """A stretch of speech. Its times are frames from the start of its window."""

    # Its place in the window's tokens, with its timestamps.
    span: slice
    start: int
    end: int


def closed_segments(tokens: Sequence[int], first_timestamp: int) -> list[Segment]:
    """The segments after which the next has opened. No further token can change them."""
    is_timestamp = [token >= first_timestamp for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if is_timestamp[at - 1] and is_timestamp[at]]
    return [
        _between(tokens, start, stop, first_timestamp)
        for start, stop in zip([0, *cuts], cuts, strict=False)
    ]


def split_window(
    tokens: Sequence[int], first_timestamp: int, frames: int
) -> tuple[list[Segment], int]:
    """The segments of a finished window of so many frames, and how many frames they account for.

    Speech after the last closed segment was cut off, so the next window hears it again.
    """
    segments = closed_segments(tokens, first_timestamp)
    is_finished = [token >= first_timestamp for token in tokens[-2:]] == [False, True]
    if not segments:
        end = _frame(tokens[-1], first_timestamp) if is_finished else frames
        return [Segment(slice(0, len(tokens)), 0, end)], frames
    if not is_finished:
        return segments, segments[-1].end
    last = _between(tokens, segments[-1].span.stop, len(tokens), first_timestamp)
    return [*segments, last], frames


def _between(tokens: Sequence[int], start: int, stop: int, first_timestamp: int) -> Segment:
    times = (_frame(tokens[at], first_timestamp) for at in (start, stop - 1))
    return Segment(slice(start, stop), *times)


def _frame(timestamp: int, first_timestamp: int) -> int:
    return (timestamp - first_timestamp) * FRAMES_PER_TIMESTAMP
