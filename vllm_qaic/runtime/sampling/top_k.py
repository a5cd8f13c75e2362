"""Top-k as a floor on the logits. As in vLLM, every token that ties with the k-th stays."""

import numpy as np

from vllm_qaic.runtime.sampling.kernel import MASKED, Floats, from_ordinal, kernel, to_ordinal
from vllm_qaic.runtime.sampling.softmax import Workspace, block_of


@kernel
def _kth_largest(values: Floats, k: int) -> np.float32:
    """Bisect on the value: 32 vectorised counts, whatever the order or the ties."""
    low = np.int64(to_ordinal(MASKED))
    high = np.int64(to_ordinal(-MASKED))
    while high - low > 1:
        middle = (low + high) >> 1
        bound = from_ordinal(middle)
        count = np.int32(0)
        for index in range(len(values)):
            count = np.int32(count + (values[index] >= bound))
        if count >= k:
            low = middle
        else:
            high = middle
    return from_ordinal(low)


@kernel
def top_k_floor(row: Floats, work: Workspace, k: int) -> np.float32:
    """The k-th largest logit. Needs `work.peaks`, and overwrites `work.weights`."""
    if k > len(work.peaks):
        return _kth_largest(row, k)
    # Each of the k best blocks holds a logit this large, so nothing smaller can be in the top k.
    bound = _kth_largest(work.peaks, k)
    candidates = work.weights
    count = 0
    for block in range(len(work.peaks)):
        if work.peaks[block] >= bound:
            for logit in block_of(row, block):
                candidates[count] = logit
                count += logit >= bound
    return _kth_largest(candidates[:count], k)
