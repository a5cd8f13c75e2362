"""Let an error carry the engine arguments that would put it right."""

from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


def with_correction(error: _Error, **arguments: object) -> _Error:
    """Note the engine arguments that avoid `error`. A value of None leaves that argument unset."""
    vars(error)["correction"] = arguments
    return error


def correction_of(error: BaseException) -> dict[str, object]:
    """The engine arguments that avoid `error`. Empty if only the user can tell."""
    return vars(error).get("correction", {})
