"""Merges engine arguments, additional_config and the environment into one QaicConfig."""

import ast
import difflib
import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from vllm_qaic.config import tables, values
from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.schema import QaicConfig
from vllm_qaic.config.visible_devices import ENVIRONMENT
from vllm_qaic.errors import ConfigError, UnsupportedError

_T = TypeVar("_T")
_PREFIX = "VLLM_QAIC_"
_MXINT8_BY_KV_DTYPE = {"auto": False, "float16": False, "mxint8": True, "fp8": True}
_short = reprlib.Repr()
_short.maxstring = 200
_short.maxother = 200


def parse_config(
    additional_config: dict[str, Any] | str | None,
    *,
    quantization: str | None,
    kv_cache_dtype: str,
    environ: Mapping[str, str] = ENVIRONMENT,
    role: Literal["target", "draft"] | None = None,
) -> QaicConfig:
    """Parse and check all of the plugin's settings. Raises a ConfigError that names the fault.

    Environment variables override `override_qaic_config`, which overrides engine arguments and
    top-level keys. Under speculation, `role` says which of the two programs the settings are for.
    """
    precision = _read_precision(quantization, kv_cache_dtype)
    top = _Layer()
    overrides = _Layer()
    variables = _Layer()
    given = list(_items(additional_config, "additional_config", tables.TOP_KEYS))
    for_draft = [key for key, _ in given if key == tables.DRAFT_OVERRIDES]
    source = tables.DRAFT_OVERRIDES if role == "draft" and for_draft else tables.OVERRIDES
    for key, value in given:
        if key == source:
            for inner_key, inner_value in _items(value, source, tables.OVERRIDE_KEYS):
                overrides.add(inner_key, inner_value)
        elif key not in (tables.OVERRIDES, tables.DRAFT_OVERRIDES):
            top.add(key, value)
    _read_variables(environ, variables)
    if role == "draft":
        # A draft may take any of the target's settings but its program.
        for layer in (variables,) if for_draft else (variables, overrides):
            layer.fields.pop("qpc_path", None)
    _read_role_variables(environ, role, variables)
    for_draft += (name for name in tables.ROLE_VARIABLES["draft"] if environ.get(name, "").strip())

    fields = precision | top.fields | overrides.fields | variables.fields
    if group := fields.get("device_group"):
        replicas = fields.get("replicas", 1)
        share, left = divmod(len(group), replicas)
        if left:
            raise ConfigError(
                f"{replicas} replicas cannot share device_group {list(group)} evenly."
            )
        # A launcher that hands out devices by variable replaces the configured count as well.
        beside = variables.fields if "device_group" in variables.fields else fields
        count = beside.get("num_devices", share)
        if count != share:
            raise ConfigError(
                f"num_devices is {count}, but device_group is {list(group)}. Give only one of them."
            )
        fields["num_devices"] = count
    if (parallel := fields.pop("tensor_parallel_size", 1)) > 1:
        count = fields.setdefault("num_devices", parallel)
        if count != parallel:
            raise ConfigError(
                f"tensor_parallel_size is {parallel}, but device_group or num_devices gives "
                f"{count} device(s). Give only one of them."
            )
    fields["explicit"] = frozenset(fields)
    extra_args = _take_flags(fields)
    notes = (*top.notes, *overrides.notes, *variables.notes)
    fields |= dict(extra_args=extra_args, notes=notes, draft_settings=tuple(for_draft))
    return QaicConfig().updated(**fields)


def keys_in(additional_config: object, level: str) -> dict[str, object]:
    """The keys in override_qaic_config, or in the draft's."""
    top = dict(_items(additional_config, "additional_config", tables.TOP_KEYS))
    return dict(_items(top.get(level), level, tables.OVERRIDE_KEYS))


def with_top_key(additional_config: object, key: str, value: object) -> dict[str, object]:
    """A copy of additional_config, as a dict, with one more key."""
    return dict(_items(additional_config, "additional_config", tables.TOP_KEYS)) | {key: value}


def with_override(additional_config: object, key: str, value: object) -> dict[str, object]:
    """A copy of additional_config, as a dict, with one more key in override_qaic_config."""
    overrides = keys_in(additional_config, tables.OVERRIDES)
    return with_top_key(additional_config, tables.OVERRIDES, overrides | {key: value})


