"""Attention. Shapes are batch x heads x length x head size; only visible scores count as work."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import fastlm
from fastlm.bench.case import Case, Contender, Inputs, Limit, Setting, as_small_call, with_backward
from fastlm.bench.rivals import compiled, openvino_rival

# Whether, in sequence b and head h, query i sees key j. The four are tensors that broadcast.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Backward is five products beside the forward's two.
BACKWARD_WORK = 3.5


class Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    head_size: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def scaled(self, setting: Setting) -> "Shape":
        size = setting.size
        return Shape(
            size(self.batch, 2), size(self.heads, 2), size(self.length, 32), size(self.head_size, 16)
        )

    def operations(self, visible_share: float) -> float:
        return 4 * self.batch * self.heads * self.length**2 * self.head_size * visible_share


class Pattern(NamedTuple):
    """One way of hiding keys: as a rule, for the rivals, and as the call that fastlm offers for it."""

    rule: Rule
    ours: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of q, k, v and the rule as a boolean mask


def random_lengths(setting: Setting, shape: Shape) -> Tensor:
    """From a quarter of the length to all of it, the same in every process."""
    generator = random.Random(0)
    lengths = [generator.randint(shape.length // 4, shape.length) for _ in range(shape.batch)]
    return torch.tensor(lengths, device=setting.device)


def padded(setting: Setting, shape: Shape) -> Pattern:
    lengths = random_lengths(setting, shape)
    return Pattern(
        lambda b, h, i, j: j < lengths[b],
        lambda q, k, v, mask: fastlm.attention(q, k, v, key_mask=mask[:, 0, 0]),
    )


def window(setting: Setting, shape: Shape) -> Pattern:
    """Causal, over an eighth of the length."""
    left = shape.length // 8 - 1
    return Pattern(
        lambda b, h, i, j: (j <= i) & (i - j <= left),
        lambda q, k, v, mask: fastlm.attention(q, k, v, window=(left, 0)),
    )


def boolean(setting: Setting, shape: Shape) -> Pattern:
    """A prefix language model's mask, which fastlm gets only as a boolean tensor."""
    prefixes = random_lengths(setting, shape) // 2
    return Pattern(
        lambda b, h, i, j: (j <= i) | (j < prefixes[b]),
        lambda q, k, v, mask: fastlm.attention(q, k, v, mask=mask),
    )


def packed(setting: Setting, shape: Shape) -> Pattern:
    """Each row of the batch holds four causal documents of random lengths."""
    generator = random.Random(0)
    starts = []
    for row in range(shape.batch):
        cuts = [0, *sorted(generator.sample(range(1, shape.length), 3))]
        starts += [row * shape.length + cut for cut in cuts]
    starts.append(shape.batch * shape.length)
    lengths = [end - start for start, end in itertools.pairwise(starts)]
    longest = max(lengths)
    offsets = torch.tensor(starts, dtype=torch.int32, device=setting.device)
    document = torch.repeat_interleave(torch.tensor(lengths)).view(shape.batch, -1).to(setting.device)

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out = fastlm.varlen_attention(
            q, k, v, offsets, offsets, max_seqlen_q=longest, max_seqlen_k=longest, causal=True
        )
        return out.unflatten(0, (shape.batch, -1)).transpose(1, 2)

    return Pattern(lambda b, h, i, j: (j <= i) & (document[b, i] == document[b, j]), ours)


def draw_qkv(setting: Setting, shape: Shape, *, token_major: bool = False) -> Inputs:
    if token_major:
        in_memory = (shape.batch, shape.length, shape.heads, shape.head_size)
        return tuple(setting.randn(*in_memory).transpose(1, 2) for _ in "qkv")
    return tuple(setting.randn(*shape) for _ in "qkv")


def flex_rival(
    setting: Setting, call: Callable[..., Tensor], *, backward: bool = False
) -> dict[str, Contender]:
    """`call` gets compiled FlexAttention and then the inputs. FlexAttention has no backward on the CPU."""
    if not setting.compile or setting.table == "cpu" or (backward and not setting.on_gpu):
        return {}
    return {"Flex": Contender(functools.partial(call, compiled(setting, flex_attention)))}


def masked_case(
    setting: Setting, make: Callable[[Setting, Shape], Pattern], shape: Shape, *, backward: bool = False
) -> Case:
    shape = shape.scaled(setting)
    pattern = functools.cache(lambda: make(setting, shape))

    @functools.cache
    def boolean_mask() -> Tensor:
        b = torch.arange(shape.batch, device=setting.device).view(-1, 1, 1, 1)
        position = torch.arange(shape.length, device=setting.device)
        return pattern().rule(b, b[:1], position.view(1, 1, -1, 1), position.view(1, 1, 1, -1))

    @functools.cache
    def additive_mask() -> tuple[Tensor]:
        return (torch.where(boolean_mask(), 0, -torch.inf).to(setting.dtype),)

    @functools.cache
    def block_mask() -> BlockMask:
        return create_block_mask(
            pattern().rule, shape.batch, None, shape.length, shape.length, setting.device
        )

    def flex(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, block_mask=block_mask())

    case = Case(
        f"attention {make.__name__} {shape}",
        setting.dtype,
        lambda: draw_qkv(setting, shape, token_major=make is packed),
        {
            **setting.ours(Contender(lambda q, k, v: pattern().ours(q, k, v, boolean_mask()))),
            "SDPA": Contender(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, boolean_mask())),
            **flex_rival(setting, flex, backward=backward),
            **openvino_rival(
                setting, lambda ops, *inputs: ops.scaled_dot_product_attention(*inputs), additive_mask
            ),
        },
        Limit.ARITHMETIC,
        lambda *_: shape.operations(boolean_mask().float().mean().item()),
        gigabytes=4,
    )
    return with_backward(case, leaves=3, work_factor=BACKWARD_WORK) if backward else case


