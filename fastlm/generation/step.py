"""One decode step of a batch, over tensors that never move, so that it can be captured and repeated."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastlm.generation.cache import PagePool
from fastlm.generation.queues import Queue
from fastlm.generation.sequence import Sequence
from fastlm.models import Transformer
from fastlm.ops.sampling import sample_unchecked
from fastlm.options import SamplingOptions

ALIGNMENT = 16  # bytes; GPU kernels are specialised for pointers aligned so

Fields = dict[str, tuple[type, tuple[int, ...]]]  # name: element type and shape


class StepShape(NamedTuple):
    batch: int
    pages: int  # the page table's width
    penalised: bool


class DecodeStep:
    """Feeds each row its newest token and samples the next, leaving all in place for the following step.

    A row with no sequence has length 0: it stores nothing in the cache and never advances.
    """

    def __init__(self, model: Transformer, pool: PagePool, queue: Queue, shape: StepShape) -> None:
        self._model = model
        self._queue = queue
        # The state is one record, so that a single copy loads it.
        counters = _counter_fields(shape.batch)
        self._counter_record = _aligned_record(counters)
        self._record = _aligned_record(counters | _other_fields(shape, self._counter_record.itemsize))
        self._state = torch.empty(self._record.itemsize, dtype=torch.uint8, device=pool.device)
        self._tokens = self._field("tokens")
        self._positions = self._field("positions")
        self._penalty = self._field("penalty")
        self._sampling = SamplingOptions(*map(self._field, SamplingOptions._fields))
        self._increments = self._field("increments")
        self._counters = self._state[: self._increments.nbytes].view(torch.int32)
        self.layout = pool.layout(self._field("page_table"), self._field("lengths"))
        self._factors = None  # each token's penalty: the row's own once it has been seen, and 1 before
        if shape.penalised:
            size = (shape.batch, model.config.vocab_size)
            self._factors = torch.empty(size, dtype=torch.float32, device=pool.device)
        self.load([])

    def load(self, sequences: list[Sequence]) -> None:
        """Puts sequence i in row i. All of its tokens but the last must be in the cache."""
        state = np.zeros(1, self._record)
        fields = {name: state[name][0] for name in self._record.names or ()}
        for name in ("top_k", "top_p", "penalty"):
            fields[name][:] = 1
        # Laid out like the counters, so that one addition advances them all.
        increments = fields["increments"].view(self._counter_record)
        for name in increments.dtype.names:
            increments[name][0, : len(sequences)] = 1
        for row, sequence in enumerate(sequences):
            request = sequence.request
            fields["tokens"][row] = sequence.tokens[-1]
            fields["lengths"][row] = len(sequence.tokens)
            fields["positions"][row] = len(sequence.tokens) - 1
            fields["offset"][row] = sequence.produced
            fields["page_table"][row, : len(sequence.pages)] = sequence.pages
            fields["temperature"][row] = request.temperature
            fields["top_k"][row] = request.top_k
            fields["top_p"][row] = request.top_p
            fields["min_p"][row] = request.min_p
            fields["seed"][row] = request.seed
            fields["penalty"][row] = request.repetition_penalty
        self._queue.upload(state.view(np.uint8), self._state)
        if self._factors is not None:
            self._load_factors(self._factors, sequences)

    def run(self) -> Tensor:
        """int64 [batch]: the next tokens, -1 where the logits were not finite."""
        model = self._model
        logits = model.head(model.hidden_states(self._tokens, self._positions, self.layout))
        if self._factors is not None:
            self._factors.scatter_(1, self._tokens[:, None], self._penalty[:, None])
            logits = torch.where(logits < 0, logits * self._factors, logits / self._factors)
        sampled = sample_unchecked(logits, self._sampling)
        # Steps already queued run before the host sees a -1, and must not look it up.
        torch.clamp(sampled, min=0, out=self._tokens)
        self._counters.add_(self._increments)
        return sampled

    def _load_factors(self, factors: Tensor, sequences: list[Sequence]) -> None:
        factors.fill_(1.0)
        if sequences:
            rows = len(sequences)
            longest = max(len(sequence.tokens) for sequence in sequences)
            seen = np.stack([np.resize(np.array(each.tokens, np.int64), longest) for each in sequences])
            factors[:rows].scatter_(
                1, self._queue.upload(seen), self._penalty[:rows, None].expand(-1, longest)
            )

    def _field(self, name: str) -> Tensor:
        assert self._record.fields is not None
        kind, offset, *_ = self._record.fields[name]
        values = self._state[offset : offset + kind.itemsize]
        return values.view(getattr(torch, kind.base.name)).view(kind.shape)


def _counter_fields(batch: int) -> Fields:
    """What grows by one each step. They stay below 2**31, so adding them as 32-bit words never carries."""
    return {
        "lengths": (np.int32, (batch,)),
        "positions": (np.int64, (batch,)),
        "offset": (np.int64, (batch,)),
    }


def _other_fields(shape: StepShape, counter_bytes: int) -> Fields:
    rows = (shape.batch,)
    return {
        "increments": (np.int32, (counter_bytes // 4,)),
        "tokens": (np.int64, rows),
        "page_table": (np.int32, (shape.batch, shape.pages)),
        "temperature": (np.float32, rows),
        "top_k": (np.int64, rows),
        "top_p": (np.float32, rows),
        "min_p": (np.float32, rows),
        "seed": (np.int64, rows),
        "penalty": (np.float32, rows),
    }


def _aligned_record(fields: Fields) -> np.dtype:
    offsets = [0]
    for kind in fields.values():
        offsets.append(offsets[-1] + -(-np.dtype(kind).itemsize // ALIGNMENT) * ALIGNMENT)
    size = offsets.pop()
    return np.dtype(
        {"names": list(fields), "formats": list(fields.values()), "offsets": offsets, "itemsize": size}
    )
