"""One decode step of a batch, over tensors that never move, so that it can be captured and repeated."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastlm
from fastlm.generation.cache import PagePool
from fastlm.generation.queues import Queue
from fastlm.generation.sequence import Sequence
from fastlm.models import Transformer
from fastlm.ops import checks
from fastlm.ops.layout import contiguous
from fastlm.ops.sampling import sample_unchecked
from fastlm.options import SamplingOptions

ALIGNMENT = 16  # bytes; GPU kernels are specialised for pointers aligned so

Fields = dict[str, tuple[type, tuple[int, ...]]]  # name: element type and shape


class StepShape(NamedTuple):
    batch: int
    width: int  # rows for each sequence: its newest token, and then its draft
    pages: int  # the page table's width
    penalised: bool

    @property
    def rows(self) -> int:
        return self.batch * self.width


class DecodeStep:
    """Feeds each row its newest token and samples the next, leaving all in place for the following step.

    A row with no sequence has length 0: it stores nothing in the cache and never advances. A step with
    drafts has to be loaded again after each run.
    """

    def __init__(self, model: Transformer, pool: PagePool, queue: Queue, shape: StepShape) -> None:
        self._model = model
        self._queue = queue
        # The state is one record, so that a single copy loads it.
        counters = _counter_fields(shape)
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
            size = (shape.rows, model.config.vocab_size)
            self._factors = torch.empty(size, dtype=torch.float32, device=pool.device)
        # Of the latest run: the model's own, and those that were sampled from.
        self._logits = self._penalised = torch.empty(0)
        self.load([], [])

    def load(self, sequences: list[Sequence], drafts: list[list[int]]) -> None:
        """All of each sequence's tokens but the last must be in the cache."""
        state = np.zeros(1, self._record)
        fields = {name: state[name][0] for name in self._record.names or ()}
        for name in ("top_k", "top_p", "penalty"):
            fields[name][:] = 1
        # Laid out like the counters, so that one addition advances them all.
        increments = fields["increments"].view(self._counter_record)
        for name in increments.dtype.names:
            increments[name][0, : len(sequences)] = 1
        for index, (sequence, draft) in enumerate(zip(sequences, drafts, strict=True)):
            request = sequence.request
            lengths = len(sequence.tokens) + np.arange(len(draft) + 1)
            rows = slice(index * len(lengths), (index + 1) * len(lengths))
            fields["lengths"][index] = lengths[-1]
            fields["page_table"][index, : len(sequence.pages)] = sequence.pages
            fields["tokens"][rows] = [sequence.tokens[-1], *draft]
            fields["positions"][rows] = lengths - 1
            fields["offset"][rows] = lengths - sequence.given
            fields["temperature"][rows] = request.temperature
            fields["top_k"][rows] = request.top_k
            fields["top_p"][rows] = request.top_p
            fields["min_p"][rows] = request.min_p
            fields["seed"][rows] = request.seed
            fields["penalty"][rows] = request.repetition_penalty
        self._queue.upload(state.view(np.uint8), self._state)
        if self._factors is not None:
            pairs = zip(sequences, drafts, strict=True)
            seen = [each.tokens + draft[:end] for each, draft in pairs for end in range(len(draft) + 1)]
            self._load_factors(self._factors, seen)

    def run(self) -> Tensor:
        """int64 [rows]: the next tokens, -1 where the logits were not finite."""
        return self.sample(self._model.hidden_states(self._tokens, self._positions, self.layout))

    def sample(self, hidden: Tensor) -> Tensor:
        """The rest of `run`, from the newest tokens' hidden states."""
        logits = self._logits = self._model.head(hidden)
        if self._factors is not None:
            self._factors.scatter_(1, self._tokens[:, None], self._penalty[:, None])
            logits = torch.where(logits < 0, logits * self._factors, logits / self._factors)
        self._penalised = logits
        sampled = sample_unchecked(logits, self._sampling)
        # Steps already queued run before the host sees a -1, and must not look it up.
        torch.clamp(sampled, min=0, out=self._tokens)
        self._counters.add_(self._increments)
        return sampled

    def logprobs(self, tokens: Tensor) -> Tensor:
        """Of a token for each row, under the model's own distribution in the latest run."""
        return -fastlm.cross_entropy(self._logits, tokens.clamp(min=0), reduction="none")

    def sample_processed(self, row: int, sequence: Sequence) -> Tensor:
        """Samples a row of the latest run again, after its sequence's logits processors."""
        ids = self._queue.upload(np.array([sequence.tokens], np.int64))
        logits = self._penalised[row : row + 1].to(torch.float32, copy=True)
        shape = logits.shape
        for processor in sequence.request.logits_processors:
            logits = processor(ids, logits)
            checks.check_tensor("a logits processor's result", logits, shape, checks.FLOATING, ids.device)
        options: Any = [self._field(name)[row : row + 1].clone() for name in SamplingOptions._fields]
        sampling = SamplingOptions(*options)
        sampling = sampling._replace(offset=sampling.offset - 1)  # the run has advanced it
        return sample_unchecked(contiguous(logits.float()), sampling)[0]

    def _load_factors(self, factors: Tensor, seen: list[list[int]]) -> None:
        factors.fill_(1.0)
        if seen:
            rows, longest = len(seen), max(map(len, seen))
            ids = np.stack([np.resize(np.array(tokens, np.int64), longest) for tokens in seen])
            factors[:rows].scatter_(
                1, self._queue.upload(ids), self._penalty[:rows, None].expand(-1, longest)
            )

    def _field(self, name: str) -> Tensor:
        assert self._record.fields is not None
        kind, offset, *_ = self._record.fields[name]
        values = self._state[offset : offset + kind.itemsize]
        return values.view(getattr(torch, kind.base.name)).view(kind.shape)


def _counter_fields(shape: StepShape) -> Fields:
    """What grows by one each step. They stay below 2**31, so adding them as 32-bit words never carries."""
    return {
        "lengths": (np.int32, (shape.batch,)),
        "positions": (np.int64, (shape.rows,)),
        "offset": (np.int64, (shape.rows,)),
    }


def _other_fields(shape: StepShape, counter_bytes: int) -> Fields:
    rows = (shape.rows,)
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
