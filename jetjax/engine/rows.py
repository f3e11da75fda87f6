"""A step's masked positions, packed for the draw and the reveal. Plain NumPy."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jetjax.decoding import noise
from jetjax.decoding.reveal import BlockState
from jetjax.engine.limits import DRAW_ROWS, Limits
from jetjax.engine.request import Request
from jetjax.engine.speculation.speculator import Branch, State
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
    """A step's masked positions, one row of logits each, for each request and each branch.

    They come in order of replica. `origins` turns a position of a request into an index among its
    replica's tokens. The frontiers of the `constrained` take the masks that follow `bans`.
    """

    def __init__(
        self,
        requests: list[State],
        origins: Mapping[Request, int],
        limits: Limits,
        constrained: Sequence[Request] = (),
    ) -> None:
        self._limits, self._states = limits, requests
        positions = [position for request in requests for position in request.masked]
        counts = self._each(lambda request: len(request.masked), np.int32)
        self.count = len(positions)
        self.first_row = dict(zip(requests, (counts.cumsum() - counts).tolist(), strict=True))
        self._owner = np.repeat(np.arange(len(self._states)), counts)
        self._position = np.array(positions, np.int32)
        shifts = self._each(lambda request: _origin(request, origins), np.int32)
        self._source = self._position + shifts[self._owner]
        self._replicas = self._each(lambda request: request.replica, np.int32)
        self._streams = self._each(lambda request: request.stream, np.uint64)
        self._steps = self._each(lambda request: request.step, np.int32)
        self._temperatures = self._each(lambda request: request.task.config.temperature, np.float32)
        # A request short of `min_tokens` may not draw a stop id yet. Mask 0 bans nothing more.
        early = (r.task.stop_ids for r in self._states if _earliest_stop(r) > r.block_start)
        self.bans = (frozenset[int](), *sorted(set(early), key=sorted))
        self.penalised = any(r.task.config.repetition_penalty != 1 for r in requests)
        self.masks = self._masks()
        for index, request in enumerate(constrained, len(self.bans)):
            if request in self.first_row:
                self.masks[self.first_row[request]] = index
        self._settings = self._row_settings()

    def first_row_of(self, replica: int) -> int:
        return self.first_row[self._states[self._replicas.searchsorted(replica)]]

    def chunks(self) -> Iterator[RowIndices]:
        """The rows of each draw."""
        limits = self._limits
        parts = in_parts(self._replicas[self._owner], limits.replicas, DRAW_ROWS, limits.bucket)
        return (np.where(real, rows, -1) for rows, real in parts)

    def batch(self, rows: RowIndices) -> RowBatch:
        source: Any = self._source[rows]
        row: Any = rows.astype(np.int32)
        return RowBatch(source, row, RowSettings(*(column[rows] for column in self._settings)))

    def penalties(self, rows: RowIndices, vocab_size: int) -> Penalties:
        strength = self._each(lambda request: request.task.config.repetition_penalty, np.float32)
        owners, place = np.unique(self._owner[rows], return_inverse=True)
        most = min(len(rows), self._limits.max_sequences * self._limits.replicas)
        most = most if len(owners) <= most else len(rows)  # With branches.
        seen: Any = np.zeros((most, -(-vocab_size // 32)), "<u4")
        for words, owner in zip(seen, owners, strict=False):
            if strength[owner] != 1:
                bits = self._states[owner].seen_tokens(vocab_size)
                words.view(np.uint8)[: len(bits)] = np.frombuffer(bits, np.uint8)
        index: Any = place.astype(np.int32)
        return Penalties(strength[owners][place], index, seen)

    def groups(self, but: Container[State]) -> Iterator[Group]:
        members_of: dict[tuple[Any, int], list[State]] = {}
        for request in self._states:
            if request not in but:
                key = (request.task.sampler.kind, request.block_length)
                members_of.setdefault(key, []).append(request)
        for ((structure, _), length), members in members_of.items():
            blocks = self.blocks(members)
            if members[0].task.sampler.needs_logits:
                replicas = np.array([member.replica for member in members])
                yield from self._with_logits(blocks, replicas, structure)
            else:
                places = np.arange(self._limits.padded_blocks(len(members), length))
                yield Group(take_blocks(blocks, places, places < len(members)), structure, None)

    def _with_logits(
        self, blocks: _Blocks, replicas: Int[np.ndarray, "blocks"], structure: Any
    ) -> Iterator[Group]:
        """Each replica runs the head for its own blocks, a few at a time."""
        length, bucket = blocks[0].row.shape[1], self._limits.bucket
        at_once, count = max(DRAW_ROWS // length, 1), self._limits.replicas
        for places in in_parts(replicas, count, at_once, lambda n: bucket(n * length) // length):
            part = take_blocks(blocks, *places)
            rows = np.reshape(part.state.row, (self._limits.replicas, -1))
            padding = ((0, 0), (0, bucket(rows.shape[1]) - rows.shape[1]))
            yield Group(part, structure, np.pad(rows, padding, constant_values=-1).ravel())

    def _masks(self) -> Int[np.ndarray, "rows"]:
        """Each row's index into `bans`."""
        if len(self.bans) == 1:
            return np.zeros(self.count, np.int32)
        index, owner = {ban: index for index, ban in enumerate(self.bans)}, self._owner
        own = self._each(lambda request: index.get(request.task.stop_ids, 0), np.int32)
        return own[owner] * (self._position < self._each(_earliest_stop, np.int64)[owner])

    def _row_settings(self) -> tuple[Any, ...]:
        """The fields of `RowSettings`, for all rows."""
        owner = self._owner
        return (
            self._temperatures[owner],
            self._each(lambda request: request.task.config.top_k, np.int32)[owner],
            self._each(lambda request: request.task.config.top_p, np.float32)[owner],
            self.masks,
            noise.draw_keys(self._streams[owner], self._position, self._steps[owner]),
        )

    def blocks(self, requests: list[State]) -> _Blocks:
        length = requests[0].block_length
        row = [-1] * (len(requests) * length)
        for first, request in zip(range(0, len(row), length), requests, strict=True):
            for index, position in enumerate(request.masked, self.first_row[request]):
                row[first + position - request.block_start] = index
        starts, steps = np.array([(r.block_start, r.step) for r in requests], np.int32).T
        scalars = [
            (r.task.num_steps, r.block_start - r.prompt_length, r.task.confidence) for r in requests
        ]
        flags = [
            (r.policy.time_schedule, r.policy.first_alone and r.untouched, bool(r.task.grammar))
            for r in requests
        ]
        columns: Any = (
            np.array([r.block for r in requests], np.int32),
            np.array(row, np.int32).reshape(-1, length),
            steps,
            *np.array(scalars, np.int32).T,
            noise.sampler_keys(np.array([r.stream for r in requests], np.uint64), starts, steps),
            np.array([r.task.config.temperature for r in requests], np.float32),
            *np.array(flags).T,
        )
        leaves = zip(*(request.task.sampler.leaves for request in requests), strict=True)
        return BlockState(*columns), tuple(map(np.array, leaves))

    def _each(self, value: Callable[[State], Any], dtype: Any) -> Shaped[np.ndarray, "requests"]:
        return np.array([value(request) for request in self._states], dtype)


