"""The cases of the operations that work row by row."""

import math
import types
from typing import Any

import torch
from torch import Tensor

import fastlm
from fastlm.ops.linear import fused_linear, pack
from fastlm.options import ACTIVATIONS, NormOptions
from fastlm.validation import formulas
from fastlm.validation.trial import ALL, NATIVE, NOT_CUDA, Trial, case, restride


def check_norm(
    trial: Trial,
    *shape: int,
    center: bool,
    add: bool = False,
    affine: bool = True,
    mixed: bool = False,
    layout: str = "contiguous",
) -> None:
    """If `mixed`, the parameters and the residual are float32."""
    dtype = torch.float32 if mixed else trial.dtype
    eps = 1e-3
    x = restride(trial.normal(*shape) + 0.5, layout)
    inputs: dict[str, Tensor | None] = {
        "x": x,
        "weight": trial.normal(shape[-1], dtype=dtype) if affine else None,
    }
    if center:
        inputs["bias"] = trial.normal(shape[-1], dtype=dtype) if affine else None
    if add:
        inputs["residual"] = restride(trial.normal(*shape, dtype=dtype), layout)

    def formula(x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Any:
        if residual is None:
            return formulas.norm(x, weight, bias, eps, center)
        return formulas.norm(x + residual, weight, bias, eps, center).to(x.dtype), x + residual

    operation = getattr(fastlm, ("add_" if add else "") + ("layer_norm" if center else "rms_norm"))
    trial.compare(lambda **tensors: operation(**tensors, eps=eps), formula, inputs)


def check_softmax(
    trial: Trial,
    *shape: int,
    log: bool = False,
    temperature: float | None = 1.0,
    holes: bool = False,
    layout: str = "contiguous",
) -> None:
    """`temperature=None` draws one for each row; `holes` makes a third of the logits -inf."""
    x = trial.normal(*shape, scale=3)
    hidden = trial.uniform(*shape) < (0.3 if holes else 0)
    hidden[..., -1] = False
    operation = fastlm.log_softmax if log else fastlm.softmax

    def formula(x: Tensor, per_row: Tensor | None) -> Tensor:
        divisor: Any = temperature if per_row is None else per_row.unsqueeze(-1)
        scores = (x.masked_fill(hidden, 0) / divisor).masked_fill(hidden, -math.inf)
        return formulas.softmax(scores.to(x.dtype), log).masked_fill(hidden, 0)

    def run(x: Tensor, per_row: Tensor | None) -> Tensor:
        out = operation(x, temperature=temperature or per_row)  # type: ignore[arg-type]
        # A hidden logit has to give exactly this value, and no gradient may come back through -inf.
        return out.masked_fill(hidden & (out == (-math.inf if log else 0)), 0)

    per_row = trial.uniform(*shape[:-1]) + 0.5 if temperature is None else None
    trial.compare(run, formula, {"x": restride(x.masked_fill(hidden, -math.inf), layout), "per_row": per_row})


def check_cross_entropy(
    trial: Trial, rows: int, classes: int, smoothing: float = 0.0, layout: str = "contiguous"
) -> None:
    target = _targets(trial, rows, classes)
    logits = trial.normal(rows, classes, scale=3).masked_fill((target < 0).unsqueeze(1), math.nan)
    trial.compare(
        lambda logits: fastlm.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing),
        lambda logits: formulas.cross_entropy(logits, target, smoothing),
        {"logits": restride(logits, layout)},
    )


_CHUNKS = types.SimpleNamespace(batch_chunk_size=5)


def check_linear_cross_entropy(
    trial: Trial, rows: int, features: int, classes: int, reduction: str, options: Any = None
) -> None:
    target = _targets(trial, rows, classes)

    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return fastlm.linear_cross_entropy(
            x, weight, target, linear_bias=bias, reduction=reduction, label_smoothing=0.1, options=options
        )

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        loss = formulas.cross_entropy(torch.addmm(bias, x, weight.T), target, 0.1)
        return (
            loss if reduction == "none" else loss.sum() / ((target >= 0).sum() if reduction == "mean" else 1)
        )

    x = trial.normal(rows, features).masked_fill((target < 0).unsqueeze(1), math.nan)
    weight = trial.normal(classes, features, scale=features**-0.5)
    trial.compare(run, formula, {"x": x, "weight": weight, "bias": trial.normal(classes)})


