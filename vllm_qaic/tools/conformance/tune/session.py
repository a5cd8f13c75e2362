"""Tune one engine on this host's card, and save what is best."""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import boards_of, list_chips
from vllm_qaic.cost.products import cards_with
from vllm_qaic.errors import CompileError, ConfigError, UnsupportedError
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.planner.fallbacks import fall_back
from vllm_qaic.planner.plan import plan
from vllm_qaic.program.tuning import read_tuning, save_tuning, tuning_file
from vllm_qaic.store import default_store
from vllm_qaic.tools.conformance.tune.bench import Bench
from vllm_qaic.tools.conformance.tune.choices import chosen_in, keys_of
from vllm_qaic.tools.conformance.tune.search import Candidate, Search
from vllm_qaic.tools.sizing.checks import check_speculation
from vllm_qaic.tools.sizing.described import Described
from vllm_qaic.tools.sizing.dry_run import dry_run
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.traffic import Traffic

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


class Tuned(NamedTuple):
    """What `tune` has found."""

    # The product whose published figures the cost model took.
    card: str
    traffic: Traffic
    # The default comes first.
    candidates: list[Candidate]
    best: Candidate
    # False if the time ran out first.
    is_complete: bool
    # A line on each part of the default plan that the card fails.
    left_out: list[str]
    file: Path


def tune(
    given: "EngineArgs",
    described: Described,
    clients: int,
    acceptance_rate: float | None,
    minutes: float,
) -> Tuned:
    """Time candidates for about so long. A search that was cut short goes on where it stopped."""
    deadline = time.monotonic() + 60 * minutes
    config = settings_of(given)
    backend = select_backend(config)
    if not isinstance(backend, CardBackend):
        raise ConfigError(f"tune times a card, and the back end is {backend.name}.")
    if config.passes.is_baseline:
        raise ConfigError('The preset "baseline" takes no tuned settings. Remove it.')
    device = backend.info()
    boards = boards_of(list_chips(backend.sdk))
    chips = next(len(board) for board in boards if device.chip_ids[0] in {c.id for c in board})
    # For any other card the estimates only order the candidates, and scale the copy's times.
    card = next(iter(cards_with(device.cores, chips)), "pro")
    run = dry_run(given, card, device=device)
    if run.problem:
        raise ConfigError(run.problem)
    settings = run.plan.settings
    model = run.plan.main.model
    if run.pools or model.takes_speech or settings.transfer:
        raise UnsupportedError("tune takes no pooling, no speech and no disaggregated serving.")
    check_speculation(run.plan, acceptance_rate)
    traffic = described.traffic(settings, model, run.vllm_config.model_config)
    estimator = Estimator(run, traffic, acceptance_rate)
    file = tuning_file(settings, model, device)
    file.parent.mkdir(parents=True, exist_ok=True)
    journal = file.with_suffix(".progress")

    with default_store().scratch() as store:
        bench = Bench(estimator, clients, journal, store)
        try:
            default, left_out = fall_back(
                settings,
                lambda own: plan(own, model, device),
                lambda own: bench.failure(own, None),
            )
        except (CompileError, ConfigError):
            # If the fault is the host's, the next run must not remember these failures.
            journal.unlink(missing_ok=True)
            raise
        search = Search(bench, default, deadline)
        # A file that cannot be read is about to be replaced.
        with contextlib.suppress(ConfigError):
            search.consider(chosen_in(read_tuning(file).settings, default))
        is_complete = search.run()
    save_tuning(file, keys_of(search.best.chosen), device.sdk)
    if is_complete:
        journal.unlink()
    return Tuned(card, traffic, search.tried, search.best, is_complete, left_out, file)
