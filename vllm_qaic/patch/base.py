"""What a patch declares, and the one routine that checks and applies it."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import Any

import vllm_qaic
from vllm_qaic.errors import PatchError

# Set on a patched module: the objects that were replaced, by name, and the patches that did so.
STOCK_ATTRIBUTE = "_qaic_stock"
_APPLIED_ATTRIBUTE = "_qaic_applied"


@dataclass(frozen=True)
class PatchState:
    """Whether a patch is in force. `reason` says why it is needed, or why it was left out."""

    name: str
    active: bool
    reason: str


@dataclass(frozen=True)
class Patch:
    """A change to one module of vLLM."""

    name: str
    module: str
    # Dotted names in the module, each with the parameters that it must have (None: any).
    targets: Mapping[str, str | None]
    why: str
    remove_when: str
    # Given the module, returns the replacements by dotted name.
    build: Callable[[ModuleType], Mapping[str, object]]

    def apply(self) -> PatchState:
        """Put the patch in force, once. Raises PatchError if a target's signature has changed."""
        if not _platform_is_ours():
            return PatchState(self.name, False, "vLLM is running on another platform")
        module = _import_if_present(self.module)
        if module is None:
            return PatchState(self.name, False, f"this vLLM has no {self.module}")
        applied = vars(module).setdefault(_APPLIED_ATTRIBUTE, set())
        if self.name not in applied:
            for path, parameters in self.targets.items():
                try:
                    target = attrgetter(path)(module)
                except AttributeError:
                    return PatchState(self.name, False, f"this vLLM has no {self.module}.{path}")
                if parameters is not None:
                    self._check_signature(path, target, parameters.split())
            stock = {path: _swap(module, path, new) for path, new in self.build(module).items()}
            vars(module).setdefault(STOCK_ATTRIBUTE, {}).update(stock)
            applied.add(self.name)
        return PatchState(self.name, True, self.why)

    def _check_signature(self, path: str, target: Any, expected: list[str]) -> None:
        # Triton keeps a kernel's Python function in `fn`.
        found = list(inspect.signature(getattr(target, "fn", target)).parameters)
        if found != expected:
            raise PatchError(
                f"{self.name} expects {self.module}.{path}({', '.join(expected)}), but this vLLM "
                f"has ({', '.join(found)}). Install a vLLM release that vllm-qaic supports."
            )


class Overlay:
    """An object with some attributes replaced: changes what one module sees, and no other."""

    def __init__(self, base: object, **replaced: object) -> None:
        self._base = base
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def _platform_is_ours() -> bool:
    from vllm.platforms import current_platform

    classes = type(current_platform).__mro__
    return vllm_qaic.register() in (f"{cls.__module__}.{cls.__name__}" for cls in classes)


def _import_if_present(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # The target is there, and one of its own imports is broken.


def _swap(module: ModuleType, path: str, new: object) -> object:
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(module) if parent else module
    old = getattr(owner, name)
    setattr(owner, name, new)
    return old
