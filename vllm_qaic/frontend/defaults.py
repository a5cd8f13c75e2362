"""Tell an engine argument that was set from one that holds vLLM's default."""

import dataclasses
from typing import Any

from pydantic.fields import FieldInfo


def default_of(field: dataclasses.Field) -> object:
    """The default value of a field of EngineArgs."""
    # Where vLLM took the default from a Pydantic class, it is still wrapped.
    source: Any = field.default if isinstance(field.default, FieldInfo) else field
    default = source.default_factory() if callable(source.default_factory) else source.default
    if isinstance(default, FieldInfo):
        return default.get_default(call_default_factory=True)
    return default


def is_default(field: dataclasses.Field, value: object) -> bool:
    """Whether a value is None, equals the field's default, or is as empty as that."""
    default = default_of(field)
    return value is None or value == default or not (value or default)


def without_dumped_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Of each config that `dataclasses.asdict` has made a dict, keep only what was set.

    vLLM takes any dict for a request to switch its feature on, and some configs refuse their own
    defaults when those are spelt out.
    """
    from vllm.engine.arg_utils import EngineArgs

    kept = dict(arguments)
    for field in dataclasses.fields(EngineArgs):
        given = arguments.get(field.name)
        if not isinstance(given, dict):
            continue
        default = default_of(field)
        if _is_dump(given, default):
            kept[field.name] = _changes(given, default)
            if not kept[field.name]:
                del kept[field.name]
    return kept


def _is_dump(given: object, default: object) -> bool:
    """Whether `given` has every field of the dataclass. A dict that a user wrote has only some."""
    if not (isinstance(given, dict) and dataclasses.is_dataclass(default)):
        return False
    return given.keys() == {field.name for field in dataclasses.fields(default)}


def _changes(dump: dict[str, Any], default: Any) -> dict[str, Any]:  # noqa: ANN401
    plain = dataclasses.asdict(default)
    changes = {}
    for name, value in dump.items():
        if value != plain[name]:
            inner = getattr(default, name)
            changes[name] = _changes(value, inner) if _is_dump(value, inner) else value
    return changes
