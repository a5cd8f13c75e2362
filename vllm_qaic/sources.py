"""A hash of the plugin's own code, so that the cache keeps nothing that older code has built."""

import functools
from pathlib import Path

from vllm_qaic.store import hash_file, hash_json

_PACKAGE = Path(__file__).parent
# `program/` builds all that is cached, and import-linter keeps it from importing any of these.
_ABOVE_PROGRAM = ("cli", "tools", "platform.py", "patch", "frontend", "worker")


@functools.cache
def source_digest(*folders: str) -> str:
    """A hash of the Python files in these subpackages. With none, of all that a build can run."""
    files = sorted(file.relative_to(_PACKAGE) for file in _PACKAGE.rglob("*.py"))
    if folders:
        files = [file for file in files if file.parts[0] in folders]
    else:
        files = [file for file in files if file.parts[0] not in _ABOVE_PROGRAM]
    return hash_json({file.as_posix(): hash_file(_PACKAGE / file) for file in files})
