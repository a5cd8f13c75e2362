"""Report all the problems with an engine's arguments at once, with the corrected command."""

import contextlib
import copy
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_qaic.config.corrections import correction_of
from vllm_qaic.errors import ConfigError, QaicError, explain
from vllm_qaic.frontend.command_line import corrected_call, corrected_command
from vllm_qaic.frontend.defaults import default_of

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


def copy_of(args: "EngineArgs", changes: Mapping[str, object]) -> "EngineArgs":
    """A copy of the arguments, with changes. vLLM may alter it and leave `args` as they are."""
    changed = copy.copy(args)
    for field in dataclasses.fields(args):
        value = changes.get(field.name, getattr(args, field.name))
        if value is None and field.name in changes:
            value = default_of(field)
        is_mutable = isinstance(value, dict | list) or dataclasses.is_dataclass(value)
        setattr(changed, field.name, copy.copy(value) if is_mutable else value)
    return changed


def with_later_problems(
    args: "EngineArgs", problems: Sequence[Exception], plan: Callable[["EngineArgs"], object]
) -> list[Exception]:
    """Add what the next starts would find, by planning the corrected engine until that works."""
    found = list(problems)
    while all(map(correction_of, found)):
        changes = _changes(found)
        try:
            with _no_log():
                plan(copy_of(args, changes))
            break
        except Exception as error:  # vLLM refuses bad input with errors of any type.
            found.append(error)
        if _changes(found) == changes:
            break
    return found


def one_error(args: "EngineArgs", problems: Sequence[Exception]) -> Exception:
    """An error of the first problem's kind that lists them all, and ends with the correction."""
    from vllm.engine.arg_utils import EngineArgs

    lines = [explain(problem) for problem in problems]
    if len(problems) > 1:
        numbered = (f"  {number}. {line}" for number, line in enumerate(lines, 1))
        lines = [f"The arguments have {len(problems)} problems:", *numbered]
    if changes := _changes(problems):
        corrected = corrected_command(sys.argv, changes)
        if type(args) is EngineArgs:
            corrected = corrected_call(args, changes)
        left = [str(n) for n, problem in enumerate(problems, 1) if not correction_of(problem)]
        if corrected:
            lines.append(f"Corrected, but for {' and '.join(left)}:" if left else "Corrected:")
            lines.append(f"  {corrected}")
    if len(lines) == 1:
        return problems[0]
    kind = type(problems[0]) if isinstance(problems[0], QaicError) else ConfigError
    return kind("\n".join(lines))


def _changes(problems: Sequence[Exception]) -> dict[str, object]:
    return {name: value for problem in problems for name, value in correction_of(problem).items()}


@contextlib.contextmanager
def _no_log() -> Iterator[None]:
    """Keep quiet about an engine that will not start."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
