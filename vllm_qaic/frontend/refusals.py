"""Find the engine arguments that would not be honoured, with no look at the model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.compat import custom_logits_processors
from vllm_qaic.config.corrections import correction_of, with_correction
from vllm_qaic.errors import CheckpointError, QaicError, UnsupportedError
from vllm_qaic.frontend.argument_tables import (
    CHOICES,
    HONOURED,
    NO_EFFECT,
    PROFILER_OPTIONS,
    REFUSED,
    SAME_AS,
)
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.frontend.command_line import command_line_defaults
from vllm_qaic.frontend.defaults import is_default
from vllm_qaic.frontend.kv_transfer import read_transfer
from vllm_qaic.frontend.problems import copy_of, one_error
from vllm_qaic.frontend.speculation import check_speculation
from vllm_qaic.frontend.weight_forms import resolve_weight_forms
from vllm_qaic.model_files import MODEL_FILES, PROCESSOR_FILES, check_for_transformers

if TYPE_CHECKING:
    from vllm.config import ProfilerConfig
    from vllm.engine.arg_utils import EngineArgs

logger = logging.getLogger(f"vllm.{__name__}")


def refuse_unsupported(args: "EngineArgs") -> None:
    """Raise one error for all that `find_problems` finds."""
    given = copy_of(args, {})
    if problems := find_problems(args):
        raise one_error(given, problems)


def find_problems(args: "EngineArgs") -> list[QaicError]:
    """An error for each argument that would not be honoured.

    This also rewrites the values that are meant for a GPU, and logs those in one line.
    """
    for_a_gpu = list(_translate(args))
    problems: list[QaicError] = []

    def check(step: Callable[[], object], *without: str) -> None:
        """Note the step's error. Unless that knows better, the fix is to unset `without`."""
        try:
            step()
        except QaicError as error:
            fix = correction_of(error) or dict.fromkeys(n for n in without if getattr(args, n))
            # One value can offend two checks.
            if not fix.keys() & {name for known in problems for name in correction_of(known)}:
                problems.append(with_correction(error, **fix))

    check(lambda: resolve_weight_forms(args))
    for field in _fields(args):
        if field.name not in NO_EFFECT:
            check(functools.partial(_check_argument, field, getattr(args, field.name)))
        elif not is_default(field, getattr(args, field.name)):
            for_a_gpu.append(f"{field.name} has no effect ({NO_EFFECT[field.name]})")
    # vLLM would look for the back end.
    args.attention_backend = None
    check(lambda: _check_profiler(args.profiler_config), "profiler_config")
    speculation = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
    check(lambda: check_speculation(args), *speculation)
    check(lambda: _check_connector(args), "kv_transfer_config")
    check(lambda: custom_logits_processors(args.logits_processors))
    check(lambda: settings_of(args))
    check(lambda: _check_folders(args))
    if for_a_gpu:
        logger.info("Accepted, though meant for a GPU: %s.", "; ".join(for_a_gpu))
    return problems


def _translate(args: "EngineArgs") -> Iterator[str]:
    """Replace each value that SAME_AS has, and say so."""
    for name, meanings in SAME_AS.items():
        value = getattr(args, name)
        if isinstance(value, str) and value in meanings:
            setattr(args, name, meanings[value])
            yield f"{name}={value} is taken as {meanings[value] or 'unset'}"


def _fields(args: "EngineArgs") -> list[dataclasses.Field]:
    from vllm.engine.arg_utils import AsyncEngineArgs

    # Not the fields of `args`: what a caller's own subclass adds is the caller's affair.
    fields = dataclasses.fields(AsyncEngineArgs)
    return [field for field in fields if field.name not in HONOURED and hasattr(args, field.name)]


def _check_argument(field: dataclasses.Field, value: object) -> None:
    name = field.name
    if name in CHOICES:
        is_fine = value in CHOICES[name]
        message = f"{name}={value!r} is not supported. Use one of {CHOICES[name]}."
    elif name in REFUSED:
        is_fine = is_default(field, value) or not value
        message = f"vllm-qaic does not support {REFUSED[name]}: leave {name} unset."
    else:
        is_fine = is_default(field, value) or value == command_line_defaults().get(name)
        message = f"{name} is newer than this vllm-qaic, which might ignore it: leave it unset."
    if not is_fine:
        raise with_correction(UnsupportedError(message), **{name: None})


def _check_connector(args: "EngineArgs") -> None:
    if getattr(args.kv_transfer_config, "kv_connector", None):
        read_transfer(args.kv_transfer_config)


def _check_folders(args: "EngineArgs") -> None:
    if str(args.model).startswith(("/", "./", "../", "~")) and not Path(args.model).is_dir():
        raise CheckpointError(f"The model {args.model} is not a folder that exists.")
    # vLLM reads these as it makes its config. Those on the hub are checked after that.
    for folder in filter(None, {args.model, args.hf_config_path}):
        if Path(folder).is_dir():
            check_for_transformers(str(folder), (*MODEL_FILES, *PROCESSOR_FILES))


def _check_profiler(given: "ProfilerConfig | dict[str, Any]") -> None:
    from vllm.config import ProfilerConfig

    options = given if isinstance(given, dict) else vars(given)
    kind = options.get("profiler")
    folder = options.get("torch_profiler_dir", "")
    if kind not in (None, "torch"):
        raise UnsupportedError(f"profiler_config.profiler={kind!r} is not supported. Use 'torch'.")
    if "://" in folder:
        raise UnsupportedError("profiler_config.torch_profiler_dir must be a local folder.")
    plain = vars(ProfilerConfig(profiler=kind, torch_profiler_dir=folder))
    for name, value in options.items():
        if name not in PROFILER_OPTIONS and value and value != plain.get(name):
            raise UnsupportedError(
                f"vllm-qaic traces every step from start to stop, in one form: "
                f"leave profiler_config.{name} unset."
            )
