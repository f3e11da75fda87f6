"""`Lookahead`: guessed states follow the block in its pass, in the slots after its own.

The device finds the furthest right one and makes the next guesses, so the next pass need not wait
for the host. It leaves both in spare columns of the draw.
"""

from collections.abc import Iterator

from jetjax.decoding.guesses import guess_order
from jetjax.decoding.speculation import Lookahead
from jetjax.engine.request import Request
from jetjax.engine.speculation.speculator import (
    Branch,
    Results,
    Row,
    Sight,
    Speculator,
    State,
    Tail,
    Tally,
)


class LookingAhead(Speculator):
    def __init__(self, request: Request, tally: Tally, method: Lookahead) -> None:
        self.order = guess_order(method.branches, request.task.num_steps)
        super().__init__(request, tally)

    def reset(self) -> None:
        super().reset()
        self.columns = range(0)  # Of the unread draw: the state reached, and then the guesses.
        self._guesses: list[int] = []  # Those that have been read, one block after another.
        self._branch_at: dict[tuple[int, ...], Branch] = {}  # By step and state.

    def wanted_guesses(self, most: int) -> int:
        request = self.request
        if most <= 0 or request.step + 2 >= request.task.num_steps or self._backoff.rests():
            return 0
        return min(most, len(self.order))

    def propose(self, most: int) -> int:
        length = self.request.block_length
        ready = len(self.columns[length:] if self.request.drawing else self._guesses)
        return min(ready, most - most % length)

    def tail(self, side: int) -> Tail | None:
        request, start, length = self.request, self.request.block_start, self.request.block_length
        if not (side or self.columns):
            return None
        sights = [
            Sight(start + index, start, first, first + length)
            for first in range(start + length, start + length + side, length)
            for index in range(length)
        ]
        if self.columns:
            return Tail([~column for column in self.columns[: length + side]], length, sights)
        mask_id = request.task.mask_id or 0
        return Tail([mask_id if token < 0 else token for token in self._guesses[:side]], 0, sights)

    def states(self, side: int) -> list[State]:
        request, length = self.request, self.request.block_length
        self._branch_at = {}
        for first, guess in zip(range(0, side, length), self.order, strict=False):
            state, step = self._guesses[first : first + length], request.step + guess.depth
            if min(state) < 0 and step < request.task.num_steps:
                self._branch_at.setdefault((step, *state), self._branch(state, step, first))
        self.branches, self._guesses = list(self._branch_at.values()), []
        self._tally.passes += bool(self.branches)
        self._tally.proposed += len(self.branches)
        return [request, *self.branches]

    def ends_block(self, results: Results) -> bool:
        if not self.columns:
            return super().ends_block(results)
        first = self.columns.start
        return min(results.rows[first : first + self.request.block_length])[0] >= 0

    def conclude(self, results: Results) -> Iterator[list[Row]]:
        request, start = self.request, self.request.block_start
        if self.columns and not self.ends_block(results):
            guessed = self.columns[request.block_length :]
            self._guesses = [int(results.rows[column][0]) for column in guessed]
        self.columns = range(0)
        yield results.of(request)
        if self.branches:
            self._backoff.record(paid=self._reached() is not None)
            while request.block_start == start and (branch := self._reached()):
                self._tally.accepted += 1
                yield results.of(branch)

    def _branch(self, state: list[int], step: int, first: int) -> Branch:
        request, mask_id = self.request, self.request.task.mask_id or 0
        masked = [
            position for position, token in enumerate(state, request.block_start) if token < 0
        ]
        branch = Branch(request, [mask_id if token < 0 else token for token in state], masked)
        branch.step, branch.offset = step, request.block_length + first
        branch.added = [token for token in state if token >= 0]
        return branch

    def _reached(self) -> Branch | None:
        request, state = self.request, self.request.block
        for position in request.masked:
            state[position - request.block_start] = -1
        return self._branch_at.get((request.step, *state))
