"""Turns a valid call into a wrong or an extreme one. STRESS_EXAMPLES=5000 makes the search a deep one."""

import fractions
import functools
import math
import os
import re
import warnings

import hypothesis
import numpy as np
import torch
from hypothesis import strategies
from torch import Tensor
from torch.utils import _pytree as pytree

from fastlm.validation.trial import restride

searching = hypothesis.settings(
    max_examples=int(os.environ.get("STRESS_EXAMPLES", 30)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)

EXPLAINED = r"; (expected|a seed needs|the model's context is|ask for fewer)\b"
REFUSED_BY_THE_VALUE = "is ambiguous|out of meta tensor"  # an array as a flag; token ids with no values

NUMBERS = [0, 1, -1, 2, 7, 1000, 2**30, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63), 2**64, 10**400]
NUMBERS += [0.0, 0.5, -0.5, 1.0, 1 - 2**-53, 5e-324, 1e-40, 1e-30, 1e30, 3e38, 1e300, -1e300]
NUMBERS += [math.inf, -math.inf, math.nan, True, np.int8(100), np.float32(0.5), fractions.Fraction(1, 3)]
OTHERS = [None, "", "text", "\ud800", b"bytes", 1j, [], [[]], [1, 2], (None, None), {}, range(3), object()]
OTHERS += [np.ones(2), torch.ones(2), torch.tensor(1), torch.tensor(0.5), torch.ones(0)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.complex64]
DTYPES += [torch.int64, torch.int32, torch.uint8, torch.uint64, torch.bool]


def _with_element(value, position, tensor):
    changed = tensor.flatten().clone()
    changed[position] = value
    return changed.view(tensor.shape)


def _along(dimension, size, tensor):
    """The same values, cut short or repeated."""
    return tensor.index_select(dimension, torch.arange(size) % tensor.shape[dimension])


def _spread(dimension, tensor):
    return torch.stack([tensor, tensor], dimension + 1).select(dimension + 1, 0)


def _without_memory(tensor):
    """As sharded training leaves a parameter between its uses."""
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


TENSOR_CHANGES = {
    "unsqueezed": lambda tensor: tensor[None],
    "of 7 dimensions": lambda tensor: tensor.reshape(*[1] * (7 - tensor.ndim), *tensor.shape),
    "its first row": lambda tensor: tensor[0].clone(),
    "flattened": lambda tensor: tensor.flatten(),
    "reversed in memory": lambda tensor: restride(
        tensor.transpose(0, -1).contiguous(), "unaligned"
    ).transpose(0, -1),
    "on the meta device": lambda tensor: tensor.to("meta"),
    "a list": Tensor.tolist,
}
for layout in ("transposed", "negated", "unaligned", "every other"):
    TENSOR_CHANGES[layout] = functools.partial(restride, layout=layout)
for dtype in DTYPES:
    TENSOR_CHANGES[f"as {dtype}"] = functools.partial(Tensor.to, dtype=dtype)
for dimension in range(4):
    TENSOR_CHANGES[f"with gaps in dimension {dimension}"] = functools.partial(_spread, dimension)
    TENSOR_CHANGES[f"expanded along dimension {dimension}"] = lambda tensor, dimension=dimension: _along(
        dimension, 1, tensor
    ).expand_as(tensor)
    for size in (0, 1, 2, 67):
        TENSOR_CHANGES[f"{size} long in dimension {dimension}"] = functools.partial(_along, dimension, size)
for value in (0, -1, 1000, 2**31 - 1, -(2**31), 2**32 + 1, 1e-40, 3e38, math.inf, -math.inf, math.nan):
    TENSOR_CHANGES[f"ending in {value}"] = functools.partial(_with_element, value, -1)
    TENSOR_CHANGES[f"all {value}"] = functools.partial(_with_element, value, slice(None))

# An operation leaves these to torch, whose own arithmetic crashes on the last.
UNREADABLE = {
    "sparse": Tensor.to_sparse,
    "nested": lambda tensor: torch.nested.nested_tensor(list(tensor)),
    "without memory": _without_memory,
}


def _attempt(change, value):
    """A change that does not apply to this value leaves it alone."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return change(value) if isinstance(value, Tensor) else value
    except (RuntimeError, IndexError, ValueError):
        return value


def _resized(old, new, tensor):
    for dimension, size in enumerate(tensor.shape):
        tensor = _along(dimension, new, tensor) if size == old else tensor
    return tensor


def _cast(dtype, tensor):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def mutated(valid, choose, tensor_changes=TENSOR_CHANGES):
    """A copy of a call's arguments, changed as choose(label, options) decides.

    One size or the floating dtype may change in every tensor at once, which tends to keep the call valid.
    Then up to two single values change.
    """
    paths, structure = pytree.tree_flatten_with_path(pytree.tree_map_only(Tensor, Tensor.clone, valid))
    values = {pytree.keystr(path): value for path, value in paths}
    sizes = sorted({size for value in values.values() if isinstance(value, Tensor) for size in value.shape})
    shared = []
    if sizes and choose("resized", [False, True]):
        shared.append(functools.partial(_resized, choose("from", sizes), choose("to", [1, 0, 2, 33, 130])))
    if sizes and choose("cast", [False, False, True]):
        shared.append(functools.partial(_cast, choose("to", DTYPES[1:4])))
    for change in shared:
        values = {name: _attempt(change, value) for name, value in values.items()}
    for name in {choose("changing", list(values)): None for _ in range(choose("changes", [1, 1, 1, 2, 0]))}:
        if isinstance(values[name], Tensor) and choose(f"{name} stays a tensor", [True] * 7 + [False]):
            values[name] = _attempt(tensor_changes[choose(name, list(tensor_changes))], values[name])
        else:
            values[name] = choose(name, NUMBERS + OTHERS)
    return structure.unflatten(values.values())


def chooser(data):
    return lambda label, options: data.draw(strategies.sampled_from(options), label=label)


def outcome(function, *arguments, **keywords):
    """The result, or the refusal if it says what was expected. Any other exception is raised."""
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        is_explained = isinstance(error, TypeError | ValueError) and re.search(EXPLAINED, str(error))
        if is_explained or re.search(REFUSED_BY_THE_VALUE, str(error)):
            return error
        raise