def bias_case(setting: Setting, shape: Shape, *, leaves: int = 0) -> Case:
    """A bias for each head, shared by the batch. With four `leaves`, it is learned."""
    shape = shape.scaled(setting)

    def flex(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return attend(q, k, v, score_mod=lambda score, b, h, i, j: score + bias[h, i, j])

    case = Case(
        f"attention {'learned-bias' if leaves == 4 else 'bias'} {shape}",
        setting.dtype,
        lambda: (*draw_qkv(setting, shape), setting.randn(shape.heads, shape.length, shape.length)),
        {
            **setting.ours(Contender(lambda q, k, v, bias: fastlm.attention(q, k, v, bias=bias[None]))),
            "SDPA": Contender(lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias[None])),
            **flex_rival(setting, flex, backward=leaves > 0),
        },
        Limit.ARITHMETIC,
        lambda *_: shape.operations(1.0),
    )
    if leaves:
        return replace(with_backward(case, leaves=leaves, work_factor=BACKWARD_WORK), gigabytes=5)
    return case


def dense_case(setting: Setting, shape: Shape, *, causal: bool, backward: bool = False) -> Case:
    shape = shape.scaled(setting)
    sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=causal)

    @functools.cache
    def block_mask() -> BlockMask | None:
        sizes = (None, None, shape.length, shape.length, setting.device)
        return create_block_mask(lambda b, h, i, j: j <= i, *sizes) if causal else None

    if setting.table != "gpu":
        rivals = {
            "SDPA": Contender(sdpa),
            **flex_rival(
                setting, lambda attend, *qkv: attend(*qkv, block_mask=block_mask()), backward=backward
            ),
            **openvino_rival(
                setting, lambda ops, *qkv: ops.scaled_dot_product_attention(*qkv, causal=causal)
            ),
        }
    else:
        rivals = {"Flash": Contender(sdpa, lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION))}
    if setting.on_gpu:
        rivals["cuDNN"] = Contender(sdpa, lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION))
    case = Case(
        f"attention {'causal' if causal else 'unmasked'} {shape}",
        setting.dtype,
        lambda: draw_qkv(setting, shape),
        setting.ours(Contender(functools.partial(fastlm.attention, causal=causal))) | rivals,
        Limit.ARITHMETIC,
        lambda *_: shape.operations((shape.length + 1) / (2 * shape.length) if causal else 1.0),
        gigabytes=2,
    )
    return with_backward(case, leaves=3, work_factor=BACKWARD_WORK) if backward else case


def cpu_table(setting: Setting) -> Iterator[Case]:
    yield dense_case(setting, Shape(1, 12, 1024, 64), causal=True)
    yield dense_case(setting, Shape(1, 8, 1024, 128), causal=True)
    yield dense_case(setting, Shape(1, 12, 1024, 64), causal=False)
    yield masked_case(setting, padded, Shape(4, 12, 512, 64))
    yield masked_case(setting, window, Shape(1, 8, 2048, 64))
    yield masked_case(setting, packed, Shape(1, 8, 2048, 64))
    yield masked_case(setting, boolean, Shape(1, 12, 1024, 64))
    yield dense_case(setting, Shape(1, 12, 1024, 64), causal=True, backward=True)
    yield masked_case(setting, padded, Shape(4, 12, 512, 64), backward=True)
    yield bias_case(setting, Shape(2, 12, 512, 64), leaves=4)
    for backward in (False, True):  # with a single key, the gradients of q and k would be zero
        yield as_small_call(
            dense_case(setting, Shape(1, 1, 1 + backward, 64), causal=False, backward=backward)
        )


def sweep_table(setting: Setting) -> Iterator[Case]:
    makers = {
        "unmasked": functools.partial(dense_case, setting, causal=False),
        "causal": functools.partial(dense_case, setting, causal=True),
        **{make.__name__: functools.partial(masked_case, setting, make) for make in (padded, window, packed)},
    }
    groups = [(name, False) for name in makers] + [("unmasked", True), ("causal", True)]
    for (name, backward), length, size in itertools.product(groups, (128, 512, 2048, 8192), (64, 128)):
        shape = Shape(max(2048 // length, 2), (512 if length < 8192 else 128) // size, length, size)
        case = makers[name](shape, backward=backward)
        yield replace(case, group=f"attention {name}{' +backward' if backward else ''}")


def gpu_table(setting: Setting) -> Iterator[Case]:
    for make, backward in itertools.product((padded, window, packed, boolean), (False, True)):
        yield masked_case(setting, make, Shape(4, 16, 4096, 128), backward=backward)
    for leaves in (0, 3, 4):
        yield bias_case(setting, Shape(8, 16, 2048, 128), leaves=leaves)
    for causal, head_size, length in itertools.product((True, False), (64, 128), (1024, 4096, 16384)):
        # Always 16k tokens, 2,048 wide, as published figures are taken.
        shape = Shape(16384 // length, 2048 // head_size, length, head_size)
        yield dense_case(setting, shape, causal=causal)
        if length == 4096:
            yield dense_case(setting, shape, causal=causal, backward=True)
