"""Refuse the JSON values that vLLM's parsers, tokenizers and encoders cannot take."""

import re
from collections.abc import Iterable
from itertools import chain

from vllm.exceptions import VLLMValidationError

# Well below where pydantic and Python's own recursion give up.
MAX_NESTING = 128
TOO_DEEP = f"nests lists and objects more than {MAX_NESTING} deep"
# JSON can spell half of a UTF-16 pair, and UTF-8 cannot.
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = (dict, list, tuple)


def check_value(field: str, value: object) -> None:
    """Refuse a value that nests too deeply or holds a lone surrogate. The error names `field`."""
    level = [value]
    for _ in range(MAX_NESTING):
        for item in level:
            if isinstance(item, str) and not item.isascii() and _SURROGATE.search(item):
                message = f"{field} holds a lone surrogate, which is not valid Unicode."
                raise VLLMValidationError(message, parameter=field)
        level = [part for item in level if isinstance(item, _CONTAINERS) for part in _parts(item)]
        if not level:
            return
    raise VLLMValidationError(f"{field} {TOO_DEEP}.", parameter=field)


def _parts(container: Iterable[object]) -> Iterable[object]:
    return chain(container, container.values()) if isinstance(container, dict) else container
