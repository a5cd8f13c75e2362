"""Start `vllm serve` from SageMaker's variables, read as AWS's own vLLM container reads them.

entry.sh runs this, with the flags for the address and then the container's own arguments.
"""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

PREFIX = "SM_VLLM_"
MODEL_FOLDER = Path("/opt/ml/model")
# vLLM wants the value of each of these whole, even if it is a list.
UNSPLIT = ("allowed-origins", "allowed-methods", "allowed-headers", "middleware")


def choose_model(environ: Mapping[str, str], folder: Path = MODEL_FOLDER) -> str:
    # With no model data, the folder may be there and empty.
    mounted = str(folder) if any(folder.glob("*")) else None
    return environ.get(f"{PREFIX}MODEL") or mounted or environ.get("HF_MODEL_ID") or str(folder)


def flags_of(environ: Mapping[str, str]) -> list[str]:
    flags = []
    for name, value in sorted(environ.items()):
        if name.startswith(PREFIX) and name != f"{PREFIX}MODEL":
            flags += _flag(name.removeprefix(PREFIX).lower().replace("_", "-"), value)
    return flags


def _flag(name: str, value: str) -> list[str]:
    word = value.strip().lower()
    if word == "true" or not value:
        return [f"--{name}"]
    if word == "false":
        # AWS leaves every such flag out, which would not switch off one that is on by default.
        return [f"--no-{name}"] if name in _negatable() else []
    items = None if name in UNSPLIT else _items(value)
    if items is None:
        return [f"--{name}={value}"]
    words = [item if isinstance(item, str) else json.dumps(item) for item in items]
    return [f"--{name}", *words] if words else []


def _items(value: str) -> list[object] | None:
    """The values in a JSON list, or in a row of JSON objects. None for anything else."""
    rest, parts = value.strip(), []
    while rest:
        try:
            part, end = json.JSONDecoder().raw_decode(rest)
        except ValueError:
            return None
        parts.append(part)
        rest = rest[end:].lstrip()
    if len(parts) == 1:
        return parts[0] if isinstance(parts[0], list) else None
    return parts if parts and all(isinstance(part, dict) for part in parts) else None


@functools.cache
def _negatable() -> set[str]:
    """Which flags have a --no- form differs between vLLM's releases, so its help is asked."""
    text = subprocess.check_output(["vllm", "serve", "--help=all"], text=True, errors="replace")
    return set(re.findall(r"--([\w-]+), --no-\1(?![\w-])", text))


def main(host: str, port: str, *arguments: str) -> None:
    if not arguments or arguments[0].startswith("-"):
        arguments = (choose_model(os.environ), *arguments)
    model, *own = arguments
    os.execvp("vllm", ["vllm", "serve", model, host, port, *flags_of(os.environ), *own])


if __name__ == "__main__":
    main(*sys.argv[1:])
