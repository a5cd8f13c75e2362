"""Counter-based random numbers: a draw depends on nothing but its seed, position and number."""

import numpy as np

from vllm_qaic.runtime.sampling.kernel import kernel


def seed_key(seed: int) -> int:
    """Fold any Python int into the int64 that the kernels take."""
    return seed % 2**64 - 2**63


@kernel
def _mix(word: np.uint64) -> np.uint64:
    """One step of SplitMix64."""
    word += np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def uniform(key: int, position: int, draw: int) -> float:
    """A number in [0, 1)."""
    word = _mix(_mix(_mix(np.uint64(key)) + np.uint64(position)) + np.uint64(draw))
    return float(word >> np.uint64(11)) * 2.0**-53
