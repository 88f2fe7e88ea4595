"""Registers the operations as torch.ops.fastlm.*, the form in which compilers and tracers see a kernel.

Only traced calls come this way: torch's dispatcher would add microseconds to an eager one.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm import backends
from fastlm.backends.contract import Declined
from fastlm.ops import dispatch

_LIBRARY = torch.library.Library("fastlm", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    int: "SymInt",
    bool: "bool",
}
# A schema has no unions, so these take two arguments: the tensor or None, and the number or 0.
_NUMBER_OR_ROWS: dict[Any, type] = {float | Tensor: float, int | Tensor: int}


class _Signature:
    """Turns annotated arguments, named tuples among them, into a schema's flat ones and back."""

    def __init__(self, source: Any) -> None:
        self._names = []
        self._types = []
        self._numbers = []
        self._groups: list[_Signature | None] = []
        for name, parameter in inspect.signature(source).parameters.items():
            kind = parameter.annotation
            self._names.append(name)
            self._types.append(kind)
            self._numbers.append(_NUMBER_OR_ROWS.get(kind))
            self._groups.append(_Signature(kind) if hasattr(kind, "_fields") else None)

    def schema(self, mutates: Sequence[str] = (), prefix: str = "") -> Iterator[str]:
        for name, kind, number, group in zip(
            self._names, self._types, self._numbers, self._groups, strict=True
        ):
            if group:
                yield from group.schema(prefix=f"{name}_")
            elif number:
                yield f"Tensor? {prefix}{name}_rows, {_SCHEMA_TYPES[number]} {prefix}{name}"
            else:
                yield (
                    f"Tensor({name}!) {name}" if name in mutates else f"{_SCHEMA_TYPES[kind]} {prefix}{name}"
                )

    def flatten(self, values: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for value, number, group in zip(values, self._numbers, self._groups, strict=True):
            if group is not None:
                flat += group.flatten(value)
            elif number is not None:
                flat += [value, 0] if isinstance(value, Tensor) else [None, value]
            else:
                flat.append(value)
        return flat

    def gather(self, flat: Iterator[Any]) -> list[Any]:
        values = []
        for kind, number, group in zip(self._types, self._numbers, self._groups, strict=True):
            if group:
                values.append(kind(*group.gather(flat)))
            elif number:
                rows, value = next(flat), next(flat)
                values.append(value if rows is None else rows)
            else:
                values.append(next(flat))
        return values


def define(
    name: str,
    blank: Callable[..., Any],
    body: Callable[..., Any],
    differentiate: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
) -> Callable[..., Any]:
    """Registers an operation, and returns a function that calls it. All take the same arguments.

    Args:
        blank: allocates results with the strides of the real ones. Its annotations give the schema.
        body: computes them, from tensors of any strides.
        differentiate: runs the operation's autograd Function, if an input needs a gradient.
    """
    signature = _Signature(blank)
    results = inspect.signature(blank).return_annotation
    count = len(typing.get_args(results))
    # A tuple of one has to be a list, since a schema's single result is no tuple.
    returns = "Tensor[]" if count == 1 else ", ".join(["Tensor"] * max(count, 1))
    schema = f"({', '.join(signature.schema(mutates))}) -> ({returns})"
    torch.library.define(
        f"fastlm::{name}",
        schema,
        lib=_LIBRARY,
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    operator = getattr(torch.ops.fastlm, name).default

    def with_autograd(*flat: Any) -> Any:
        if differentiate and torch.is_grad_enabled() and torch._C._any_requires_grad(*flat):
            return differentiate(*signature.gather(iter(flat)))
        with torch._C._AutoDispatchBelowAutograd(), torch.no_grad():
            return operator(*flat)

    _LIBRARY.impl(name, lambda *flat: body(*signature.gather(iter(flat))), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, with_autograd, "Autograd")
    _LIBRARY._register_fake(name, lambda *flat: blank(*signature.gather(iter(flat))))
    return lambda *arguments: operator(*signature.flatten(arguments))


def define_backward(
    name: str, blank: Callable[..., Any], fill: Callable[..., None], by_reference: Callable[..., Any]
) -> Callable[..., Any]:
    """A backward pass, as a function of its kernel (None after a traced forward pass) and its arguments.

    Args:
        name: that of the kernel.
        blank: allocates the tuple of gradients, with None for those that are not needed. Its parameters
            for the incoming ones have "grad" in their names.
        fill: gets the kernel and that tuple before the arguments.
        by_reference: the same gradients in plain PyTorch, which can be differentiated again.
    """

    def body(*arguments: Any) -> Any:
        grads = blank(*arguments)
        try:
            if kernel := backends.find(name, arguments[0]):
                fill(kernel, grads, *arguments)
                return grads
        except Declined:  # as the forward kernel did
            pass
        with _with_autograd():
            found = by_reference(*map(_as_leaf, arguments))
        for grad, value in zip(grads, found, strict=True):
            if grad is not None:
                grad.zero_() if value is None else grad.copy_(value)
        return grads

    registered = define(name, blank, body)
    incoming = [place for place, each in enumerate(inspect.signature(blank).parameters) if "grad" in each]

    def backward(kernel: dispatch.Kernel | None, *arguments: Any) -> Any:
        way = dispatch.backward_route(*[arguments[place] for place in incoming])
        if way == dispatch.REFERENCE:
            return by_reference(*arguments)
        if kernel is None or way == dispatch.TRACED:
            return registered(*arguments)
        grads = blank(*arguments)
        fill(kernel, grads, *arguments)
        return grads

    return backward


def _with_autograd() -> Any:
    """An operator's body runs with autograd switched off, below the reach of torch.enable_grad."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    excluded = excluded.remove(keys.AutogradFunctionality).remove(keys.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def _as_leaf(argument: Any) -> Any:
    """Inside a compiled graph, tensors no longer say that they need a gradient."""
    if isinstance(argument, Tensor):
        return argument.detach().requires_grad_(argument.is_floating_point())
    return type(argument)(*map(_as_leaf, argument)) if isinstance(argument, tuple) else argument
