"""A step's masked positions, packed for the draw and the reveal. Plain NumPy."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jetjax.decoding import noise
from jetjax.decoding.reveal import BlockState
from jetjax.engine.limits import DRAW_ROWS, Limits
from jetjax.engine.request import Request
from jetjax.engine.step import BlockBatch, Penalties, RowBatch
from pallas_kernels.remask import RowSettings

type RowIndices = Int[np.ndarray, "rows"]  # A bucket for each replica, padded with -1.
type _Blocks = tuple[BlockState, tuple[Any, ...]]  # Unpadded, with their samplers' leaves.


class Group(NamedTuple):
    """Blocks that are revealed by one program."""

    blocks: BlockBatch
    sampler_structure: Any
    logit_rows: RowIndices | None  # One for each position, if the sampler needs logits.


class Rows:
    """A step's masked positions, request by request: one row of logits each.

    Requests come in order of replica. `origins` turns a position of each into an index among its
    replica's tokens.
    """

    def __init__(
        self, requests: list[Request], origins: dict[Request, int], limits: Limits
    ) -> None:
        self._limits, self.requests = limits, requests
        positions = [position for request in requests for position in request.masked]
        counts = self._each(lambda request: len(request.masked), np.int32)
        self.count = len(positions)
        self.first_row = dict(zip(requests, (counts.cumsum() - counts).tolist(), strict=True))
        self._owner = np.repeat(np.arange(len(self.requests)), counts)
        self._position = np.array(positions, np.int32)
        shifts = self._each(lambda request: origins[request] - request.policy.shift, np.int32)
        self._source = self._position + shifts[self._owner]
        self._replicas = self._each(lambda request: request.replica, np.int32)
        self._streams = self._each(lambda request: request.stream, np.uint64)
        self._steps = self._each(lambda request: request.step, np.int32)
        self._temperatures = self._each(lambda request: request.task.config.temperature, np.float32)
        # A request short of `min_tokens` may not draw a stop id yet. Mask 0 bans nothing more.
        early = (r.task.stop_ids for r in self.requests if _earliest_stop(r) > r.block_start)
        self.bans = (frozenset[int](), *sorted(set(early), key=sorted))
        self.penalised = any(r.task.config.repetition_penalty != 1 for r in requests)
        self._settings = self._row_settings()

    def chunks(self) -> Iterator[RowIndices]:
        """The rows of each draw."""
        parts = self._in_parts(self._replicas[self._owner], DRAW_ROWS, self._limits.bucket)
        return (np.where(real, rows, -1) for rows, real in parts)

    def batch(self, rows: RowIndices) -> RowBatch:
        source: Any = self._source[rows]
        row: Any = rows.astype(np.int32)
        return RowBatch(source, row, RowSettings(*(column[rows] for column in self._settings)))

    def penalties(self, rows: RowIndices, vocab_size: int) -> Penalties:
        strength = self._each(lambda request: request.task.config.repetition_penalty, np.float32)
        owners, place = np.unique(self._owner[rows], return_inverse=True)
        most = min(len(rows), self._limits.max_sequences * self._limits.replicas)
        seen: Any = np.zeros((most, -(-vocab_size // 32)), "<u4")
        for words, owner in zip(seen, owners, strict=False):
            if strength[owner] != 1:
                bits = self.requests[owner].seen_tokens(vocab_size)
                words.view(np.uint8)[: len(bits)] = np.frombuffer(bits, np.uint8)
        index: Any = place.astype(np.int32)
        return Penalties(strength[owners][place], index, seen)

    def groups(self) -> Iterator[Group]:
        members_of: dict[tuple[Any, int], list[int]] = {}
        for index, request in enumerate(self.requests):
            key = (request.task.sampler.kind, request.block_length)
            members_of.setdefault(key, []).append(index)
        for ((structure, _), length), members in members_of.items():
            blocks = self._blocks(members)
            if self.requests[members[0]].task.sampler.needs_logits:
                yield from self._with_logits(blocks, self._replicas[members], structure)
            else:
                places = np.arange(self._limits.max_blocks(length))
                yield Group(_take(blocks, places, places < len(members)), structure, None)

    def _with_logits(
        self, blocks: _Blocks, replicas: Int[np.ndarray, "blocks"], structure: Any
    ) -> Iterator[Group]:
        """Each replica runs the head for its own blocks, a few at a time."""
        length, bucket = blocks[0].row.shape[1], self._limits.bucket
        at_once = max(DRAW_ROWS // length, 1)
        for places in self._in_parts(replicas, at_once, lambda n: bucket(n * length) // length):
            part = _take(blocks, *places)
            rows = np.reshape(part.state.row, (self._limits.replicas, -1))
            padding = ((0, 0), (0, bucket(rows.shape[1]) - rows.shape[1]))
            yield Group(part, structure, np.pad(rows, padding, constant_values=-1).ravel())

    def _in_parts(
        self, replicas: Int[np.ndarray, "items"], most: int, padded: Callable[[int], int]
    ) -> Iterator[tuple[Int[np.ndarray, "places"], Bool[np.ndarray, "places"]]]:
        """Indices of up to `most` items of each replica at a time, and which are not padding."""
        counts = np.bincount(replicas, minlength=self._limits.replicas).tolist()
        for done in range(0, max(counts), most):
            offsets, first = np.arange(done, done + padded(min(max(counts) - done, most))), 0
            indices, real = [], []
            for count in counts:
                end = min(count, done + most)
                indices.append(np.minimum(offsets, end - 1) + first)
                real.append(offsets < end)
                first += count
            yield np.concatenate(indices), np.concatenate(real)

    def _row_settings(self) -> tuple[Any, ...]:
        """The fields of `RowSettings`, for all rows."""
        owner = self._owner
        mask = np.zeros(len(owner), np.int32)
        if len(self.bans) > 1:
            index = {ban: index for index, ban in enumerate(self.bans)}
            own = self._each(lambda request: index.get(request.task.stop_ids, 0), np.int32)
            mask = own[owner] * (self._position < self._each(_earliest_stop, np.int64)[owner])
        return (
            self._temperatures[owner],
            self._each(lambda request: request.task.config.top_k, np.int32)[owner],
            self._each(lambda request: request.task.config.top_p, np.float32)[owner],
            mask,
            noise.draw_keys(self._streams[owner], self._position, self._steps[owner]),
        )

    def _blocks(self, members: list[int]) -> _Blocks:
        requests = [self.requests[index] for index in members]
        starts = np.array([request.block_start for request in requests], np.int32)
        place = np.full(len(self.requests), -1)
        place[members] = range(len(members))
        [rows] = (place[self._owner] >= 0).nonzero()
        block = place[self._owner[rows]]
        row = np.full((len(members), requests[0].block_length), -1, np.int32)
        row[block, self._position[rows] - starts[block]] = rows
        scalars = [
            (r.task.num_steps, r.block_start - r.prompt_length, r.task.confidence) for r in requests
        ]
        columns: Any = (
            np.array([r.tokens[r.block_start :] for r in requests], np.int32),
            row,
            self._steps[members],
            *np.array(scalars, np.int32).T,
            noise.sampler_keys(self._streams[members], starts, self._steps[members]),
            self._temperatures[members],
            *np.array([(r.policy.time_schedule, r.policy.first_alone) for r in requests]).T,
        )
        leaves = zip(*(request.task.sampler.leaves for request in requests), strict=True)
        return BlockState(*columns), tuple(map(np.array, leaves))

    def _each(self, value: Callable[[Request], Any], dtype: Any) -> Shaped[np.ndarray, "requests"]:
        return np.array([value(request) for request in self.requests], dtype)


def _earliest_stop(request: Request) -> int:
    """The first position at which `min_tokens` allows a stop id."""
    task = request.task
    return len(task.prompt) + task.config.min_tokens if task.config.min_tokens else 0


def _take(
    blocks: _Blocks, index: Int[np.ndarray, "places"], real: Bool[np.ndarray, "places"]
) -> BlockBatch:
    """Pads with copies, so that a sampler is never shown a block that does not exist."""
    state, leaves = ([array.take(index, 0, mode="clip") for array in part] for part in blocks)
    return BlockBatch._make((BlockState._make(state), tuple(leaves), real))
