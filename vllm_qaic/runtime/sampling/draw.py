"""Choosing one token from one row: greedily, or by temperature, min-p, top-k and top-p."""

import math

import numpy as np

from vllm_qaic.runtime.sampling.kernel import MASKED, Floats, kernel
from vllm_qaic.runtime.sampling.seeds import uniform
from vllm_qaic.runtime.sampling.softmax import BLOCK, Workspace, find_peaks, repair, weigh
from vllm_qaic.runtime.sampling.top_k import top_k_floor
from vllm_qaic.runtime.sampling.top_p import is_ahead, mask_outside_nucleus, mass_ahead


def greedy_token(row: Floats) -> int:
    """The id of the largest logit in a row [vocabulary]. A NaN is never chosen."""
    token = row.argmax()
    # Any NaN or +inf wins the first search.
    if not math.isfinite(row[token]):
        repair(row)
        token = row.argmax()
    return int(token)


@kernel
def _token_at(
    row: Floats, work: Workspace, point: float, cut_logit: np.float32, cut_token: int
) -> int:
    """Invert the CDF of the tokens ahead of the cut: find the block, then the token in it.

    Where rounding leaves `point` past the end, each search settles on its last entry with weight.
    """
    start = 0
    rest = point
    for block, mass in enumerate(work.masses):
        if mass > 0:
            start = block * BLOCK
            rest = point
            point -= mass
            if point < 0:
                break
    chosen = start
    for token in range(start, min(start + BLOCK, len(row))):
        if work.weights[token] > 0 and is_ahead(row[token], token, cut_logit, cut_token):
            chosen = token
            rest -= work.weights[token]
            if rest < 0:
                break
    return chosen


@kernel
def random_token(
    row: Floats,
    weights: Floats,
    peaks: Floats,
    masses: Floats,
    temperature: float,
    min_p: float,
    top_k: int,
    top_p: float,
    key: int,
    position: int,
    process_row: bool,
) -> int:
    """Draw a token from a row [vocabulary].

    With `process_row`, leave in `row` the logits that it was drawn from.
    """
    # Numba dispatches on three arrays much faster than on a tuple of them.
    work = Workspace(weights, peaks, masses)
    peak = find_peaks(row, peaks)
    if peak == MASKED:
        return 0
    floor = np.float32(peak + temperature * math.log(min_p)) if min_p > 0 else MASKED
    if 0 < top_k < len(row):
        floor = max(floor, top_k_floor(row, work, top_k))
    total = weigh(row, work, peak, temperature, floor)

    draw = np.int64(0)
    token = _token_at(row, work, total * uniform(key, position, draw), floor, len(row))
    limit = top_p * total
    # A token outside the nucleus has all of the nucleus ahead of it, so drawing again from what
    # is ahead is exact. The mass shrinks by a random factor each time: about ln(1 / p) rounds.
    while top_p < 1:
        ahead = mass_ahead(row, work, row[token], token)
        if ahead < limit:
            break
        draw += 1
        token = _token_at(row, work, ahead * uniform(key, position, draw), row[token], token)

    if process_row:
        if top_p < 1:
            mask_outside_nucleus(row, work, floor, limit)
        for index in range(len(row)):
            row[index] = row[index] / np.float32(temperature) if row[index] >= floor else MASKED
    return token
