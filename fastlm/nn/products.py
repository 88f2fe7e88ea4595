"""Where torch's product beats fastlm's on the CPU.

Only the drop-ins switch. `fastlm.linear` does not, so that a row's bits never depend on the rows beside it.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastlm import backends
from fastlm.ops.dispatch import any_autocast
from fastlm.ops.matmul import FEW_WITH_GRADIENTS
from fastlm.reference.precision import autocasting

# In multiply-adds: below this, the Python around our float32 product costs more than the product saves.
_FEW = 1 << 19
# A larger weight is usually read from memory, where ours wins even on one row.
_CACHED_WEIGHT = 1 << 16
# With a side shorter than this, most of our panels would be padding.
_SHORT_SIDE = 16
_MANY = 1 << 23
# With bfloat16 instructions, oneDNN is slow to start but ahead on this many rows. It loses again where the
# result is so large that it comes as fresh memory, for which only ours asks for huge pages.
_MANY_ROWS = 128
_FRESH_RESULT = 1 << 24
_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def torch_is_faster(x: Tensor, weight: Tensor, outputs: int) -> bool:
    if is_dynamo_compiling() or backends.forced():
        return False
    elements, weights = x.numel(), weight.numel()
    if type(elements) is not int or type(weights) is not int or not weights:
        return False
    # On strided rows of odd length, torch's bfloat16 product reads one element too many, NaN or not.
    if x.dtype is torch.bfloat16 and x.layout is torch.strided and not x.is_contiguous():
        return False
    work = elements * outputs
    if work < FEW_WITH_GRADIENTS and (weight.requires_grad or x.requires_grad) and torch.is_grad_enabled():
        return True
    dtype = torch.get_autocast_dtype("cpu") if any_autocast() and autocasting(x) else x.dtype
    if dtype is torch.float32:
        if work < _FEW and weights <= _CACHED_WEIGHT:
            return True
        return work < _MANY and (outputs < _SHORT_SIDE or weights < _SHORT_SIDE * outputs)
    if dtype is not torch.bfloat16 or not _HAS_BFLOAT16 or work < _MANY:
        return False
    rows = work // weights
    return rows >= _MANY_ROWS and rows * outputs < _FRESH_RESULT
