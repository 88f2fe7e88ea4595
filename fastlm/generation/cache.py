"""Keys and values, kept in pages that sequences take from one pool and give back."""

import itertools
import sys
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastlm.models import Transformer
from fastlm.models.layouts import CachedLayout
from fastlm.models.positions import rotary_tables

PAGE_SIZE = 64
LARGEST_PAGE = 1 << 16  # a sequence takes a whole page, and its rotary tables, for its first token


class PagePool:
    """Storage that starts empty and grows on demand. Growing replaces the lists `keys` and `values`.

    The caller sees to it that no more than `budget` pages are ever in use.
    """

    def __init__(
        self, model: Transformer, page_size: int = PAGE_SIZE, budget_bytes: int = sys.maxsize
    ) -> None:
        config = self.config = model.config
        self.dtype = model.dtype
        self.device = model.device
        self.page_size = page_size
        self._storage = self._empty(0)
        page_bytes = 2 * config.layers * config.kv_heads * page_size * config.head_size * self.dtype.itemsize
        self.budget = budget_bytes // page_bytes
        self._positions = 0
        self._tables: tuple[Tensor | None, Tensor | None] = (None, None)
        self.reset()

    @property
    def capacity(self) -> int:
        return self._storage.shape[1]

    @property
    def pages_in_use(self) -> int:
        return self.capacity - len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def reset(self) -> None:
        """Frees every page."""
        self._free = OrderedDict.fromkeys(range(self.capacity))  # in the order that they will be taken
        self._view_layers()

    def reserve(self, page_lists: Sequence[list[int]], lengths: Sequence[int]) -> list[int]:
        """Extends each list of pages until it holds that many tokens, and returns the pages taken."""
        wanted = [
            max(0, self.pages_for(length) - len(pages))
            for pages, length in zip(page_lists, lengths, strict=True)
        ]
        shortfall = sum(wanted) - len(self._free)
        if shortfall > 0:
            self._grow(min(self.capacity + max(shortfall, self.capacity // 2), self.budget))
        taken = [self._free.popitem(last=False)[0] for _ in range(sum(wanted))]
        source = iter(taken)
        for pages, count in zip(page_lists, wanted, strict=True):
            pages.extend(itertools.islice(source, count))
        return taken

    def release(self, page: int, *, is_worth_keeping: bool = False) -> None:
        self._free[page] = None
        self._free.move_to_end(page, last=is_worth_keeping)

    def take_back(self, page: int) -> bool:
        """Takes a free page with its contents. False if it is in use."""
        return self._free.pop(page, True) is None

    def copy(self, sources: dict[int, int]) -> None:
        """Into each page, its source. One page may be both."""
        copies = {target: self._storage[:, source].clone() for target, source in sources.items()}
        for target, contents in copies.items():
            self._storage[:, target] = contents

    def layout(self, page_table: Tensor, lengths: Tensor) -> CachedLayout:
        """The model's view of the sequences in `page_table`, valid until the pool grows."""
        positions = page_table.shape[1] * self.page_size
        if positions > self._positions:
            self._tables = rotary_tables(self.config, torch.arange(2 * positions, device=self.device))
            self._positions = 2 * positions
        return CachedLayout(len(lengths), self.keys, self.values, page_table, lengths, *self._tables)

    def _empty(self, capacity: int) -> Tensor:
        config = self.config
        shape = (2 * config.layers, capacity, config.kv_heads, self.page_size, config.head_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _grow(self, capacity: int) -> None:
        storage = self._empty(capacity)
        storage[:, : self.capacity] = self._storage
        added = range(self.capacity, capacity)
        self._storage = storage
        self._view_layers()
        for page in reversed(added):
            self.release(page)

    def _view_layers(self) -> None:
        layers = list(self._storage)
        self.keys, self.values = layers[: self.config.layers], layers[self.config.layers :]


def page_table(page_lists: Sequence[list[int]]) -> np.ndarray:
    """int32 [sequences, the most pages of any], padded with 0."""
    table = np.zeros((len(page_lists), max(map(len, page_lists))), np.int32)
    for row, pages in zip(table, page_lists, strict=True):
        row[: len(pages)] = pages
    return table


class KVCache:
    """The past of one batch of sequences, for a decoding loop of your own. It grows as tokens are added.

    Example:
        cache = fastlm.KVCache(model)
        logits = model(prompt_ids, cache=cache).logits
        logits = model(logits[:, -1:].argmax(-1), cache=cache).logits
    """

    def __init__(self, model: Transformer, *, page_size: int = PAGE_SIZE) -> None:
        if not isinstance(model, Transformer):
            raise TypeError(f"model is a {type(model).__name__}; expected a fastlm.Transformer")
        if type(page_size) is not int or not 1 <= page_size <= LARGEST_PAGE:
            raise ValueError(f"page_size is {page_size!r}; expected an integer from 1 to {LARGEST_PAGE}")
        self.pool = PagePool(model, page_size)
        self.lengths: list[int] = []
        self._pages: list[list[int]] = []

    def serves(self, model: Transformer) -> bool:
        pool = self.pool
        return (pool.config, pool.dtype, pool.device) == (model.config, model.dtype, model.device)

    def extend(self, counts: list[int]) -> CachedLayout:
        """Lengthens sequence b by counts[b] tokens, and returns the arguments for `paged_attention`.

        They describe max(counts) new tokens for each sequence, of which the last are padding.
        """
        is_list = isinstance(counts, list | tuple)
        if not (is_list and all(type(count) is int and count >= 0 for count in counts) and any(counts)):
            raise ValueError(f"counts is {counts!r:.60}; expected integers of at least 0, not all of them 0")
        lengths = self.lengths or [0] * len(counts)
        if len(counts) != len(lengths):
            raise ValueError(f"the batch has {len(counts)} sequences; expected the cache's {len(lengths)}")
        extended = [length + count for length, count in zip(lengths, counts, strict=True)]
        context = self.pool.config.context
        if max(extended) > context:
            raise ValueError(f"the cache would hold {max(extended)} tokens; the model's context is {context}")
        pages = self._pages or [[] for _ in counts]
        padded = [length + max(counts) for length in lengths]
        # What outlives this call must stay writable outside inference mode.
        with torch.inference_mode(False):
            self.pool.reserve(pages, padded)
        self.lengths, self._pages = extended, pages
        table = torch.from_numpy(page_table(pages)).to(self.pool.device)
        return self.pool.layout(table, torch.tensor(padded, dtype=torch.int32, device=self.pool.device))

    def clear(self) -> None:
        """Forgets every sequence, and keeps the memory for the next batch."""
        self.pool.reset()
        self.lengths, self._pages = [], []
