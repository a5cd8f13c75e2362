"""Top-p with no sort: a token is in the nucleus when the mass ahead of it is below the limit.

One token is ahead of another if its logit is larger, or equal with a lower id. vLLM leaves ties
to an unstable sort; this order makes a tiny p agree with greedy sampling.
"""

import numpy as np

from vllm_qaic.runtime.sampling.kernel import (
    MASKED,
    Floats,
    from_ordinal,
    kernel,
    summing_kernel,
    to_ordinal,
)
from vllm_qaic.runtime.sampling.softmax import BLOCK, Workspace, block_of


@kernel
def is_ahead(logit: np.float32, token: int, other_logit: np.float32, other_token: int) -> bool:
    """Whether a token comes before another: by a larger logit, or else by a lower id."""
    return (logit > other_logit) | ((logit == other_logit) & (token < other_token))


@summing_kernel
def mass_ahead(row: Floats, work: Workspace, logit: np.float32, token: int) -> float:
    """Narrow `work.masses` to the tokens ahead of this one, and return their total."""
    total = 0.0
    for block in range(len(work.peaks)):
        mass = np.float32(0)
        if work.peaks[block] >= logit:
            logits = block_of(row, block)
            weights = block_of(work.weights, block)
            offset = np.int32(token - block * BLOCK)
            for index in range(len(logits)):
                weight = weights[index]
                ahead = is_ahead(logits[index], np.int32(index), logit, offset)
                mass += weight if ahead else np.float32(0)
        work.masses[block] = mass
        total += float(mass)
    return total


@kernel
def mask_outside_nucleus(row: Floats, work: Workspace, floor: np.float32, limit: float) -> None:
    """Bisect for the nucleus's last token, by logit and then by id, and mask all behind it."""
    low = np.int64(to_ordinal(floor)) - 1
    high = np.int64(to_ordinal(-MASKED))
    while high - low > 1:
        middle = (low + high) >> 1
        if mass_ahead(row, work, from_ordinal(middle), np.int64(0)) < limit:
            high = middle
        else:
            low = middle
    last_logit = from_ordinal(high)

    low = np.int64(0)
    high = np.int64(len(row))
    while high - low > 1:
        middle = (low + high) >> 1
        if mass_ahead(row, work, last_logit, middle) < limit:
            low = middle
        else:
            high = middle
    for token in range(len(row)):
        if not is_ahead(row[token], token, last_logit, high):
            row[token] = MASKED
