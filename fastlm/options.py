"""The arguments that travel together, already checked, from an operation to the reference or to a kernel.

They are named tuples because those are the cheapest to build in Python and to read in C++, which reads them
by position (csrc/common/binding.h).
"""

from typing import NamedTuple

from torch import Tensor

# A side of the window that hides nothing. Sequences are shorter, so position + OPEN fits 32 bits.
OPEN = 1 << 30

# The position in this tuple is the activation's number in C++ and in Triton.
ACTIVATIONS = ("identity", "silu", "gelu", "gelu_tanh", "relu")


class AttentionOptions(NamedTuple):
    """Everything about an attention call but q [B,H,Lq,D], k [B,Hkv,Lk,D] and v [B,Hkv,Lk,Dv].

    Query i stands at p = i + Lk - Lq and sees the keys p - left <= j <= p + right; causal is right = 0.
    The batch takes one of three layouts:
      dense   neither `query_starts` nor `key_lengths` is set.
      packed  B is 1, and sequence s owns rows query_starts[s]:query_starts[s + 1] of q, and likewise of k.
      cached  sequence b has key_lengths[b] keys. With a `page_table`, k and v are [pages,Hkv,page_size,D] and
              key j lies in page page_table[b, j // page_size]; without one, it lies in k[b, :, j].
    `mask`, `key_mask` and `bias` come only with the dense layout.
    """

    scale: float
    left: int = OPEN  # in [0, OPEN]
    right: int = OPEN
    softcap: float = 0.0  # 0 is none
    mask: Tensor | None = None  # bool, 4-D, each size 1 or that of [B,H,Lq,Lk]
    key_mask: Tensor | None = None  # bool [B,Lk]
    bias: Tensor | None = None  # q's dtype or float32, shaped like `mask`
    alibi_slopes: Tensor | None = None  # float32 [1 or sequences, H]; adds -slope * |p - j|
    sinks: Tensor | None = None  # float32 [H]; one more score in each row's denominator
    # A weight is kept, and divided by 1 - p, if word j % 4 of Philox4x32-10, with the seed as its key and
    # the counter (j // 4, i, sequence * H + head, 0), is at least floor(p * 2**32).
    dropout_p: float = 0.0  # in [0, 1)
    dropout_seed: Tensor | None = None  # int64 [1]; set when dropout_p > 0
    query_starts: Tensor | None = None  # contiguous int32 [sequences + 1]
    key_starts: Tensor | None = None
    max_queries: int = 0  # the longest packed sequence
    max_keys: int = 0
    key_lengths: Tensor | None = None  # contiguous int32 [B]
    page_table: Tensor | None = None  # contiguous int32 [B, pages a sequence]


class CacheUpdate(NamedTuple):
    """The newest keys and values of a cached layout, to be stored before attending.

    Token i belongs at position key_lengths[b] - Lq + i. A token whose position is negative is padding: it is
    not stored, and its rotated query is zero. With `cos` and `sin`, q and k are first rotated as by `rotary`.
    """

    k: Tensor  # [B,Hkv,Lq,D]
    v: Tensor  # [B,Hkv,Lq,Dv]
    cos: Tensor | None = None  # contiguous float32 [positions, D / 2]
    sin: Tensor | None = None


class NormOptions(NamedTuple):
    weight: Tensor | None  # contiguous [width], in the input's dtype or float32
    bias: Tensor | None  # likewise
    eps: float
    center: bool  # True is layer norm, False is RMS norm


class LinearOptions(NamedTuple):
    """What is fused around y = norm(x) @ weight.T + bias; the result is activation(y) + residual.

    If `gated`, the weight's first half of rows is the gate, and activation(y) is activation(gate) * up.
    norm(x) is rounded to x's dtype; the rest may stay in float32 until the result is stored.
    """

    bias: Tensor | None = None  # contiguous [weight rows], in x's dtype
    norm: NormOptions | None = None
    activation: int = 0  # an index into ACTIVATIONS
    gated: bool = False
    residual: Tensor | None = None  # shaped like the result, in x's dtype, rows contiguous


class SamplingOptions(NamedTuple):
    """Each is one number, or a contiguous tensor [rows]: float32 for a float and int64 for an int.

    A row's random number comes from Philox4x32-10 with the seed as its key and the counter (offset's low
    word, offset's high word, stream, 0). The stream is 0 with a seed for each row, and the row's index with
    one seed. From the words w, u = ((w[0] << 32 | w[1]) >> 11) / 2**53, and the token is the first whose
    cumulative kept mass exceeds u times the whole.
    """

    temperature: float | Tensor  # >= 0; 0 keeps the first largest logit alone
    top_k: int | Tensor  # >= 1; the vocabulary's size or more cuts nothing
    top_p: float | Tensor  # in (0, 1]
    min_p: float | Tensor  # in [0, 1]; keeps what is at least min_p times the largest probability
    seed: int | Tensor = 0  # signed 64 bits, read as unsigned
    offset: int | Tensor = 0