def _targets(trial: Trial, rows: int, classes: int) -> Tensor:
    target = (trial.uniform(rows) * classes).long().clamp(max=classes - 1)
    target[0] = classes - 1
    target[1::4] = -100
    return target


def check_rotary(
    trial: Trial,
    *shape: int,
    pairs: int,
    interleaved: bool = False,
    batched: bool = False,
    layout: str = "contiguous",
) -> None:
    angles = trial.uniform(shape[0] if batched else 1, shape[2], pairs) * 2 * math.pi
    cos = angles.cos()
    sin = angles.sin()
    trial.compare(
        lambda x: fastlm.rotary(x, cos.squeeze(0), sin.squeeze(0), interleaved=interleaved),
        lambda x: formulas.rotary(x, cos.unsqueeze(1), sin.unsqueeze(1), interleaved),
        {"x": restride(trial.normal(*shape), layout)},
    )


def check_gated_activation(trial: Trial, *shape: int, activation: str, layout: str = "contiguous") -> None:
    trial.compare(
        lambda gate, up: fastlm.gated_activation(gate, up, activation),
        lambda gate, up: formulas.activation(gate, activation) * up,
        {
            "gate": restride(trial.normal(*shape, scale=3), layout),
            "up": restride(trial.normal(*shape), layout),
        },
    )


def check_linear(
    trial: Trial,
    rows: int,
    features: int,
    width: int,
    *,
    bias: bool = False,
    norm: str | None = None,
    activation: str = "identity",
    gated: bool = False,
    residual: bool = False,
    mixed: bool = False,
    layout: str = "contiguous",
    packed: bool = True,
) -> None:
    """`norm` is "layer" or "rms", with float32 parameters if `mixed`. Only a plain weight gives gradients."""
    outputs = 2 * width if gated else width
    norm_dtype = torch.float32 if mixed else trial.dtype
    inputs = {
        "x": restride(trial.normal(rows, features), layout),
        "weight": restride(trial.normal(outputs, features, scale=features**-0.5), layout),
        "bias": trial.normal(outputs) if bias else None,
        "scale": trial.normal(features, dtype=norm_dtype) if norm else None,
        "shift": trial.normal(features, dtype=norm_dtype) if norm == "layer" else None,
        "residual": restride(trial.normal(rows, width), layout) if residual else None,
    }

    def run(x: Tensor, weight: Tensor, bias: Any, scale: Any, shift: Any, residual: Any) -> Tensor:
        options = NormOptions(scale, shift, 1e-5, norm == "layer") if norm else None
        laid = pack(weight, gated) if packed else weight
        return fused_linear(
            x, laid, bias, norm=options, activation=activation, gated=gated, residual=residual
        )

    def formula(x: Tensor, weight: Tensor, bias: Any, scale: Any, shift: Any, residual: Any) -> Tensor:
        y = (formulas.norm(x, scale, shift, 1e-5, norm == "layer") if norm else x) @ weight.T
        y = y if bias is None else y + bias
        y = formulas.activation(y[:, :width], activation) * (y[:, width:] if gated else 1)
        return y if residual is None else y + residual

    trial.compare(run, formula, inputs, gradients=not packed)


