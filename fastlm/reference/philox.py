"""Philox4x32-10 (Salmon et al., 2011), with each 32-bit word held in an int64."""

from torch import Tensor

WORD = 0xFFFFFFFF


def split(number: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high word of 64 bits."""
    return number & WORD, (number >> 32) & WORD


def philox(seed: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Four random words for each element of the arguments, which broadcast."""
    key_low, key_high = split(seed)
    for _ in range(10):
        # A product may wrap into the sign bit; its 64 bits are still those of the unsigned product.
        first_low, first_high = split(counter[0] * 0xD2511F53)
        second_low, second_high = split(counter[2] * 0xCD9E8D57)
        counter = (
            second_high ^ counter[1] ^ key_low,
            second_low,
            first_high ^ counter[3] ^ key_high,
            first_low,
        )
        key_low = (key_low + 0x9E3779B9) & WORD
        key_high = (key_high + 0xBB67AE85) & WORD
    return counter
