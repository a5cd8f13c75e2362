"""The reference's results for a copy, and how far others are from them."""

from collections.abc import Hashable, Mapping

import numpy as np


class Expected:
    """Arrays by any key. An error is a share of their spread: the root of their mean square."""

    def __init__(self, arrays: Mapping[Hashable, np.ndarray]) -> None:
        self.arrays = arrays
        self.spread = _spread(np.concatenate([array.ravel() for array in arrays.values()]))

    def error(self, key: Hashable, actual: np.ndarray) -> float:
        """Of one result. An unrelated one gives 1.4."""
        return _spread(actual - self.arrays[key]) / self.spread


def _spread(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
