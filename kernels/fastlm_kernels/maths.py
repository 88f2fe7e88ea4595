"""Float32 functions that triton.language lacks. They avoid libdevice, which the interpreter cannot run."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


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
