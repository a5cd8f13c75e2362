"""Keep QAIC_VISIBLE_DEVICES from the SDK, which would number those chips again from 0.

The plugin reads the variable as a `device_group`, and always gives the SDK the host's own ids.
"""

import contextlib
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping

VARIABLE = "QAIC_VISIBLE_DEVICES"

_hidden: dict[str, str] = {}
_holders: list[None] = []
# The environment as the user set it, for another engine that this process starts meanwhile.
ENVIRONMENT: Mapping[str, str] = ChainMap(os.environ, _hidden)


@contextlib.contextmanager
def all_chips_visible() -> Iterator[None]:
    """Take the variable out of the environment, until the last of these blocks has ended."""
    if VARIABLE in os.environ:
        _hidden[VARIABLE] = os.environ.pop(VARIABLE)
    _holders.append(None)
    try:
        yield
    finally:
        _holders.pop()
        if _hidden and not _holders:
            os.environ.setdefault(VARIABLE, _hidden.pop(VARIABLE))
