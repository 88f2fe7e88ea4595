"""Sampling with temperature, top-k, top-p and min-p."""

import torch
from torch import Tensor

from fastlm.backends import launch
from fastlm.ops import checks, dispatch, library
from fastlm.ops.layout import contiguous, flat, unit_stride
from fastlm.options import SamplingOptions
from fastlm.reference import sampling as reference

# The kernels sum masses in 64-bit fixed point, which has room for this many.
_WIDEST_KERNEL_ROW = 1 << 22
_TOP_K = checks.Range("at least 1", lambda value: value >= 1)
_TOP_P = checks.Range("a number in (0, 1]", lambda value: (value > 0) & (value <= 1))


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
) -> Tensor:
    """Draws one token from each row of `logits` [..., V], by the distribution of `sampling_probs`.

    Returns int64 [...]. Every option is a number or a tensor [...] with a value for each row. A `seed` needs
    an `offset`, the step number. With a seed for each row, a row's token does not depend on the other rows;
    with one seed, rows draw independently; with none, torch.manual_seed governs.

    A row with NaN, +inf or only -inf raises on the CPU. On a GPU, which cannot wait, it gives -1.

    Example:
        tokens = fastlm.sample(torch.randn(4, 50257), temperature=0.8, top_p=0.9, seed=7, offset=0)
    """
    filters = _filters(logits, temperature, top_k, top_p, min_p)
    matrix = logits if logits.ndim == 2 else flat(logits)
    if seed is None:
        options = SamplingOptions(*filters, random_seeds(matrix.shape[0], logits.device), 0)
    elif offset is None:
        raise ValueError("offset is None; a seed needs one (the step number), or each step would draw alike")
    else:
        if isinstance(seed, Tensor) and seed.shape != logits.shape[:-1]:
            # Broadcasting a seed would give every row the same random number.
            raise checks.shape_error(
                "seed", seed, f"one seed for each row, {list(logits.shape[:-1])}, or an int"
            )
        options = SamplingOptions(*filters, _bits("seed", seed, logits), _bits("offset", offset, logits))
    tokens = sample_unchecked(matrix, options)
    if dispatch.can_read(tokens) and -1 in (drawn := tokens.tolist()):
        raise _bad_row(drawn.index(-1))
    return tokens if logits.ndim == 2 else tokens.view(logits.shape[:-1])


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """The distribution that `sample` draws from: float32 [..., V], or float64 for float64 logits.

    Temperature comes first, then top-k (exactly k tokens), then top-p on what is left (the smallest set whose
    mass is at least p), then min-p. Ties go to the lower id, and temperature 0 is argmax. Where `sample`
    gives -1, the row is NaN.

    Example:
        fastlm.sampling_probs(torch.zeros(4), top_p=0.5)  # [0.5, 0.5, 0, 0]
    """
    options = SamplingOptions(*_filters(logits, temperature, top_k, top_p, min_p))
    matrix = flat(logits)
    way = dispatch.route(logits, *options)
    if way == dispatch.TRACED and dispatch.need_gradient(logits):
        way = dispatch.REFERENCE
    probs = _registered_probs(matrix, options) if way == dispatch.TRACED else _probs(matrix, options, way)
    if dispatch.can_read(probs) and True in (bad := probs[:, 0].isnan().tolist()):
        raise _bad_row(bad.index(True))
    return probs if logits.ndim == 2 else probs.view_as(logits)


def sample_unchecked(logits: Tensor, options: SamplingOptions) -> Tensor:
    """`sample` for logits [rows,V], with no check and no wait for the host: a bad row gives -1."""
    way = dispatch.route(logits, *options)
    return _registered_sample(logits, options) if way == dispatch.TRACED else _sample(logits, options, way)


def _blank_tokens(logits: Tensor, options: SamplingOptions) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int64)


def _sample(logits: Tensor, options: SamplingOptions, way: int = dispatch.DIRECT) -> Tensor:
    tokens = _blank_tokens(logits, options)
    if _launch("sample", way != dispatch.REFERENCE, logits, tokens, options):
        return tokens
    return reference.sample(logits, options)


def _blank_probs(logits: Tensor, options: SamplingOptions) -> Tensor:
    return torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)


def _probs(logits: Tensor, options: SamplingOptions, way: int = dispatch.DIRECT) -> Tensor:
    probs = _blank_probs(logits, options)
    if _launch("sampling_probs", way == dispatch.DIRECT, logits, probs, options):
        return probs
    return reference.sampling_probs(logits, options).contiguous()


_registered_sample = library.define("sample", _blank_tokens, _sample)
_registered_probs = library.define("sampling_probs", _blank_probs, _probs, reference.sampling_probs)


def random_seeds(count: int, device: torch.device) -> Tensor:
    """Drawn on the device by torch's generator, so a replayed CUDA graph gets fresh ones."""
    return torch.randint(1 << 62, (count,), device=device)


def _launch(kernel: str, plain: bool, logits: Tensor, result: Tensor, options: SamplingOptions) -> bool:
    if not logits.numel():
        return False
    if plain and logits.shape[1] <= _WIDEST_KERNEL_ROW:
        return launch(kernel, unit_stride(logits), result, options)
    dispatch.leave_kernels(
        kernel, "it needs a gradient, is transformed or has more than 2**22 logits in a row"
    )
    return False


def _bad_row(row: int) -> ValueError:
    return ValueError(f"row {row} of logits holds NaN, +inf or only -inf; expected a finite largest logit")


def _filters(
    logits: Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor | None,
    top_p: float | Tensor,
    min_p: float | Tensor,
) -> tuple[float | Tensor, int | Tensor, float | Tensor, float | Tensor]:
    vocabulary = checks.check_rows("logits", logits)
    if not vocabulary:
        raise checks.shape_error("logits", logits, "at least one logit in each row")
    if top_k is None:
        top_k = vocabulary
    elif isinstance(top_k, Tensor):
        top_k = _rows("top_k", top_k, logits, torch.int64)
        checks.check_values("top_k", top_k, _TOP_K)
    else:
        top_k = min(checks.integer("top_k", top_k, 1), vocabulary)
    return (
        _real("temperature", temperature, logits, checks.NOT_NEGATIVE),
        top_k,
        _real("top_p", top_p, logits, _TOP_P),
        _real("min_p", min_p, logits, checks.FRACTION),
    )


def _rows(name: str, option: Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    return contiguous(checks.per_row(name, option, logits.shape[:-1], dtype, logits.device).flatten())


def _real(name: str, option: float | Tensor, logits: Tensor, allowed: checks.Range) -> float | Tensor:
    if type(option) is float or not isinstance(option, Tensor):
        return checks.number(name, option, allowed)
    option = _rows(name, option, logits, torch.float32)
    checks.check_values(name, option, allowed)
    return option


def _bits(name: str, option: int | Tensor, logits: Tensor) -> int | Tensor:
    """Any 64 bits, signed or unsigned, as signed."""
    if isinstance(option, Tensor):
        return _rows(name, option, logits, torch.int64)
    option = checks.integer(name, option, -(1 << 63), (1 << 64) - 1)
    return option - (1 << 64) if option >= 1 << 63 else option
