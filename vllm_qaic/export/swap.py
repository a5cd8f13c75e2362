"""Replace a library's functions for the length of a trace."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def swapped(owner: object, *, missing_ok: bool = False, **replacements: object) -> Iterator[None]:
    """Set attributes of a module or an instance, and on exit restore exactly what was there.

    A name that `owner` lacks is an AttributeError, or with `missing_ok` is left out.
    """
    missing = [name for name in replacements if not hasattr(owner, name)]
    if missing and not missing_ok:
        raise AttributeError(f"{owner!r} has no attribute {missing[0]!r}")
    changes = {name: value for name, value in replacements.items() if name not in missing}
    own = vars(owner)
    # A method lives in the class, so the instance must be left with no entry for it.
    originals = {name: own[name] for name in changes if name in own}
    own.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - originals.keys():
            own.pop(name, None)
        own.update(originals)