CASES = {
    "norm": [
        case("layer", ALL, check_norm, 2, 3, 768, center=True),
        case("rms", ALL, check_norm, 5, 576, center=False),
        case("add layer", ALL, check_norm, 3, 1032, center=True, add=True, layout="padded"),
        case("add rms", ALL, check_norm, 3, 4096, center=False, add=True),
        case("float32 residual", ALL, check_norm, 4, 2048, center=True, add=True, mixed=True),
        case("float32 weight", ALL, check_norm, 1, 8192, center=False, mixed=True, layout="negated"),
        case("no parameters", ALL, check_norm, 37, 8, center=True, affine=False, layout="every other"),
        case("16384 wide", ALL, check_norm, 2, 16384, center=True, add=True),
        case("one feature", NOT_CUDA, check_norm, 3, 1, center=True),
        case("odd width", NOT_CUDA, check_norm, 7, 333, center=False, add=True, layout="unaligned"),
        case("very wide", NOT_CUDA, check_norm, 2, 70001, center=True),
    ],
    "softmax": [
        case("plain", ALL, check_softmax, 2, 3, 1024),
        case("one logit", ALL, check_softmax, 3, 1),
        case("short rows", ALL, check_softmax, 37, 7, temperature=0.5, layout="every other"),
        case("log", ALL, check_softmax, 5, 333, log=True, temperature=2.0, layout="unaligned"),
        case("row temperatures", ALL, check_softmax, 4, 2000, temperature=None, holes=True, layout="negated"),
        case("log row temperatures", ALL, check_softmax, 4, 100, log=True, temperature=None, holes=True),
        case("vocabulary", ALL, check_softmax, 3, 50257, temperature=0.7, holes=True),
        case("262144 wide", ALL, check_softmax, 1, 262144, log=True),
    ],
    "cross_entropy": [
        case("plain", NOT_CUDA, check_cross_entropy, 6, 1000),
        case("smoothed", NOT_CUDA, check_cross_entropy, 5, 37, 0.1, "unaligned"),
        case("vocabulary", NOT_CUDA, check_cross_entropy, 3, 50257),
        case("linear mean", NOT_CUDA, check_linear_cross_entropy, 9, 32, 1000, "mean", _CHUNKS),
        case("linear in one chunk", NOT_CUDA, check_linear_cross_entropy, 9, 32, 1000, "mean"),
        case("linear unreduced", NOT_CUDA, check_linear_cross_entropy, 9, 32, 1000, "none", _CHUNKS),
    ],
    "rotary": [
        case("halves", NOT_CUDA, check_rotary, 2, 3, 9, 64, pairs=32, layout="heads inside"),
        case("interleaved", NOT_CUDA, check_rotary, 2, 2, 5, 128, pairs=64, interleaved=True, batched=True),
        case("partial", NOT_CUDA, check_rotary, 2, 2, 3, 81, pairs=10, batched=True, layout="unaligned"),
        case("one pair", NOT_CUDA, check_rotary, 1, 1, 2, 5, pairs=1, interleaved=True, layout="every other"),
    ],
    "gated_activation": [
        *(case(name, NOT_CUDA, check_gated_activation, 2, 2, 1536, activation=name) for name in ACTIVATIONS),
        case("odd width", NOT_CUDA, check_gated_activation, 3, 4099, activation="silu", layout="unaligned"),
        case("one feature", NOT_CUDA, check_gated_activation, 1, activation="gelu", layout="negated"),
    ],
    "linear": [
        case("one row", NATIVE, check_linear, 1, 576, 100),
        case("one output", NATIVE, check_linear, 2, 64, 1, bias=True),
        case("deep", NATIVE, check_linear, 3, 8192, 24, residual=True),
        case("16 rows", NATIVE, check_linear, 16, 256, 77, bias=True, residual=True, layout="padded"),
        case("rms norm", NATIVE, check_linear, 1, 2048, 48, norm="rms"),
        case("layer norm", NATIVE, check_linear, 9, 768, 40, norm="layer", bias=True, mixed=True),
        *(
            case(name, NATIVE, check_linear, 4, 128, 33, bias=True, activation=name)
            for name in ACTIVATIONS[1:]
        ),
        case("gated", NATIVE, check_linear, 1, 576, 72, norm="rms", activation="silu", gated=True),
        case(
            "every fusion",
            NATIVE,
            check_linear,
            *(11, 192, 37),
            bias=True,
            norm="layer",
            activation="gelu_tanh",
            gated=True,
            residual=True,
        ),
        case("many rows", ("cpu",), check_linear, 150, 320, 130, norm="rms", activation="silu", gated=True),
        case("odd sizes", ("cpu",), check_linear, 19, 77, 35, bias=True, residual=True, layout="unaligned"),
    ],
    "matmul": [
        case("one row", ("cpu",), check_linear, 1, 600, 70, bias=True, packed=False),
        case("odd sizes", ("cpu",), check_linear, 45, 77, 35, bias=True, layout="unaligned", packed=False),
        case("two slabs", ("cpu",), check_linear, 530, 700, 90, layout="transposed", packed=False),
    ],
}
