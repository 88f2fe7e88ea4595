"""The linear layer, with the norm before it and the activation and residual after it fused where possible."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from fastlm import backends
from fastlm.ops import checks, dispatch, matmul
from fastlm.ops import norm as norms
from fastlm.ops.gated_activation import activate, gated_activation
from fastlm.ops.layout import contiguous, rows, unit_stride
from fastlm.options import LinearOptions, NormOptions

# Beyond this many rows a product is bound by arithmetic, and fusing gains nothing.
_FEW_ROWS = 16


@dataclasses.dataclass(frozen=True, slots=True)
class PackedWeight:
    """A copy of a weight, in the layout that one back end's product reads; valid in this process only."""

    data: Tensor
    shape: torch.Size  # of the plain weight, as are dtype and device
    dtype: torch.dtype
    device: torch.device
    gated: bool


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for x [..., in], weight [out, in] and bias [out] in one dtype. Returns [..., out].

    Example:
        y = fastlm.linear(torch.randn(1, 768), torch.randn(3072, 768))
    """
    if isinstance(x, Tensor) and x.is_cpu and are_plain(x, weight, bias):
        return matmul.linear(x, weight, bias)
    return fused_linear(x, weight, bias)


def are_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """A quick yes for the usual call on the CPU. Whatever it turns down gets the full checks."""
    if not (isinstance(weight, Tensor) and weight.is_cpu and weight.dtype is x.dtype in checks.FLOATING):
        return False
    shape = weight.shape
    if len(shape) != 2 or not x.ndim or x.shape[-1] != shape[1]:
        return False
    return bias is None or (
        isinstance(bias, Tensor) and bias.is_cpu and bias.dtype is x.dtype and bias.shape == shape[:1]
    )


def fused_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    norm: NormOptions | None = None,
    activation: str = "identity",
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(norm(x) @ weight.T + bias) + residual, in one kernel where there is one.

    If `gated`, the first half of the weight's rows is the gate and the second the up projection, and the
    result is half as wide. A packed weight may be half precision beside a float32 x, and gives no gradients.

    Example:
        norm = NormOptions(scale, None, 1e-6, center=False)
        hidden = fused_linear(x, gate_up, norm=norm, activation="silu", gated=True)
    """
    number = checks.activation_number(activation)
    checks.check_rows("x", x)
    if norm is not None:
        norm = norms.checked_options(x, *norm)
    # Under autocast the operands may differ in dtype, and F.linear casts them.
    casting = dispatch.any_autocast() and not isinstance(weight, PackedWeight)
    shape = _result_shape(x, weight, bias, gated, residual, casting)
    data = weight.data if isinstance(weight, PackedWeight) else weight
    if norm is None:
        way = dispatch.route(x, data, bias, residual)
    else:
        way = dispatch.route(x, data, bias, residual, norm.weight, norm.bias)

    if data is not weight:
        if way != dispatch.DIRECT:
            raise RuntimeError(
                "weight is packed, so it cannot be differentiated or traced; expected a plain tensor"
            )
        out = _launch("packed_linear", x, data, shape, bias, norm, number, gated, residual)
        if out is None:
            raise RuntimeError("weight is packed, and the back end that packed it is not in use")
        return out
    if way == dispatch.DIRECT and not casting and 0 < x.numel() <= _FEW_ROWS * x.shape[-1]:
        out = _launch("linear", x, unit_stride(data), shape, bias, norm, number, gated, residual)
        if out is not None:
            return out

    if norm is not None:
        x = norms.norm(x, None, norm)[0]
    y = matmul.linear(x, data, bias)
    width = shape[-1]
    y = gated_activation(y[..., :width], y[..., width:], activation) if gated else activate(y, number)
    return y if residual is None else y + residual


