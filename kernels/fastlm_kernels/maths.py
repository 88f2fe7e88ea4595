"""Float32 functions that triton.language lacks. They avoid libdevice, which the interpreter cannot run."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def tanh(x):
    """Within a few units in the last place. Near 0, where 1 - exp(-2|x|) cancels, it is the Taylor series."""
    square = x * x
    series = 62.0 / 2835.0 - square * (1382.0 / 155925.0)
    series = -17.0 / 315.0 + square * series
    series = 2.0 / 15.0 + square * series
    series = -1.0 / 3.0 + square * series
    decay = tl.exp2(tl.abs(x) * (-2.0 * LOG2_E))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.125, x + x * square * series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def invert_temperature(temperature):
    """Two factors whose product is 1 / temperature, which alone would overflow below 3e-39.

    Multiply by one and then by the other. The second is NaN if the temperature is not above 0.
    """
    boost = tl.where(temperature < 2.0**-64, 2.0**64, 1.0)
    factor = tl.div_rn(1.0, tl.minimum(temperature * boost, 2.0**126))
    return boost, tl.where(temperature > 0, factor, float("nan"))
