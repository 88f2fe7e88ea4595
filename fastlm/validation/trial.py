"""One run of a case: seeded inputs, and the comparison of an operation with its formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastlm.validation.accuracy import Mismatch, assert_accurate, poisoned_outputs

# Which back ends are meant to serve a case. One that declines it fails.
ALL = ("cpu", "triton", "cuda")
NOT_CUDA = ("cpu", "triton")
NATIVE = ("cpu", "cuda")
# "hopper" is the CUDA back end on that card, in half precision and with no gradient.
TILED = ("cpu", "triton", "hopper")

_DIFFERENTIATING = ("reference", *NOT_CUDA)


class Trial:
    def __init__(self, backend: str, device: str | torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.backend = backend
        self.device = torch.device(device)
        self.dtype = dtype
        self.generator = torch.Generator(self.device).manual_seed(seed)

    @property
    def on_hopper(self) -> bool:
        """Whether the CUDA back end has its kernel for many queries. On the CPU it is emulated, as Hopper."""
        hopper = self.device.type == "cpu" or torch.cuda.get_device_capability(self.device) == (9, 0)
        return self.backend == "cuda" and self.dtype != torch.float32 and hopper

    def normal(self, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return (values * scale).to(dtype or self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.tensor(values, dtype=dtype or self.dtype, device=self.device)

    def compare(
        self,
        operation: Callable[..., Any],
        formula: Callable[..., Any],
        inputs: dict[str, Tensor | None],
        gradients: bool = True,
    ) -> None:
        """Holds operation(**inputs) to the accuracy rule, and its gradients too if the back end has them.

        NaN in an input marks what must never reach the result: the formula gets zero there.
        """
        gradients = gradients and self.backend in _DIFFERENTIATING
        given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        copies = {name: tensor.clone() for name, tensor in given.items()}
        leaves = {name: tensor.detach().requires_grad_(gradients) for name, tensor in given.items()}
        with poisoned_outputs():
            outputs = _as_list(operation(**(inputs | leaves)))
            grads = [self.normal(*output.shape, dtype=output.dtype) for output in outputs if gradients]
            for index, grad in enumerate(grads):
                given[f"incoming gradient {index}"] = grad
                copies[f"incoming gradient {index}"] = grad.clone()
            actual = outputs + _gradients(outputs, leaves, grads)
        for name, tensor in given.items():
            if not torch.equal(tensor.nan_to_num(7), copies[name].nan_to_num(7)):
                raise Mismatch(f"{name} was written to")

        def evaluate(cast: Callable[[Tensor], Tensor]) -> list[Tensor]:
            clean = {name: cast(leaf.detach().masked_fill(leaf.isnan(), 0)) for name, leaf in leaves.items()}
            clean = {name: tensor.requires_grad_(gradients) for name, tensor in clean.items()}
            results = _as_list(formula(**(inputs | clean)))
            return [result.detach() for result in results] + _gradients(results, clean, grads)

        names = [f"output {index}" for index in range(len(outputs))]
        names += [f"the gradient of {name}" for name in leaves if gradients]
        exact = evaluate(Tensor.double)
        plain = evaluate(lambda tensor: tensor)
        for name, result, exact_result, plain_result in zip(names, actual, exact, plain, strict=True):
            if result.dtype != plain_result.dtype:
                raise Mismatch(f"{name} has dtype {result.dtype}; expected {plain_result.dtype}")
            assert_accurate(result, exact_result, plain_result, name)


def _as_list(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _gradients(outputs: list[Tensor], leaves: dict[str, Tensor], grads: list[Tensor]) -> list[Tensor]:
    if not grads:
        return []
    grads = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    return list(torch.autograd.grad(outputs, list(leaves.values()), grads, materialize_grads=True))


class Case(NamedTuple):
    name: str
    backends: tuple[str, ...]
    check: Callable[[Trial], None]


def case(
    name: str, backends: tuple[str, ...], check: Callable[..., None], *sizes: Any, **settings: Any
) -> Case:
    """A row of the table: check(trial, *sizes, **settings)."""
    return Case(name, backends, functools.partial(_with_trial_first, check, sizes, settings))


def _with_trial_first(
    check: Callable[..., None], sizes: tuple, settings: dict[str, Any], trial: Trial
) -> None:
    check(trial, *sizes, **settings)


def restride(tensor: Tensor, layout: str) -> Tensor:
    """The same values in other strides, with NaN in the gaps between them."""
    *rows, width = tensor.shape
    if layout == "contiguous":
        return tensor
    if layout == "heads inside":
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    if layout == "negated":
        return torch._neg_view(-tensor)
    room, part = {
        "padded": (width + 16, slice(8, width + 8)),  # keeps 16-byte alignment
        "unaligned": (width + 3, slice(1, width + 1)),
        "every other": (2 * width, slice(0, None, 2)),
    }[layout]
    return tensor.new_full((*rows, room), torch.nan)[..., part].copy_(tensor)
