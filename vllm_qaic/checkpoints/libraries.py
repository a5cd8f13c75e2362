"""Import the library of a checkpoint format, which is an optional extra."""

import importlib
from types import ModuleType

from vllm_qaic.errors import UnsupportedError


def format_library(name: str) -> ModuleType:
    """Import a library, or raise an UnsupportedError that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"This checkpoint is read with {name}, which cannot be imported ({error}). "
            f"Run `pip install {name}`."
        ) from None