class _Layer:
    """Settings of equal precedence, which must therefore agree with one another."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.notes: list[str] = []
        self._given_as: dict[str, str] = {}

    def add(self, name: str, value: object, within: str = "") -> None:
        """Parse one key or variable into `fields`. `within` says in messages where it was given."""
        label = name + within
        if name in (tables.COMPILER_ARGS, tables.COMPILER_ARGS_VARIABLE):
            if not values.is_off(value):
                for flag, argument in _parse(values.compiler_args, label, value):
                    self._add_compiler_arg(flag, argument, f" in {name}")
            return
        match tables.ROWS[name]:
            case tables.Setting(field, parse):
                self._set(field, _parse(parse, label, value), label, value)
            case tables.Unsupported(feature, _, is_idle) if not is_idle(value):
                raise UnsupportedError(
                    f"{label} asks for {feature}, which vllm-qaic does not support. Remove it."
                )
            case tables.NoEffect(reason):
                self.notes.append(f"{label} has no effect: {reason}.")

    def _add_compiler_arg(self, name: str, value: str, within: str) -> None:
        key = _normalise(name)
        if key in tables.OVERRIDE_KEYS:
            self.add(key, value, within)
            return
        # The compiler has many flags that resemble our keys, so only a very near miss counts.
        if meant := _nearest(key, tables.OVERRIDE_KEYS, cutoff=0.9):
            raise ConfigError(f"Unknown name {name!r}{within}. Did you mean {meant!r}?")
        # "1" and "0" stay as they are: to the compiler they may be numbers.
        argument = {"": True, "true": True, "false": False}.get(value.lower(), value)
        self._set(tables.FLAG + name.replace("_", "-"), argument, name + within, value)

    def _set(self, field: str, parsed: object, label: str, value: object) -> None:
        given_as = f"{label} ({_short.repr(value)})"
        if self.fields.setdefault(field, parsed) != parsed:
            raise ConfigError(
                f"{self._given_as[field]} and {given_as} are one setting and disagree. Keep one."
            )
        self._given_as[field] = given_as


def _parse(parse: Callable[[object], _T], label: str, value: object) -> _T:
    try:
        return parse(value)
    except (ValueError, OSError) as error:
        raise ConfigError(f"{label} is {_short.repr(value)}, but {error}.") from None


def _read_precision(quantization: str | None, kv_cache_dtype: str) -> dict[str, Any]:
    if quantization not in (None, tables.MXFP6, tables.UNPACKED, *tables.CHECKPOINT_METHODS):
        error = UnsupportedError(
            f"quantization={quantization!r} is not supported. "
            "Use 'mxfp6', or leave it unset: a quantised checkpoint names its own method."
        )
        raise with_correction(error, quantization=None)
    if kv_cache_dtype not in _MXINT8_BY_KV_DTYPE:
        error = UnsupportedError(
            f"kv_cache_dtype={kv_cache_dtype!r} is not supported. "
            f"Use one of {', '.join(_MXINT8_BY_KV_DTYPE)}."
        )
        # Every other value compresses the cache.
        raise with_correction(error, kv_cache_dtype="mxint8")
    return {"mxfp6": quantization == "mxfp6", "mxint8_kv": _MXINT8_BY_KV_DTYPE[kv_cache_dtype]}


def _items(given: object, level: str, known: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    """The normalised keys of one level with their values, but for those that are None."""
    if isinstance(given, str):
        given = _decode(given, level)
    if given is None:
        return
    if not isinstance(given, Mapping):
        raise ConfigError(f"{level} is {_short.repr(given)}, but must be a dict.")
    for name, value in given.items():
        key = _normalise(str(name))
        if value is None:
            continue
        if key not in known:
            raise ConfigError(f"Unknown key {_short.repr(name)} in {level}. {_advice(key, known)}")
        yield key, value


def _decode(text: str, level: str) -> object:
    for decode in (json.loads, ast.literal_eval):
        try:
            return decode(text.strip() or "{}")
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ConfigError(f"{level} is {_short.repr(text)}, but must be JSON or a Python dict.")


def _advice(key: str, known: tuple[str, ...]) -> str:
    homes = {
        **dict.fromkeys(tables.ENGINE_ARGUMENTS, "among the engine arguments"),
        **dict.fromkeys(tables.TOP_KEYS, "at the top level of additional_config"),
        **dict.fromkeys(tables.OVERRIDE_KEYS, f"in additional_config[{tables.OVERRIDES!r}]"),
    }
    if key in homes:
        return f"It belongs {homes[key]}."
    if meant := _nearest(key, homes):
        return f"Did you mean {meant!r}{'' if meant in known else ', ' + homes[meant]}?"
    for variable in (key.upper(), _PREFIX + key.upper()):
        if variable in tables.VARIABLES:
            return f"Set the environment variable {variable} instead."
    return f"A flag for the compiler goes in {tables.OVERRIDES}[{tables.COMPILER_ARGS!r}]."


def _read_variables(environ: Mapping[str, str], layer: _Layer) -> None:
    # Without the shared prefix, which would make every name resemble every other.
    by_suffix = {name.removeprefix(_PREFIX): name for name in tables.VARIABLES}
    for name, value in sorted(environ.items()):
        if not value.strip() or any(name in own for own in tables.ROLE_VARIABLES.values()):
            continue
        if name in tables.VARIABLES:
            layer.add(name, value)
        elif name.startswith(_PREFIX):
            suffix = name.removeprefix(_PREFIX)
            if meant := _nearest(suffix.upper(), by_suffix, cutoff=0.65):
                raise ConfigError(f"Unknown variable {name}. Did you mean {by_suffix[meant]}?")
            if suffix.lower() in tables.OVERRIDE_KEYS:
                raise ConfigError(
                    f"Unknown variable {name}. Set {suffix.lower()!r} in {tables.OVERRIDES}."
                )
            # Not an error: Kubernetes sets VLLM_QAIC_PORT and more for a service "vllm-qaic".
            layer.notes.append(f"{name} has no effect: the plugin has no such variable.")


def _read_role_variables(environ: Mapping[str, str], role: str | None, layer: _Layer) -> None:
    """Add the variables for the target or the draft alone, which override the plain ones."""
    own = _Layer()
    for name, plain in tables.ROLE_VARIABLES[role or "target"].items():
        if not environ.get(name, "").strip():
            continue
        if role is None:
            raise ConfigError(f"{name} is set, and there is no speculative_config.")
        own.add(plain, environ[name], within=f" (given as {name})")
    layer.fields |= own.fields


def _take_flags(fields: dict[str, Any]) -> tuple[tuple[str, str | None], ...]:
    """Remove the compiler's plain flags from `fields`, and return them."""
    flags = {name: fields.pop(name) for name in sorted(fields) if name.startswith(tables.FLAG)}
    return tuple(
        (name.removeprefix(tables.FLAG), None if value is True else value)
        for name, value in flags.items()
        if value
    )


def _normalise(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _nearest(name: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)
