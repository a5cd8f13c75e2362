"""A token's logprob and rank, with the likeliest tokens beside it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.errors import ConfigError
from vllm_qaic.runtime.sampling.kernel import MASKED, Floats, Ints, kernel
from vllm_qaic.runtime.sampling.softmax import Workspace, find_peaks, repair, weigh
from vllm_qaic.runtime.sampling.top_k import top_k_floor

_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


class TokenLogprobs(NamedTuple):
    """The logprobs at one position: the chosen token's first, and then the others'.

    `rank` counts the tokens that are at least as likely as the chosen one.
    """

    token_ids: Ints
    logprobs: Floats
    rank: int


def check_mode(mode: str) -> None:
    """Raise unless `mode` is a `logprobs_mode` that the sampler implements."""
    if mode not in _MODES:
        raise ConfigError(f"logprobs_mode is {mode!r}; use one of {', '.join(_MODES)}.")


def score(
    row: Floats, work: Workspace, token_id: int, count: int, named: Sequence[int] | None, mode: str
) -> TokenLogprobs:
    """Score `token_id`, then the `named` tokens or else the likeliest. Repairs `row` in place."""
    repair(row)
    peak = np.float32(find_peaks(row, work.peaks))
    others = _likeliest(row, work, count) if named is None else np.array(named)
    token_ids = np.concatenate(([token_id], others), dtype=np.int32)
    values = row[token_ids]
    rank = int(np.count_nonzero(row >= values[0]))
    if mode.endswith("logprobs") and peak > MASKED:
        _normalise(values, peak, weigh(row, work, peak, 1.0, MASKED))
    return TokenLogprobs(token_ids, values, rank)


@kernel
def _normalise(logits: Floats, peak: np.float32, total: float) -> None:
    log_total = math.log(total)
    for index in range(len(logits)):
        logits[index] = (logits[index] - peak) - log_total


def _likeliest(row: Floats, work: Workspace, count: int) -> np.ndarray:
    """The ids of the `count` largest logits, largest first. Only those are sorted."""
    if count == 0:
        return np.empty(0, np.int32)
    count = len(row) if count < 0 else min(count, len(row))
    floor = top_k_floor(row, work, count)
    candidates = np.flatnonzero(row >= floor)
    tied = row[candidates] == floor
    above = candidates[~tied]
    above = above[np.argsort(-row[above], kind="stable")]
    return np.concatenate((above, candidates[tied][: count - len(above)]))
