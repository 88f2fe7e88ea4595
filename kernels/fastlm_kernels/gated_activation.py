"""activation(gate) * up, forward and backward: elementwise, a program for each tile, and bound by memory."""

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import Tile, ceil_div, on_device, tile_for
from fastlm_kernels.maths import LOG2_E
from fastlm_kernels.rows import load_float, tile_rows

# Narrow tiles waste little of a width that is no power of two.
TILES = (Tile(4, 512, 256),)

# The activations' numbers; 0 is the identity.
SILU = tl.constexpr(1)
GELU = tl.constexpr(2)
GELU_TANH = tl.constexpr(3)
RELU = tl.constexpr(4)

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """The activation and its derivative, which costs nothing if it goes unused."""
    if ACTIVATION == SILU:
        share = _sigmoid(x)
        value = x * share
        slope = share + value * (1.0 - share)
    elif ACTIVATION == GELU:
        share = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
        value = x * share
        slope = share + x * NORMAL_PEAK * tl.exp2(x * x * (-0.5 * LOG2_E))
    elif ACTIVATION == GELU_TANH:
        # (1 + tanh(u)) / 2 is sigmoid(2 u), and 2 sqrt(2 / pi) is four times NORMAL_PEAK.
        share = _sigmoid(x * (4.0 * NORMAL_PEAK) * (1.0 + x * x * GELU_CUBIC))
        value = x * share
        slope = share + value * (1.0 - share) * (4.0 * NORMAL_PEAK) * (1.0 + x * x * (3.0 * GELU_CUBIC))
    elif ACTIVATION == RELU:
        value = tl.where(x < 0, 0.0, x)
        slope = tl.where(x <= 0, 0.0, 1.0)
    else:
        value = x
        slope = 1.0
    return value, slope


@triton.jit
def _own_tile(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    row = tile_rows(tl.program_id(0) // across, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit(do_not_specialize=["rows"])
def gated_activation_kernel(
    gate, up, out, gate_stride, up_stride, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _own_tile(rows, width, ROWS, COLUMNS)
    gates = load_float(gate + row * gate_stride + column, inside)
    ups = load_float(up + row * up_stride + column, inside)
    activated, _ = _activate(gates, ACTIVATION)
    tl.store(out + row * width + column, activated * ups, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def gated_activation_backward_kernel(
    gate, up, grad_out, grad_gate, grad_up, gate_stride, up_stride, grad_stride, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _own_tile(rows, width, ROWS, COLUMNS)
    gates = load_float(gate + row * gate_stride + column, inside)
    ups = load_float(up + row * up_stride + column, inside)
    grads = load_float(grad_out + row * grad_stride + column, inside)
    activated, slope = _activate(gates, ACTIVATION)
    tl.store(grad_gate + row * width + column, grads * ups * slope, mask=inside)
    tl.store(grad_up + row * width + column, grads * activated, mask=inside)


def _launch(
    kernel: triton.JITFunction, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], activation: int
) -> None:
    rows, width = inputs[0].shape
    tile = tile_for(width, TILES)
    strides = [x.stride(0) for x in inputs]
    with on_device(inputs[0]):
        kernel[(ceil_div(rows, tile.rows) * ceil_div(width, tile.columns),)](
            *inputs,
            *outputs,
            *strides,
            rows,
            width,
            activation,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
        )


def gated_activation(gate: Tensor, up: Tensor, out: Tensor, activation: int) -> None:
    _launch(gated_activation_kernel, (gate, up), (out,), activation)


def gated_activation_backward(
    gate: Tensor, up: Tensor, grad_out: Tensor, grad_gate: Tensor, grad_up: Tensor, activation: int
) -> None:
    _launch(gated_activation_backward_kernel, (gate, up, grad_out), (grad_gate, grad_up), activation)