def _result_shape(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None,
    gated: bool,
    residual: Tensor | None,
    casting: bool,
) -> tuple[int, ...]:
    """Checks the operands against x."""
    *batch, features = x.shape
    device = x.device
    dtypes = checks.FLOATING if casting else (x.dtype,)
    if not isinstance(weight, PackedWeight):
        checks.check_kind("weight", weight, dtypes, device)
    elif x.dtype not in (weight.dtype, torch.float32):
        raise TypeError(
            f"x has dtype {x.dtype}; expected the packed weight's {weight.dtype} or torch.float32"
        )
    elif weight.device != device:
        raise ValueError(f"weight is on {weight.device}; expected {device}, like x")
    elif weight.gated != gated:
        raise ValueError(f"gated is {gated}; expected {weight.gated}, as when the weight was packed")
    shape = weight.shape
    if len(shape) != 2 or shape[1] != features or (gated and shape[0] % 2):
        raise ValueError(
            f"weight has shape {list(shape)}; expected [{'2 * out' if gated else 'out'}, {features}]"
        )
    if bias is not None:
        checks.check_tensor("bias", bias, (shape[0],), dtypes, device)
    result = (*batch, shape[0] // 2 if gated else shape[0])
    if residual is not None:
        checks.check_tensor("residual", residual, result, dtypes, device)
    return result


def _launch(
    kernel: str,
    x: Tensor,
    weight: Tensor,
    shape: tuple[int, ...],
    bias: Tensor | None,
    norm: NormOptions | None,
    activation: int,
    gated: bool,
    residual: Tensor | None,
) -> Tensor | None:
    """The result, or None if no back end serves."""
    out = x.new_empty(*shape)
    if 0 in shape:
        return out
    options = LinearOptions(
        None if bias is None else contiguous(bias),
        norm,
        activation,
        bool(gated),
        None if residual is None else rows(residual),
    )
    return (
        out
        if backends.launch(kernel, rows(x), weight, out if len(shape) == 2 else rows(out), options)
        else None
    )


def pack(weight: Tensor, gated: bool = False) -> PackedWeight | Tensor:
    """A copy of weight [out, in] laid out for `fused_linear`, or the tensor itself if no back end packs."""
    checks.check_kind("weight", weight, checks.FLOATING)
    if weight.ndim != 2 or (gated and weight.shape[0] % 2):
        raise checks.shape_error("weight", weight, "[2 * out, in]" if gated else "[out, in]")
    if weight.numel() and dispatch.route(weight) < dispatch.TRACED:
        for name in backends.candidates(weight):
            if pack_weight := getattr(backends.load(name), "pack_weight", None):
                data = pack_weight(weight.detach().resolve_neg(), bool(gated))
                return PackedWeight(data, weight.shape, weight.dtype, weight.device, bool(gated))
    return weight


def embedding(ids: Tensor, weight: Tensor | PackedWeight) -> Tensor:
    """The rows `ids` [...] of a plain or an ungated packed weight [V, width]: [..., width] in its dtype."""
    checks.check_kind("ids", ids, checks.INTEGER, weight.device)
    count, width = weight.shape
    if (
        dispatch.can_read(ids)
        and (listed := ids.flatten().tolist())
        and not 0 <= min(listed) <= max(listed) < count
    ):
        bad = min(listed) if min(listed) < 0 else max(listed)
        raise ValueError(f"ids holds {bad}; expected a token id in [0, {count - 1}]")
    if not isinstance(weight, PackedWeight):
        return functional.embedding(ids, weight)
    if weight.gated:
        raise ValueError("weight was packed as gated; expected an ungated one")
    out = torch.empty(ids.numel(), width, dtype=weight.dtype, device=weight.device)
    if ids.numel():
        # The packed bytes may have any dtype, so the back end is chosen by the output.
        packed_rows = backends.find("packed_rows", out)
        if packed_rows is None:
            raise RuntimeError("weight is packed, and the back end that packed it is not in use")
        packed_rows(weight.data, contiguous(ids.flatten().long()), out)
    return out if ids.ndim == 1 else out.view(*ids.shape, width)
