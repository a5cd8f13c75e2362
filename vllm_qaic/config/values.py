"""Parsers of single values. Each raises a ValueError that completes "SETTING is VALUE, but ..."."""

import contextlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Literal

MAX_DEVICES = 64
MAX_DEVICE_ID = 1023
MAX_SECONDS = 7 * 86_400

_ON = ("", "1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def _word(value: object) -> str:
    return str(value).strip().lower()


def is_on(value: object) -> bool:
    """Whether the value spells true. So does empty text, as for a bare flag."""
    return _word(value) in _ON


def is_off(value: object) -> bool:
    """Whether the value spells false."""
    return _word(value) in _OFF


def switch(value: object) -> bool:
    """Parse a boolean, given as a bool or as a word such as "1", "yes" or "off"."""
    if not (is_on(value) or is_off(value)):
        raise ValueError("must be true or false")
    return is_on(value)


def format_switch(name: str) -> Callable[[object], bool]:
    """Make a parser of a boolean that a number format's own name also turns on."""
    return lambda value: _word(value) == name or switch(value)


def integer(low: int, high: int) -> Callable[[object], int]:
    """Make a parser of a whole number from `low` to `high`, inclusive."""

    def parse(value: object) -> int:
        word = _word(value)
        if not (re.fullmatch(r"-?[0-9]{1,18}", word) and low <= int(word) <= high):
            raise ValueError(f"must be a whole number from {low} to {high}")
        return int(word)

    return parse


def numbers(value: object) -> tuple[int, ...]:
    """Parse positive integers: one, a list, or text with commas or spaces between them."""
    words = _word(value).strip("[]()").replace(",", " ").split()
    with suppress(ValueError):
        return tuple(map(integer(1, 2**24), words))
    raise ValueError("must be a list of whole numbers above 0, such as [1024, 2048]")


def sizes(value: object) -> tuple[int, ...]:
    """Parse positive integers as `numbers` does, and sort them with no repeats."""
    return tuple(sorted(set(numbers(value))))


def options(value: object) -> str:
    """Check that the value is a dict, and return it as JSON, which can be hashed."""
    if not isinstance(value, dict):
        raise ValueError("must be a dict")
    return json.dumps(value, default=str, skipkeys=True)


def adapters(value: object) -> tuple[tuple[str, str], ...]:
    """Parse (name, path) pairs from vLLM's LoRAModulePath objects, dicts or "name=path" strings."""

    def read(item: object) -> tuple[str, str]:
        if isinstance(item, str):
            name, _, where = item.partition("=")
            return text(name), text(where)
        if isinstance(item, dict):
            return text(item["name"]), text(item["path"])
        return text(getattr(item, "name", None)), text(getattr(item, "path", None))

    with suppress(KeyError, TypeError, ValueError):
        if isinstance(value, list | tuple):
            return tuple(map(read, value))
    raise ValueError("must be a list of adapters, each with a name and a path")


def split_effort(value: object) -> int | None:
    """Parse a weight-splitting level. -1 gives None, which leaves the choice to the compiler."""
    return None if _word(value) == "-1" else integer(1, 1024)(value)


def seconds(value: object) -> float:
    """Parse a duration in seconds, above 0 and at most a week."""
    with suppress(ValueError):
        if 0 < (number := float(_word(value))) <= MAX_SECONDS:
            return number
    raise ValueError(f"must be a number of seconds above 0 and at most {MAX_SECONDS}")


def choice(*names: str) -> Callable[[object], str]:
    """Make a parser of one of these names, in upper or lower case."""

    def parse(value: object) -> str:
        if _word(value) not in names:
            raise ValueError(f"must be one of {', '.join(names)}")
        return _word(value)

    return parse


def some_of(*names: str) -> Callable[[object], tuple[str, ...]]:
    """Make a parser of any of these names: one, a list, or text with commas or spaces."""
    by_word = {name.lower(): name for name in names}

    def parse(value: object) -> tuple[str, ...]:
        words = re.findall(r"[^\s,'\"()\[\]]+", _word(value))
        if not by_word.keys() >= set(words):
            raise ValueError(f"must be a list of some of {', '.join(names)}")
        return tuple(sorted({by_word[word] for word in words}))

    return parse


def text(value: object) -> str:
    """Parse text that is not empty, and strip it."""
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("must be a string that is not empty")
    return str(value).strip()


def optional_text(value: object) -> str | None:
    """Parse text, or return None if the value spells false."""
    return None if is_off(value) else text(value)


def path(value: object) -> Path:
    """Parse a path, expand any ~, and make it absolute."""
    try:
        # Absolute, because the compiler may run in another folder.
        return Path(text(value)).expanduser().absolute()
    except RuntimeError:
        raise ValueError("names a home folder that does not exist") from None


def input_file(value: object) -> Path | None:
    """Parse the path of a file that exists, or return None if the value spells false."""
    if is_off(value):
        return None
    if is_on(value) or not path(value).is_file():
        raise ValueError("must be the path of a file that exists")
    return path(value)


def float32_list(value: object) -> Path | Literal[False] | None:
    """Parse `node_precision_info`: a file, None for the family's own list, or False for none."""
    if is_on(value):
        return None
    return input_file(value) or False


def program_folder(value: object) -> Path | None:
    """Parse `qpc_path`, which names a program's folder or the binary in it. None if it is off."""
    if is_off(value):
        return None
    given = path(value)
    return given.parent if given.name == "programqpc.bin" else given


def device_ids(value: object) -> tuple[int, ...]:
    """Parse distinct device ids from a list, or from text such as "0,1" or "0..3"."""
    if isinstance(value, list | tuple | range):
        items = [_word(item) for item in value[: MAX_DEVICES + 1]]
    elif isinstance(value, str | Integral):
        joined = re.sub(r"\s*(\.\.|-)\s*", r"\1", _word(value).strip("[]()"))
        items = [item for item in re.split(r"[\s,;:|]+", joined) if item]
    else:
        items = []

    ids: list[int] = []
    for item in items:
        match = re.fullmatch(r"([0-9]{1,4})(?:(?:\.\.|-)([0-9]{1,4}))?", item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError('must list device ids, such as [0, 1], "0,1" or "0..3"')
        ids += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not 0 < len(set(ids)) == len(ids) <= MAX_DEVICES or max(ids) > MAX_DEVICE_ID:
        raise ValueError(f"must list 1 to {MAX_DEVICES} different ids from 0 to {MAX_DEVICE_ID}")
    return tuple(ids)


def compiler_args(value: object) -> list[tuple[str, str]]:
    """Split "a=1 b|-c" into names and values. A bare name has the value "", which means on."""
    if not isinstance(value, str) or "\0" in value:
        raise ValueError('must be one string, such as "ols=2 time-passes"')
    pairs = []
    for item in value.replace("|", " ").split():
        match = re.fullmatch(r"-{0,2}([A-Za-z][A-Za-z0-9_-]*)(?:=(.+))?", item)
        if not match:
            raise ValueError(f"{item!r} is neither a name nor name=value")
        pairs.append((match[1], match[2] or ""))
    return pairs


def chance(value: object) -> float:
    """A number from 0 to 1."""
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(str(value))) <= 1:
            return number
    raise ValueError("must be a number from 0 to 1")
