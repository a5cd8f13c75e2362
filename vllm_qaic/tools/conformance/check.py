"""The outcome of a check."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    """The outcome of one of doctor's checks. `detail` says what was found, or how to fix it."""

    name: str
    result: Literal["pass", "fail", "skipped"]
    detail: str
