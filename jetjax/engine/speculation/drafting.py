"""`NGram` and `Drafter`: drafted tokens follow a causal sequence in its pass.

They come without probabilities, so the rule is that of `rejection.sample` for such drafts: each
position is drawn with its ordinary noise, and a drafted token stands if it equals the draw.
"""

from collections.abc import Iterator

import numpy as np

from jetjax.decoding.ngrams import NGramIndex
from jetjax.decoding.speculation import Drafter, NGram
from jetjax.engine.request import Request
from jetjax.engine.speculation.speculator import (
    Branch,
    Results,
    Row,
    Speculator,
    State,
    Tail,
    Tally,
)


class Drafting(Speculator):
    def __init__(
        self, request: Request, tally: Tally, method: NGram | Drafter, vocab_size: int
    ) -> None:
        self._method, self._vocab_size = method, vocab_size
        super().__init__(request, tally)

    def reset(self) -> None:
        super().reset()
        self._index: NGramIndex | None = None
        self._lead: list[int] = []  # Its guess of a token that was still being drawn.
        self._tokens: list[int] = []

    def propose(self, most: int) -> int:
        request, lag = self.request, int(self.request.drawing)
        to_come = request.canvas_end - request.block_start - 1 - lag
        count = min(most, self._method.num_tokens, to_come)
        if count <= 0 or self._backoff.rests():
            return 0
        draft = self._draft(lag + count)
        self._lead, self._tokens = draft[:lag], draft[lag:]
        return len(self._tokens)

    def tail(self, side: int) -> Tail | None:
        return Tail(self._tokens) if side else None

    def states(self, side: int) -> list[State]:
        request, start = self.request, self.request.block_start
        self.branches = []
        self._tally.passes += side > 0
        self._tally.proposed += side
        if side and request.tokens[start - len(self._lead) : start] != self._lead:
            self._backoff.record(paid=False)
        else:
            for count in range(1, side + 1):
                branch = Branch(request, request.block, [start + count])
                branch.block_start, branch.added = start + count, self._tokens[:count]
                self.branches.append(branch)
        return [request, *self.branches]

    @property
    def stalls(self) -> bool:
        return bool(self.branches)

    def conclude(self, results: Results) -> Iterator[list[Row]]:
        rows = results.of(self.request)
        if self.branches:
            self._backoff.record(paid=rows[0][0] == self.branches[0].added[0])
        yield rows
        for branch in self.branches:
            if rows[0][0] != branch.added[-1]:
                return
            self._tally.accepted += 1
            self.request.cached = branch.block_start
            yield (rows := results.of(branch))

    def _draft(self, count: int) -> list[int]:
        tokens, length, method = self.request.tokens, self.request.block_start, self._method
        if isinstance(method, NGram):
            self._index = self._index or NGramIndex(method.min_n, method.max_n)
            return self._index.draft(tokens, length, count)
        try:
            return self._checked(method.draft(tokens[:length], count), count)
        except Exception as error:
            error.add_note(f"in the drafter of prompt {self.request.task.prompt_index}")
            self.error = error
            return []

    def _checked(self, draft: object, count: int) -> list[int]:
        ids = np.asarray(draft)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f"a drafter must return a list of token ids, not {draft!r:.80}")
        if (outside := ids[(ids < 0) | (ids >= self._vocab_size)]).size:
            raise ValueError(
                f"a drafter returned token id {outside[0]}, which is out of range for a "
                f"vocabulary of {self._vocab_size}"
            )
        return ids[:count].tolist()
