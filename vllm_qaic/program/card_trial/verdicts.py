"""Give an engine the fullest plan whose small copies the card runs rightly."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config.schema import Purpose
from vllm_qaic.config.tables import Scope
from vllm_qaic.errors import CacheError, ChipsTakenError, UnsupportedError
from vllm_qaic.planner.fallbacks import fall_back
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import MAIN, Settings
from vllm_qaic.program.build import exporter_identity
from vllm_qaic.program.card_trial.attempt import attempt
from vllm_qaic.program.card_trial.copies import can_copy, copy_of, original_of
from vllm_qaic.program.programs import build_of, model_config_of, open_backend, open_backends
from vllm_qaic.store import JSON, Store, default_store

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger(f"vllm.{__name__}")

_FAILURE = "failure.txt"
_RETRIED_WITHIN_SECONDS = 1800


def tried_plan(
    vllm_config: "VllmConfig", settings: Settings, plan: Plan, replan: Callable[[Settings], Plan]
) -> Plan:
    """`plan` itself, or one without what the card fails. `replan(settings)` has given it."""
    if Scope.CARD not in plan.device.scope or not settings.config.device.card_trial:
        return plan
    verdicts = _Verdicts(vllm_config)
    with verdicts.scratch:
        plan, lines = fall_back(settings, replan, verdicts.failure_of)
    # Only now: if every form has failed, the fault may be the host's, and may pass.
    verdicts.save()
    for line in lines:
        logger.warning("%s", line)
    return plan


def key_of(vllm_config: "VllmConfig", plan: Plan, role: str, backend: Backend) -> dict[str, JSON]:
    """All that decides a copy's outcome: the model, the program, the SDK and the card."""
    return {
        "copy_of": original_of(vllm_config, role),
        "spec": plan.programs[role].spec.to_json(),
        "card": backend.identity(),
        "transfers": bool(plan.settings.transfer),
        **exporter_identity(),
    }


class _Verdicts:
    """Finds out whether the card fails a plan: from the cache, or else by a trial."""

    def __init__(self, vllm_config: "VllmConfig") -> None:
        self._vllm_config = vllm_config
        self._store = default_store()
        self._new: dict[str, tuple[dict[str, JSON], str | None]] = {}
        # It holds the copies' exports from one attempt to the next.
        self.scratch = contextlib.ExitStack()

    def failure_of(self, plan: Plan) -> str | None:
        """How the card fails the first of the plan's programs that it does fail."""
        for role, backend in open_backends(plan).items():
            if can_copy(plan.programs[role]) and (failure := self._verdict(plan, role, backend)):
                return failure
        return None

    def save(self) -> None:
        """Remember the verdicts of the trials that ran."""
        for key, failure in self._new.values():

            def write(folder: Path, failure: str | None = failure) -> None:
                (folder / _FAILURE).write_text(failure or "", encoding="utf-8")

            label = f"a small copy of {self._vllm_config.model_config.model} on the card"
            self._store.get_or_build("trials", key, write, label=label)

    @functools.cached_property
    def _copies(self) -> Store:
        return self.scratch.enter_context(self._store.scratch())

    def _verdict(self, plan: Plan, role: str, backend: Backend) -> str | None:
        key = key_of(self._vllm_config, plan, role, backend)
        digest = self._store.digest(key)
        if digest in self._new:
            return self._new[digest][1]
        if entry := self._store.find("trials", key):
            return (entry.path / _FAILURE).read_text(encoding="utf-8") or None
        keys = plan.settings.config.program
        if keys.purpose is not Purpose.SERVE or not plan.device.chip_ids:
            return None
        model = model_config_of(self._vllm_config, role)
        logger.info(
            "Trying a small copy of %s on the card. card_trial=false skips it.", model.model
        )
        try:
            failure = self._try(plan, role)
        except (UnsupportedError, ChipsTakenError, CacheError) as error:
            # An engine that only compiles may do so beside one that serves. Its first start tries.
            if isinstance(error, ChipsTakenError) and not keys.compile_only:
                raise
            # A cache that holds the program already may be read-only.
            build = build_of(self._vllm_config, plan, role)
            if isinstance(error, CacheError) and not build.is_built(backend):
                raise
            logger.warning("The program gets no trial on the card. %s", error)
            return None
        self._new[digest] = (key, failure)
        return failure

    def _try(self, plan: Plan, role: str) -> str | None:
        copy = copy_of(self._vllm_config, plan, role)
        copy = copy._replace(needs_slices=role == MAIN and bool(plan.settings.transfer))
        backend = open_backend(copy.program, None if role == MAIN else open_backend(plan.main))
        started = time.monotonic()
        failure = attempt(copy, backend, self._copies).failure
        # A full disk or a lost process must not be taken for a fault of the card's.
        if failure and time.monotonic() - started < _RETRIED_WITHIN_SECONDS:
            return attempt(copy, backend, self._copies).failure
        return failure
