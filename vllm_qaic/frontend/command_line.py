"""Engine arguments as a user types them: flags for a server, and keywords for a script."""

import functools
import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any


@functools.cache
def command_line_defaults() -> dict[str, Any]:
    """The arguments that a command line with no flags gives. They may differ from the class's."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    return vars(AsyncEngineArgs.from_cli_args(parser.parse_args([])))


def describe_changes(changes: Mapping[str, object], as_flags: bool) -> Iterator[str]:
    """A line for the arguments to remove, whose value is None, and one for those to set.

    The other arguments are left out, as they may hold secrets.
    """
    removed = [name for name, value in changes.items() if value is None]
    given = {name: value for name, value in changes.items() if value is not None}
    if removed:
        yield "Remove: " + (" ".join(map(_flag, removed)) if as_flags else ", ".join(removed))
    if given and as_flags:
        yield "Set: " + shlex.join(flags_for(given))
    elif given:
        yield "Set: " + ", ".join(f"{name}={value!r}" for name, value in given.items())


def flags_for(arguments: Mapping[str, object]) -> list[str]:
    """The words of a command line that gives these arguments."""
    return [word for item in arguments.items() for word in _words(*item)]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [_flag(name if value else f"no_{name}")]
    if isinstance(value, list):
        return [_flag(name), *map(str, value)]
    return [_flag(name), value if isinstance(value, str) else json.dumps(value)]
