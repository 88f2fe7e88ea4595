"""Untuned shapes, drawn from a seed: odd, tiny or large, strided or not, with backward or not.

Each draw goes through an interface in turn: the function, torch's signature, a patched module or a compiled
graph. The rival is the same call in plain PyTorch.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastlm
from fastlm.bench.case import OURS, Case, Clock, Contender, Inputs, Setting, as_tuple
from fastlm.bench.cases import rotary, sampling
from fastlm.bench.draw import Draw
from fastlm.bench.rivals import compiled
from fastlm.nn import functional

DRAWS = 8


class Corner(NamedTuple):
    name: str
    shapes: Sequence[tuple[int, ...]]  # of the floating inputs
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    differentiable: bool = True
    exact: Callable[..., Any] | None = None  # compared in place of `theirs`, which is only timed


def _once(make: Callable[..., Any]) -> Callable[..., Any]:
    """functools.cache, but one that torch.compile does not look through."""
    made: dict[Any, Any] = {}

    def get(*arguments: Any) -> Any:
        if arguments not in made:
            made[arguments] = make(*arguments)
        return made[arguments]

    return get


def _ids(draw: Draw, rows: int, classes: int) -> Callable[[], Tensor]:
    return _once(lambda: torch.randint(classes, (rows,), device=draw.setting.device))


def _integers(draw: Draw, values: list[Any]) -> Callable[[], Tensor]:
    return _once(lambda: torch.tensor(values, dtype=torch.int32, device=draw.setting.device))


def _attention(draw: Draw) -> Corner:
    size, keys, causal = draw.size(320, 4), draw.size(10_000, 2), draw.random() < 0.5
    queries = keys if causal else draw.size(10_000)
    heads = draw.size(min(32, 2e9 / (keys * queries * size)))
    batch = draw.size(min(64, 2e9 / (keys * queries * size * heads), 2e7 / ((keys + queries) * size * heads)))
    shapes = [(batch, heads, length, size) for length in (queries, keys, keys)]
    theirs = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
    if draw.random() < 0.5:
        return Corner(
            "attention" + " causal" * causal,
            shapes,
            functools.partial(fastlm.attention, causal=causal),
            theirs,
        )
    ours = functools.partial(functional.scaled_dot_product_attention, is_causal=causal)
    return Corner("F.sdpa" + " causal" * causal, shapes, ours, theirs)


def _varlen_attention(draw: Draw) -> Corner:
    """The rival takes one sequence at a time, which does no work for padding."""
    size, longest, causal = draw.size(320, 4), draw.size(6_000, 2), draw.random() < 0.5
    heads = draw.size(min(32, 4e9 / (longest * longest * size)))
    count = draw.size(min(400, 8e9 / (longest * longest * size * heads), 4e7 / (longest * size * heads)))
    lengths = [longest, *(draw.size(longest) for _ in range(count - 1))]
    starts = _integers(draw, [0, *itertools.accumulate(lengths)])

    def theirs(*packed: Tensor) -> Tensor:
        parts = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in packed), strict=True)
        outs = [F.scaled_dot_product_attention(q, k, v, is_causal=causal) for q, k, v in parts]
        return (torch.cat(outs, 2) if count > 1 else outs[0]).squeeze(0).transpose(0, 1)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        bounds: dict[str, Any] = {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return fastlm.varlen_attention(q, k, v, starts(), starts(), causal=causal, **bounds)

    name = f"varlen_attention{' causal' * causal} {count} of up to {longest}"
    return Corner(name, [(sum(lengths), heads, size)] * 3, ours, theirs)


def _paged_attention(draw: Draw) -> Corner:
    """The rival is given its keys in order, gathered outside the timing."""
    size, page_size, keys = draw.size(320, 4), draw.size(256), draw.size(40_000)
    queries, kv_heads, group = draw.choice([1, 1, draw.size(min(keys, 64))]), draw.size(16), draw.size(8)
    pages = -(-keys // page_size)
    batch = draw.size(min(64, 4e7 / (pages * page_size * kv_heads * size * queries)))
    order = draw.sample(range(batch * pages), batch * pages)
    table = _integers(draw, [order[start : start + pages] for start in range(0, len(order), pages)])
    lengths = _integers(draw, [keys] * batch)
    in_order = _once(lambda cache: cache[table()].transpose(1, 2).flatten(2, 3)[:, :, :keys].contiguous())

    @_once
    def mask() -> Tensor | None:
        ones = torch.ones(queries, keys, dtype=torch.bool, device=draw.setting.device)
        return ones.tril(keys - queries) if queries > 1 else None

    return Corner(
        f"paged_attention {keys} keys",
        [(batch, kv_heads * group, queries, size), *[(len(order), kv_heads, page_size, size)] * 2],
        lambda q, k, v: fastlm.paged_attention(q, k, v, table(), lengths()),
        lambda q, k, v: F.scaled_dot_product_attention(q, in_order(k), in_order(v), mask(), enable_gqa=True),
        False,
    )


def _norm(draw: Draw) -> Corner:
    shape = draw.rows(40_000)
    name = draw.choice(["layer_norm", "rms_norm"])

    def signed(library: Any) -> Callable[..., Tensor]:
        return lambda x, weight: getattr(library, name)(x, shape[1:], weight, eps=1e-5)

    def added(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return signed(F)(total, weight), total

    def fused(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return getattr(fastlm, f"add_{name}")(x, residual, weight, eps=1e-5)

    return draw.choice(
        [
            Corner(name, [shape, shape[1:]], functools.partial(getattr(fastlm, name), eps=1e-5), signed(F)),
            Corner(f"F.{name}", [shape, shape[1:]], signed(functional), signed(F)),
            Corner(f"add_{name}", [shape, shape[1:], shape], fused, added),
        ]
    )


def _softmax(draw: Draw) -> Corner:
    name, dim = draw.choice(["softmax", "log_softmax"]), draw.choice([-1, -1, 0])
    library, prefix = draw.choice([(fastlm, ""), (functional, "F.")])
    shape = draw.rows()
    ours, theirs = (functools.partial(getattr(each, name), dim=dim) for each in (library, F))
    return Corner(f"{prefix}{name} dim={dim}", [shape if dim else shape[::-1]], ours, theirs)


def _cross_entropy(draw: Draw) -> Corner:
    shape = draw.rows()
    target = _ids(draw, *shape)
    ours = draw.choice([fastlm.cross_entropy, functional.cross_entropy])
    return Corner(
        "cross_entropy" if ours is fastlm.cross_entropy else "F.cross_entropy",
        [shape],
        lambda x: ours(x, target(), reduction="none"),
        lambda x: F.cross_entropy(x, target(), reduction="none"),
    )


def _product(draw: Draw) -> list[tuple[int, ...]]:
    width = draw.size(10_000, 3)
    outputs = draw.size(min(200_000, 4e7 / width), 3)
    return [(draw.size(min(40_000, 4e9 / (width * outputs), 4e7 / outputs)), width), (outputs, width)]


def _linear(draw: Draw) -> Corner:
    name, ours = draw.choice([("linear", fastlm.linear), ("F.linear", functional.linear)])
    return Corner(name, _product(draw), ours, F.linear)


def _linear_cross_entropy(draw: Draw) -> Corner:
    shapes = _product(draw)
    target, scale = _ids(draw, shapes[0][0], shapes[1][0]), shapes[0][1] ** -0.5
    return Corner(
        "linear_cross_entropy",
        shapes,
        lambda x, weight: fastlm.linear_cross_entropy(x * scale, weight, target()),
        lambda x, weight: F.cross_entropy(F.linear(x * scale, weight).float(), target()),
    )


def _activation(draw: Draw) -> Corner:
    shape = draw.rows()
    return draw.choice(
        [
            Corner("gated_activation", [shape] * 2, fastlm.gated_activation, lambda x, up: F.silu(x) * up),
            Corner("F.gelu", [shape], functional.gelu, F.gelu),
            Corner("F.silu", [shape], functional.silu, F.silu),
        ]
    )


def _rotary(draw: Draw) -> Corner:
    length, pairs, heads = draw.size(20_000), draw.size(160), draw.size(32)

    @_once
    def tables(whole: bool) -> Any:
        angles = torch.arange(length * pairs, device=draw.setting.device).view(length, pairs)
        halves = angles.cos(), angles.sin()
        return [half.repeat(1, 2).to(draw.setting.dtype) for half in halves] if whole else halves

    shape = (draw.size(min(16, 1e7 / (heads * length * pairs))), heads, length, 2 * pairs)
    return Corner(
        "rotary",
        [shape],
        lambda x: fastlm.rotary(x, *tables(False)),
        lambda x: rotary.eager(x, None, tables(True)),
    )


def _sampling(draw: Draw) -> Corner:
    width = draw.size(300_000, 3)
    ours = functools.partial(fastlm.sampling_probs, temperature=sampling.TEMPERATURE, top_p=sampling.TOP_P)
    exact = functools.partial(sampling.sorted_top_p, dtype=torch.float64)  # float32 sums can move the cut
    return Corner(
        "sampling_probs", [(draw.size(2e6 / width), width)], ours, sampling.sorted_top_p, False, exact
    )


def _layer(draw: Draw) -> Corner:
    """In eval mode without gradients, the rival is torch's fused layer."""
    heads, length, backward = draw.size(16), draw.size(2_000), draw.random() < 0.5
    width = heads * draw.size(96, 8)
    batch = draw.size(min(64, 2e8 / (length * width * (width + length))))

    @_once
    def layer(patched: bool) -> nn.Module:
        if patched:
            fastlm.patch(twin := copy.deepcopy(layer(False)))
            return twin
        made = nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        return made.to(draw.setting.device, draw.setting.dtype).requires_grad_(False).train(backward)

    shapes = [(batch, length, width)]
    return Corner(
        f"patched-layer {heads} heads", shapes, lambda x: layer(True)(x), lambda x: layer(False)(x), backward
    )


