"""What a patch declares, and the one routine that checks and applies it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_qaic.compat import import_if_present
from vllm_qaic.errors import PatchError, explain
from vllm_qaic.patch.engines import ALL, Engines

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_ADVICE = "Install a vLLM release that vllm-qaic supports."


class Swap(NamedTuple):
    """An attribute of a module or class that a patch has replaced, with vLLM's own value."""

    owner: object
    name: str
    stock: object


# What each patch has replaced in this process, by the patch's name.
SWAPS: dict[str, list[Swap]] = {}


@dataclass(frozen=True)
class PatchState:
    """Whether a patch is in force. `reason` says why it is needed, or why it was left out."""

    name: str
    active: bool
    reason: str
    # vLLM has changed under the patch, so the engines that use it cannot start.
    broken: bool = False


@dataclass(frozen=True)
class Patch:
    """A change to vLLM: what it replaces, why, and when it can be deleted.

    A path is a dotted name in `module`, or "other.module:dotted.name".
    """

    name: str
    module: str
    # The paths that it relies on, each with the parameters that it must have (None: any).
    targets: Mapping[str, str | None]
    why: str
    remove_when: str
    # Given the module, returns the replacements by path.
    build: Callable[[ModuleType], Mapping[str, object]]
    # Without it, an engine would stop, skip a check or give a wrong answer with no error.
    required: bool = False
    # The plugin has another way where vLLM lacks the whole module, even if the patch is required.
    module_is_optional: bool = False
    # If the patch is broken, only these engines are stopped.
    used_by: Engines = ALL

    def apply(self) -> PatchState:
        """Put the patch in force, once. Raises PatchError if it is broken for all engines."""
        if not _platform_is_ours():
            return PatchState(self.name, False, "vLLM is running on another platform")
        try:
            absent = None if self.name in SWAPS else self._install()
        except Exception as error:  # An import runs vLLM's code, which may raise anything.
            reason = f"{self.name} does not fit this vLLM: {explain(error).rstrip('.')}. {_ADVICE}"
            if self.used_by is ALL:
                raise PatchError(reason) from error
            return PatchState(self.name, False, reason, broken=True)
        if absent:
            return PatchState(self.name, False, f"this vLLM has no {absent}")
        return PatchState(self.name, True, self.why)

    def _install(self) -> str | None:
        """Make all the swaps or none. Returns the name of an absent target that may be absent."""
        module = import_if_present(self.module)
        if module is None:
            return self._absent(self.module, self.required and not self.module_is_optional)
        for path, parameters in self.targets.items():
            try:
                target = getattr(*self._locate(path))
            except AttributeError:
                return self._absent(self._full_name(path), self.required)
            if parameters is not None:
                self._check_signature(path, target, parameters.split())
        replacements = self.build(module)
        swaps = [self._swap_for(path) for path in replacements]
        for swap, new in zip(swaps, replacements.values(), strict=True):
            setattr(swap.owner, swap.name, new)
        SWAPS[self.name] = swaps
        return None

    def _absent(self, target: str, is_fatal: bool) -> str:
        if is_fatal:
            raise PatchError(f"it is required, and {target} is gone")
        return target

    def _full_name(self, path: str) -> str:
        return path if ":" in path else f"{self.module}:{path}"

    def _locate(self, path: str) -> tuple[object, str]:
        """The module or class that holds the path's last name, and that name."""
        module_name, _, dotted = self._full_name(path).partition(":")
        module = import_if_present(module_name)
        parent, _, name = dotted.rpartition(".")
        return attrgetter(parent)(module) if parent else module, name

    def _swap_for(self, path: str) -> Swap:
        owner, name = self._locate(path)
        return Swap(owner, name, inspect.getattr_static(owner, name))

    def _check_signature(self, path: str, target: Callable, expected: list[str]) -> None:
        # Triton keeps a kernel's Python function in `fn`.
        found = list(inspect.signature(getattr(target, "fn", target)).parameters)
        if found != expected:
            raise PatchError(
                f"it expects {self._full_name(path)}({', '.join(expected)}), and finds "
                f"({', '.join(found)})"
            )


class Overlay:
    """An object with some attributes replaced. It changes what one module sees, and no other."""

    def __init__(self, base: object, **replaced: object) -> None:
        self._base = base
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        return getattr(self._base, name)


# Each patch with what came of applying it. The package fills this in as it is imported.
STATES: list[tuple[Patch, PatchState]] = []


def require_patches(config: "VllmConfig", is_served: bool) -> None:
    """Raise PatchError if this planned engine uses a patch that is broken."""
    for patch, state in STATES:
        if state.broken and patch.used_by.includes(config, is_served):
            raise PatchError(state.reason)


def _platform_is_ours() -> bool:
    from vllm.platforms import current_platform

    classes = type(current_platform).__mro__
    return "vllm_qaic.platform.QaicPlatform" in (
        f"{cls.__module__}.{cls.__name__}" for cls in classes
    )
