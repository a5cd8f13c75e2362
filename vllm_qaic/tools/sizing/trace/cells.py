"""Read a trace's numbers and times, as programs and spreadsheets write them.

Each function raises a ValueError whose text completes "the value ...".
"""

import functools
import math
import re
from datetime import UTC, date, datetime

MAX_TOKENS = 2**24
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_LOCAL_TIME = re.compile(
    r"(\d{1,4})[/.-](\d\d?)[/.-](\d{1,4}),?\s+(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)\s*([AP]M)?", re.I
)
_DAY = 86_400


def tokens(text: str, decimal_mark: str) -> int:
    """A count of tokens, such as `1024`, `1,024` or `1024.0`."""
    if not text.isdecimal() and (grouped := _GROUPED.fullmatch(text)):
        if grouped[1] == decimal_mark and text.endswith("000") and not grouped[2]:
            raise ValueError("may have a thousands separator or decimals. Save it with neither")
        text = text.replace(grouped[1], "")
    try:
        count = float(text.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number") from None
    if not (0 <= count <= MAX_TOKENS and count.is_integer()):
        raise ValueError(f"is not a whole number from 0 to {MAX_TOKENS}")
    return int(count)


def number(text: str, decimal_mark: str) -> float:
    """A time that is a number, in whatever unit."""
    if "E+" in text:
        raise ValueError("has been rounded by a spreadsheet. Format the column as a plain number")
    if "," in text:
        if text.count(",") > 1 or "." in text or (decimal_mark == "." and _GROUPED.fullmatch(text)):
            raise ValueError("seems to have a thousands separator. Save the column without it")
        text = text.replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError("is neither a number nor a date with a time")
    return value


def moment(text: str) -> tuple[float, float]:
    """A date and time in seconds: with the month before the day, and with the day first.

    A reading that gives no date is NaN.
    """
    if text.count(":") < 2:
        raise ValueError(
            "lacks the date or the seconds, which a spreadsheet drops. "
            "Format the column as yyyy-mm-dd hh:mm:ss.000"
        )
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        return _local_moment(text)
    seconds = given.replace(tzinfo=given.tzinfo or UTC).timestamp()
    return seconds, seconds


def _local_moment(text: str) -> tuple[float, float]:
    if match := _LOCAL_TIME.fullmatch(text):
        first, second, third, hours, minutes, seconds, half = match.groups()
        hour = int(hours) % 12 + 12 * (half.upper() == "PM") if half else int(hours)
        time = 3600 * hour + 60 * int(minutes) + float(seconds.replace(",", "."))
        if len(first) == 4:
            days = [_midnight(first, second, third)] * 2
        else:
            days = [_midnight(third, first, second), _midnight(third, second, first)]
        if time <= _DAY and not all(map(math.isnan, days)):
            return days[0] + time, days[1] + time
    raise ValueError("is not a date with a time, such as 2024-05-10 18:15:46.680")


@functools.lru_cache(1024)
def _midnight(year: str, month: str, day: str) -> float:
    try:
        given = date(int(year) + 2000 * (len(year) == 2), int(month), int(day))
    except ValueError:
        return math.nan
    return (given - date(1970, 1, 1)).days * _DAY
