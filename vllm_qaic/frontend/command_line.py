"""Write out what the user typed, with some engine arguments changed."""

import argparse
import dataclasses
import functools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.frontend.defaults import is_default

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

# What is written here ends up in logs.
_SECRET_FLAGS = ("--api-key", "--hf-token")
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_HIDDEN = "HIDDEN"
_FLAG = re.compile(r"--?[A-Za-z]")


@functools.cache
def _parser() -> argparse.ArgumentParser:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


@functools.cache
def command_line_defaults() -> dict[str, Any]:
    """The arguments that a command line with no flags gives. They may differ from the class's."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    return vars(AsyncEngineArgs.from_cli_args(_parser().parse_args([])))


def corrected_command(argv: Sequence[str], changes: Mapping[str, object]) -> str | None:
    """`argv` with the changes, as a line for a shell. None unless it starts vLLM's server."""
    program = Path(argv[0] if argv else "")
    if program.stem == "api_server":
        words = ["vllm", "serve"]
    elif list(argv[1:2]) == ["serve"] and (program.name == "vllm" or program.match("cli/main.py")):
        words = ["vllm"]
    else:
        return None
    absent = dict(changes)
    for name, group in _by_argument(argv[1:]):
        absent.pop(name, None)
        if name not in changes:
            words += _without_secrets(group)
    for name, value in changes.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", str(value)]
    line = _PASSWORD_IN_URL.sub(_HIDDEN, shlex.join(words))
    if absent and "--config" in words:
        line += f"\nRemove from the file that --config names: {', '.join(absent)}."
    return line


def _by_argument(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with its values, under the name of its engine argument, or else under ""."""
    rest = list(words)
    while rest:
        group = [rest.pop(0)]
        is_flag = _FLAG.match(group[0])
        action = _action_of(group[0]) if is_flag else None
        most = 0 if "=" in group[0] or not is_flag else _most_values(action, len(rest))
        while rest and len(group) <= most and not _FLAG.match(rest[0]):
            group.append(rest.pop(0))
        yield action.dest if action else "", group


def _spelling(word: str) -> str:
    """A flag without its value or its dotted keys, and with dashes for underscores."""
    return re.split("[=.]", word)[0].replace("_", "-")


def _action_of(word: str) -> argparse.Action | None:
    actions = _parser()._option_string_actions
    flag = _spelling(word)
    # argparse takes any abbreviation that fits only one flag.
    fitting = [flag] if flag in actions else [name for name in actions if name.startswith(flag)]
    return actions[fitting[0]] if len(fitting) == 1 else None


def _most_values(action: argparse.Action | None, left: int) -> int:
    if action is None or action.nargs in ("*", "+"):
        return left
    return action.nargs if isinstance(action.nargs, int) else 1


def _without_secrets(group: list[str]) -> list[str]:
    flag = _spelling(group[0])
    secrets = [name for name in _SECRET_FLAGS if len(flag) > 2 and name.startswith(flag)]
    has_value = len(group) > 1 or "=" in group[0]
    return [secrets[0], _HIDDEN] if secrets and has_value else group


def corrected_call(args: "EngineArgs", changes: Mapping[str, object]) -> str:
    """The call of `LLM` that gives `args` with the changes. `...` stands for an object."""
    keywords = [repr(str(args.model))]
    for field in dataclasses.fields(args):
        name = field.name
        value = changes.get(name, getattr(args, name))
        # LLM sets this one itself.
        is_implied = name == "model" or (name == "disable_log_stats" and value)
        if not (is_implied or is_default(field, value)):
            keywords.append(f"{name}={_literal(_HIDDEN if name == 'hf_token' else value)}")
    return _PASSWORD_IN_URL.sub(_HIDDEN, f"LLM({', '.join(keywords)})")


def _literal(value: object) -> str:
    return repr(value) if isinstance(value, str | int | float | list | tuple | dict) else "..."
