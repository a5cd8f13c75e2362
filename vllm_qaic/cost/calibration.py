"""Fit the cost model's constants to timed runs, and keep those of the user's own card."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import numpy as np

from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.lane_timing import LaneRates
from vllm_qaic.cost.timing import Constants, Placement, fitted_constants, read_table, run_time
from vllm_qaic.errors import ConfigError

FORMAT_VERSION = 1
_Constant = Annotated[float, msgspec.Meta(gt=1e-15, lt=1e18)]
_Rates = TypeVar("_Rates", Constants, LaneRates)


class Timing(NamedTuple):
    """One run, and the time that a card took over it."""

    work: GraphWork
    placement: Placement
    seconds: float
    filled: float = 1

    def estimate(self, constants: Constants) -> float:
        """The seconds that the cost model gives for it."""
        return sum(run_time(self.work, self.placement, constants, self.filled))


def fit(timings: Sequence[Timing], noise: float, start: Constants | None = None) -> Constants:
    """The likeliest constants, given timings that are each off by about the share `noise`.

    A constant that they say nothing of keeps its value in `start`, or else its prior.
    """

    def ratios(constants: Constants) -> list[float]:
        return [timing.estimate(constants) / timing.seconds for timing in timings]

    return likeliest(Constants, "constants", ratios, noise, start)


def likeliest(
    kind: type[_Rates],
    table: str,
    ratios: Callable[[_Rates], Sequence[float]],
    noise: float,
    start: _Rates | None = None,
) -> _Rates:
    """Fit one table of `timing.json`. `ratios` gives each estimate over its measurement."""
    from scipy.optimize import least_squares

    prior = np.log(start or kind(**read_table(table, "prior")))
    spread = np.log(kind(**read_table(table, "prior_within_factor")))

    def errors(logs: np.ndarray) -> np.ndarray:
        misfits = np.log(ratios(kind(*np.exp(logs).tolist()))) / noise
        return np.concatenate([misfits, (logs - prior) / spread])

    return kind(*np.exp(least_squares(errors, prior, loss="soft_l1").x).tolist())


def calibration_file(card: str) -> Path:
    """Where the constants of one product are kept. Clearing the cache leaves them."""
    import vllm.envs

    return Path(vllm.envs.VLLM_CONFIG_ROOT) / "qaic" / f"timing-{card}.json"


def save_constants(card: str, constants: Constants, sdk_release: str) -> None:
    """Write the calibration file."""
    fields = {
        "format_version": FORMAT_VERSION,
        "sdk": sdk_release,
        "constants": constants._asdict(),
    }
    draft = calibration_file(card).with_suffix(".new")
    draft.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    draft.replace(calibration_file(card))


def constants_for(card: str) -> tuple[Constants, Path | None]:
    """The calibrated constants and their file if there is one, and else the fitted ones."""
    file = calibration_file(card)
    if not file.exists():
        return fitted_constants(), None
    try:
        fields = json.loads(file.read_bytes())
        if fields["format_version"] != FORMAT_VERSION:
            raise ValueError("it is from another release of vllm-qaic")
        return Constants(**msgspec.convert(fields["constants"], dict[str, _Constant])), file
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"Cannot read {file}: {error!r}. Remove it, or run `vllm-qaic doctor --calibrate`."
        ) from None
