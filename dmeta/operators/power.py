"""A power function that the compiler can vectorise, which the C library's is not."""

import math

import numpy as np

from dmeta.jit import kernel

_FRACTION_BITS = 52
_ONE, _SQRT_HALF, _TWO_TO_52 = np.array([1.0, math.sqrt(0.5), 2.0**52]).view(np.int64).tolist()
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_LN2 = math.log(2.0)
_LOG2_SERIES = tuple(2.0 / (_LN2 * odd) for odd in (11, 9, 7, 5, 3, 1))
_EXP2_SERIES = tuple(_LN2**k / math.factorial(k) for k in range(8, -1, -1))


@kernel(fastmath={"contract"}, forceinline=True)
def power(base: float, exponent: float) -> float:
    """Raise `base`, from 0 to infinity, to `exponent`, to about eight digits. It saturates at 2^+-1000."""
    # base = 2^scale * mantissa, with the mantissa within a factor of sqrt(2) of 1.
    word = np.float64(base).view(np.int64) + (_ONE - _SQRT_HALF)
    scale = np.int64(((word >> _FRACTION_BITS) & 0xFFF) | _TWO_TO_52).view(np.float64) - (2.0**52 + 1023.0)
    mantissa = np.int64((word & ((1 << _FRACTION_BITS) - 1)) + _SQRT_HALF).view(np.float64)
    ratio, series = (mantissa - 1.0) / (mantissa + 1.0), _LOG2_SERIES[0]
    for i in range(1, len(_LOG2_SERIES)):
        series = series * (ratio * ratio) + _LOG2_SERIES[i]
    log2 = min(max(exponent * (scale + ratio * series), -1000.0), 1000.0)

    rounded = log2 + _ROUNDING_OFFSET
    fraction, series = log2 - (rounded - _ROUNDING_OFFSET), _EXP2_SERIES[0]
    for i in range(1, len(_EXP2_SERIES)):
        series = series * fraction + _EXP2_SERIES[i]
    exponent_bits = np.float64(rounded).view(np.int64) << _FRACTION_BITS
    return np.int64(np.float64(series).view(np.int64) + exponent_bits).view(np.float64)