def _origin(state: State, origins: Mapping[Request, int]) -> int:
    """What to add to a position, to find the token that gives its logits."""
    first = origins[state.request] + state.offset if isinstance(state, Branch) else origins[state]
    return first - state.policy.shift


def _earliest_stop(request: State) -> int:
    """The first position at which `min_tokens` allows a stop id."""
    task = request.task
    return len(task.prompt) + task.config.min_tokens if task.config.min_tokens else 0


def take_blocks(
    blocks: _Blocks, index: Int[np.ndarray, "places ..."], real: Bool[np.ndarray, "places"]
) -> BlockBatch:
    """Pads with copies, so that a sampler is never shown a block that does not exist."""
    state, leaves = ([array.take(index, 0, mode="clip") for array in part] for part in blocks)
    return BlockBatch._make((BlockState._make(state), tuple(leaves), real))


def in_parts(
    replica_of: Int[np.ndarray, "items"], replicas: int, most: int, padded: Callable[[int], int]
) -> Iterator[tuple[Int[np.ndarray, "places"], Bool[np.ndarray, "places"]]]:
    """Indices of up to `most` items of each replica at a time, and which are not padding."""
    counts = np.bincount(replica_of, minlength=replicas).tolist()
    for done in range(0, max(counts), most):
        offsets, first = np.arange(done, done + padded(min(max(counts) - done, most))), 0
        indices, real = [], []
        for count in counts:
            end = min(count, done + most)
            indices.append(np.minimum(offsets, end - 1) + first)
            real.append(offsets < end)
            first += count
        yield np.concatenate(indices), np.concatenate(real)
