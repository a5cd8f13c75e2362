"""How the kernels are compiled, and the float32 tools that let their loops vectorise.

Numba's cache watches only a kernel's own file. After editing a kernel that other files call,
delete this package's `__pycache__`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

MASKED = np.float32(-np.inf)

kernel = njit(cache=True, nogil=True, error_model="numpy")
# A sum vectorises only if it may be reordered. Full fastmath would assume that -inf never occurs.
summing_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


def _bit_cast(source: types.Type, target: types.Type) -> tuple[object, Callable]:
    """The signature and the code generator of an intrinsic that reinterprets bits."""

    def generate(context: Any, builder: Any, signature: object, arguments: list) -> object:  # noqa: ANN401
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(source), generate


@intrinsic
def _bits_of(typing_context: object, value: types.Type) -> tuple[object, Callable]:
    return _bit_cast(types.float32, types.int32)


@intrinsic
def _float_of(typing_context: object, bits: types.Type) -> tuple[object, Callable]:
    return _bit_cast(types.int32, types.float32)


@kernel
def to_ordinal(value: np.float32) -> np.int32:
    """Number the floats in order. Integer maxima vectorise, and integers can be bisected."""
    bits = _bits_of(value)
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel
def from_ordinal(ordinal: int) -> np.float32:
    """The float that `to_ordinal` gives this number."""
    return _float_of(np.int32(ordinal ^ ((ordinal >> 31) & 0x7FFFFFFF)))


@summing_kernel
def exp2(power: np.float32) -> np.float32:
    """2 ** power for a power in [-126, 0], to about 2e-7, with no call into libm."""
    whole = np.rint(power)
    rest = power - whole
    # The Taylor series of 2 ** rest, for |rest| <= 1/2.
    series = np.float32(1.5403530e-4) * rest + np.float32(1.3333558e-3)
    series = series * rest + np.float32(9.6181291e-3)
    series = series * rest + np.float32(5.5504109e-2)
    series = series * rest + np.float32(2.4022651e-1)
    series = series * rest + np.float32(6.9314718e-1)
    series = series * rest + np.float32(1.0)
    return series * _float_of(np.int32((np.int32(whole) + 127) << 23))
