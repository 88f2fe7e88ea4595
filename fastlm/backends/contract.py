"""The kernels that a back end may offer: each is a function of its module, with the signature given here.

The operations check arguments, allocate outputs and attach autograd; a kernel only fills outputs. Outputs are
never empty and never overlap an input. Unless said, floating tensors share one dtype (float32, bfloat16 or
float16). "Rows" means [rows, width] with a last stride of 1, any row stride and any alignment; outputs of
that kind are contiguous. A "stack" is rows, or a contiguous [..., width] of 3 or 4 dimensions that stands for
them. Other 4-D tensors have a last stride of 1 and any other strides, zero included, except `mask` and
`bias`, whose strides are all free. A forward kernel that cannot serve a call raises `Declined` before it
writes anything. A backward kernel serves every call that its forward kernel would.
"""

from typing import Any, Protocol

from torch import Tensor

from fastlm.options import AttentionOptions, CacheUpdate, LinearOptions, NormOptions, SamplingOptions


class Declined(RuntimeError):
    """This back end has no kernel for this call; the message says why."""


class Kernels(Protocol):
    DEVICE_TYPES: tuple[str, ...]

    def missing(self) -> str | None:
        """Why this back end cannot run here, or None if it can."""

    def describe(self) -> str:
        """A few words on what is active, for `fastlm info`."""

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        saved: list[Any] | None,
    ) -> None:
        """Lk may be 0. `lse` is contiguous float32 [B,H,Lq], sinks included, -inf for a row with no score.

        If `saved` is a list, the kernel appends a contiguous float32 [B,H,Lq,2], filled as its own
        `attention_backward` needs it, and then anything that this can also do without. A GPU cannot raise on
        a cached sequence whose length or page is out of range: it stays in bounds and yields NaN.
        """

    def attention_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        grads: tuple[Tensor, Tensor, Tensor, Tensor | None],
        delta: Tensor,
        options: AttentionOptions,
        saved: list[Any],
    ) -> None:
        """Dense or packed. Fills the gradients of q, k, v and bias (contiguous, in the bias's own shape).

        `delta` and `grad_lse` are like `lse`. `delta` receives sum(out * grad_out) - grad_lse, from which
        the sinks' gradient follows.
        """

    def cache_append(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        rotated_q: Tensor | None,
        update: CacheUpdate,
        options: AttentionOptions,
    ) -> None:
        """Stores `update`, skipping a token that has no slot. `rotated_q` is given when `update.cos` is."""

    def append_and_attend(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        out: Tensor,
        update: CacheUpdate,
        options: AttentionOptions,
    ) -> None:
        """`cache_append` and then `attention`, fused."""

    def norm(
        self, x: Tensor, residual: Tensor | None, out: Tensor, total: Tensor | None, options: NormOptions
    ) -> None:
        """Stacks. With a residual (x's dtype or float32), `total` = x + residual in the residual's dtype, and
        that rounded sum is what is normalised. `out` has x's dtype."""

    def norm_backward(
        self,
        total: Tensor,
        grad_out: Tensor,
        grad_total: Tensor | None,
        grad_input: Tensor,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        options: NormOptions,
    ) -> None:
        """Stacks. `total` is what was normalised; `grad_total` and `grad_input` (which includes it) have its
        dtype. The parameters' gradients are [width], each in its parameter's dtype."""

    def softmax(self, x: Tensor, out: Tensor, temperature: float | Tensor, log: bool) -> None:
        """Stacks. The temperature is above 0, perhaps by very little; as a tensor it is contiguous float32
        [rows]. A row with NaN, +inf or only -inf gives NaN, as in torch."""

    def softmax_backward(
        self, out: Tensor, grad_out: Tensor, grad_x: Tensor, temperature: float | Tensor, log: bool
    ) -> None:
        """Stacks."""

    def softmax_columns(
        self, x: Tensor, grad_out: Tensor | None, out: Tensor, temperature: float, log: bool
    ) -> None:
        """`softmax` along the middle of contiguous [blocks, length, columns], on the CPU alone. One block
        may come as a matrix. With `grad_out` it is the backward pass, from the output `x`."""

    def sample(self, logits: Tensor, tokens: Tensor, options: SamplingOptions) -> None:
        """Rows, at most 2**22 wide. `tokens` is int64 [rows]: -1 for a row with NaN, +inf or only -inf, or
        whose own options are out of range."""

    def sampling_probs(self, logits: Tensor, probs: Tensor, options: SamplingOptions) -> None:
        """The distribution that `sample` draws from, in float32 rows; NaN where it gives -1."""

    def cross_entropy(
        self, logits: Tensor, target: Tensor, loss: Tensor, stats: Tensor, ignore_index: int, smoothing: float
    ) -> None:
        """Rows, and contiguous int64 targets. `loss` is float32 [rows]: 0 if ignored, NaN if the target is
        out of range. `stats` is float32 [rows, 2], for the backward kernel."""

    def cross_entropy_backward(
        self,
        logits: Tensor,
        target: Tensor,
        stats: Tensor,
        grad_loss: Tensor,
        grad_logits: Tensor,
        ignore_index: int,
        smoothing: float,
    ) -> None:
        """`grad_loss` is contiguous float32 [rows]. Here alone, `grad_logits` may be `logits` itself."""

    def rotary(
        self, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, interleaved: bool, inverse: bool
    ) -> None:
        """x is [B,H,L,D]; cos and sin are contiguous float32 [1 or B, L, R], 2R <= D. Rotates the pairs
        (i, i + R), or (2i, 2i + 1) if interleaved, and copies the rest. `inverse` negates sin: that is the
        backward pass."""

    def gated_activation(self, gate: Tensor, up: Tensor | None, out: Tensor, activation: int) -> None:
        """Stacks: activation(gate) * up. Only the CPU back end is ever given no `up`, which stands for 1."""

    def gated_activation_backward(
        self,
        gate: Tensor,
        up: Tensor | None,
        grad_out: Tensor,
        grad_gate: Tensor,
        grad_up: Tensor | None,
        activation: int,
    ) -> None:
        """Stacks."""

    def transposed_copy(self, x: Tensor, out: Tensor) -> None:
        """out.copy_(x), for a 4-D x of any strides. It is fast if the one before the last is 1."""

    def matmul(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, adds: bool) -> None:
        """a @ b.T + bias, for a [rows, depth] and b [columns, depth] that each have one stride of 1. `out`
        has their dtype or float32, and any row stride; if `adds`, the result is added to what it holds."""

    def linear(self, x: Tensor, weight: Tensor, out: Tensor, options: LinearOptions) -> None:
        """Rows, with a plain weight [out features, in features] whose rows are contiguous."""

    def pack_weight(self, weight: Tensor, gated: bool) -> Tensor:
        """A plain weight, of any strides, in the layout that `packed_linear` reads in this process."""

    def packed_linear(self, x: Tensor, packed: Tensor, out: Tensor, options: LinearOptions) -> None:
        """`linear` on a packed weight, which may be half precision beside a float32 x."""

    def packed_rows(self, packed: Tensor, ids: Tensor, out: Tensor) -> None:
        """Rows `ids` (contiguous int64) of an ungated packed weight: the embedding tied to a packed head."""
