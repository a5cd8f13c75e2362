"""Report all the problems with an engine's arguments at once, with the changes that fix them."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from vllm_qaic.config.corrections import correction_of
from vllm_qaic.config.schema import Purpose
from vllm_qaic.errors import CheckpointError, ConfigError, UnsupportedError, explain
from vllm_qaic.frontend.arguments import purpose_of
from vllm_qaic.frontend.command_line import describe_changes
from vllm_qaic.frontend.defaults import default_of

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

_Config = TypeVar("_Config")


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


def configure(
    args: "EngineArgs",
    find_problems: Callable[["EngineArgs"], Sequence[Exception]],
    make_config: Callable[["EngineArgs"], _Config],
) -> _Config:
    """Make the engine's config, or raise one error for all that stands in its way."""
    given = copy_of(args, {})
    problems = [*find_problems(args)]
    if not problems:
        try:
            return make_config(args)
        except ConfigError as error:
            if not correction_of(error):
                raise
            problems.append(error)
    # Each start would show one more, so plan the corrected engine until that works.
    changes: dict[str, object] = {}
    while all(map(correction_of, problems)) and changes != (changes := _changes(problems)):
        corrected = copy_of(given, changes)
        if purpose_of(given) is Purpose.SERVE:
            corrected.qaic_purpose = Purpose.FRONTEND
        try:
            with quietly():
                problems += (more := find_problems(corrected))
                if not more:
                    make_config(corrected)
        except Exception as error:  # vLLM refuses bad input with errors of any type.
            problems.append(error)
    raise one_error(given, problems) from None


def one_error(args: "EngineArgs", problems: Sequence[Exception]) -> Exception:
    """An error of the first problem's kind that lists them all, and ends with the correction."""
    from vllm.engine.arg_utils import EngineArgs

    lines = [explain(problem) for problem in problems]
    if len(problems) > 1:
        numbered = (f"  {number}. {line}" for number, line in enumerate(lines, 1))
        lines = [f"The arguments have {len(problems)} problems:", *numbered]
    if changes := _changes(problems):
        left = [str(n) for n, problem in enumerate(problems, 1) if not correction_of(problem)]
        lines.append(f"Corrected, but for {' and '.join(left)}:" if left else "Corrected:")
        lines += (f"  {line}" for line in describe_changes(changes, type(args) is not EngineArgs))
    if len(lines) == 1:
        return problems[0]
    # Other kinds of error are made of more than a message.
    kinds = (UnsupportedError, CheckpointError)
    kind = next((kind for kind in kinds if isinstance(problems[0], kind)), ConfigError)
    return kind("\n".join(lines))


def _changes(problems: Sequence[Exception]) -> dict[str, object]:
    return {name: value for problem in problems for name, value in correction_of(problem).items()}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Log nothing about an engine that is planned and not started."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