_MAKERS = (
    _attention,
    _varlen_attention,
    _paged_attention,
    _norm,
    _softmax,
    _cross_entropy,
    _linear,
    _linear_cross_entropy,
    _activation,
    _rotary,
    _sampling,
    _layer,
)
# From a shape, a tensor of it that lies in memory in this way.
_LAYOUTS: dict[str, Callable[[Setting, tuple[int, ...]], Tensor]] = {
    "": lambda setting, shape: setting.randn(*shape),
    " sliced": lambda setting, shape: setting.randn(*shape[:-1], shape[-1] + 3)[..., 1:-2],
    " transposed": lambda setting, shape: setting.randn(*shape[:-2], shape[-1], shape[-2]).mT,
}


def _with_gradients(call: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs serve as their own gradients. Only the first input's is compared: torch sums the others in
    half precision."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = as_tuple(call(*leaves))
    results = [out.detach() for out in outputs]
    grads = [inputs[0] if out.shape == inputs[0].shape else out for out in results]
    return *results, torch.autograd.grad(outputs, leaves, grads)[0]


def corner_case(setting: Setting, make: Callable[[Draw], Corner], index: int) -> Case:
    draw = Draw(setting, f"{make.__name__} {index}")
    corner = make(draw)
    layout = draw.choices(list(_LAYOUTS), (4, 1, 1))[0]
    backward = corner.differentiable and (make is _layer or draw.random() < 0.4)
    is_compiled = setting.compile and index == 0
    calls = {OURS: corner.ours, "torch": corner.theirs}
    if is_compiled:
        calls[OURS] = compiled(setting, corner.ours)

    def inputs() -> Inputs:
        first, *others = corner.shapes
        scale = 0.1 if make is _linear else 1.0  # or float16 gradients would overflow
        drawn = _LAYOUTS[layout](setting, first), *(setting.randn(*shape, std=scale) for shape in others)
        corner.ours(*drawn)  # builds what it caches, which a compiler cannot trace
        return drawn

    shapes = " ".join(dict.fromkeys("x".join(map(str, shape)) for shape in corner.shapes))
    return Case(
        f"{corner.name} {shapes}{layout}{' compiled' * is_compiled}{' +backward' * backward}",
        setting.dtype,
        inputs,
        {
            name: Contender(
                functools.partial(_with_gradients, call) if backward else call,
                evidence=None if name == OURS else corner.exact,
            )
            for name, call in calls.items()
        },
        clock=Clock.WALL,
        input_sets=1,
        tolerance=None if setting.dtype == torch.float32 else 0.1,
        group=make.__name__.lstrip("_"),
    )


def corners_table(setting: Setting) -> Iterator[Case]:
    for make in _MAKERS:
        for index in range(setting.size(DRAWS, 2)):
            yield corner_case(setting, make, index)
