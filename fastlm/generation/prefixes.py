"""Finds the pages that already hold the start of a sequence."""

import bisect
import hashlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

DIGEST_BYTES = 16
TOKEN_BYTES = array("I").itemsize


class Match(NamedTuple):
    length: int  # tokens
    pages: list[int]  # the last one may hold other tokens after those that match


class PrefixIndex:
    """A page's key is a digest of all the tokens before it, and then its own tokens.

    The keys are sorted, so the page that shares the most with a wanted key is one of that key's neighbours.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._entries: list[tuple[bytes, int]] = []
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def add(self, tokens: list[int], pages: list[int]) -> None:
        for key, page in zip(self._keys_of(tokens), pages, strict=False):
            if self._keys.get(page) != key:
                self.remove(page)
                self._keys[page] = key
                bisect.insort(self._entries, (key, page))

    def remove(self, page: int) -> None:
        if key := self._keys.pop(page, None):
            del self._entries[bisect.bisect_left(self._entries, (key, page))]

    def find(self, tokens: list[int]) -> Match:
        length, pages = 0, []
        for key in self._keys_of(tokens):
            place = bisect.bisect_left(self._entries, (key,))
            neighbours = self._entries[max(0, place - 1) : place + 1]
            shared, page = max(((_shared(key, other), page) for other, page in neighbours), default=(0, 0))
            if shared > 0:
                length += shared
                pages.append(page)
            if shared < self._page_size:
                break
        return Match(length, pages)

    def _keys_of(self, tokens: list[int]) -> Iterator[bytes]:
        before = hashlib.blake2b(digest_size=DIGEST_BYTES)
        for start in range(0, len(tokens), self._page_size):
            own = array("I", tokens[start : start + self._page_size]).tobytes()
            yield before.digest() + own
            before.update(own)


def _shared(key: bytes, other: bytes) -> int:
    """The tokens that two pages start with, or less than 0 if they follow different ones."""
    size = min(len(key), len(other))
    differing = int.from_bytes(key[:size]) ^ int.from_bytes(other[:size])
    return (size - (differing.bit_length() + 7) // 8 - DIGEST_BYTES) // TOKEN_BYTES
