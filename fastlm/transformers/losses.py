"""transformers' language-model losses, without their float32 copy of the logits and its log-softmax."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from fastlm.nn.functional import is_ordinary
from fastlm.ops.cross_entropy import cross_entropy


def token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    **others: Any,
) -> Tensor:
    if not is_ordinary(logits, labels):
        return ForMaskedLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, **others)  # type: ignore[arg-type]
    loss = cross_entropy(
        logits.reshape(-1, vocab_size),
        labels.flatten().to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    ).float()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def next_token_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return token_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index, **others)


FUSED: dict[Callable[..., Any], Callable[..., Any]] = {
    ForCausalLMLoss: next_token_loss,
    ForMaskedLMLoss: token_loss,
}
