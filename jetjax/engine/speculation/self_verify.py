"""`SelfVerify`: a step's draws wait for a second pass, which reads them from left to right.

That pass holds the drafted block under causal attention, then a mask for each position of the run,
which sees what comes before it, and then the block as it was. The last gives the draft's logits
again, so nothing is kept on the device between the two passes.
"""

from collections.abc import Iterator

from jetjax.decoding.noise import stream_for_verifying
from jetjax.decoding.reveal import even_share
from jetjax.decoding.speculation import SelfVerify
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


class SelfVerifying(Speculator):
    def __init__(self, request: Request, tally: Tally, method: SelfVerify) -> None:
        self._min_span = method.min_span
        super().__init__(request, tally)

    def reset(self) -> None:
        super().reset()
        self._waiting: list[Row] = []  # The result of the step's first pass.
        self.draft: list[int] = []  # Its tokens, for the first run of masks.
        self.column = 0  # Where the draw has the verdict.
        self.request.needed_side = 0

    def tail(self, side: int) -> Tail | None:
        if not side:
            return None
        request, start, length = self.request, self.request.block_start, self.request.block_length
        first, count, end = request.masked[0], len(self.draft), start + length
        drafted = request.block
        drafted[first - start : first - start + count] = self.draft
        sights = [
            *(Sight(position, start, start, position + 1) for position in range(start, end)),
            *(Sight(first + i, first + i, end + i, end + i + 1) for i in range(count)),
            *(Sight(position, start, end + count, end + side) for position in range(start, end)),
        ]
        return Tail(drafted + [request.task.mask_id or 0] * count + request.block, length, sights)

    def states(self, side: int) -> list[State]:
        return [] if side else [self.request]

    def target_states(self) -> list[Branch]:
        request, states = self.request, []
        for index, position in enumerate(request.masked[: len(self.draft)]):
            branch = Branch(request, request.block, [position])
            branch.offset = len(request.tokens) - request.masked[0]
            branch.added, branch.stream = self.draft[:index], stream_for_verifying(request.stream)
            states.append(branch)
        return states

    def draft_state(self) -> Branch:
        branch = Branch(self.request, self.request.block, self.request.masked[: len(self.draft)])
        branch.offset = self.request.block_length + len(self.draft)
        return branch

    @property
    def stalls(self) -> bool:
        return True

    def ends_block(self, results: Results) -> bool:
        return False  # No pass has been laid out.

    def conclude(self, results: Results) -> Iterator[list[Row]]:
        request = self.request
        if self.draft:
            rows = self._verified(*results.rows[self.column])
            self.reset()
            yield rows
            return
        rows, first = results.of(request), request.masked[0]
        run = [row for at, row in enumerate(rows, first) if request.masked[at - first] == at]
        broken = any(logprob != logprob for _, logprob, _ in rows)
        if broken or request.on_last_step or sum(row[0] < 0 for row in run) < self._min_span:
            yield rows
            return
        self._waiting = rows
        self.draft = [max(int(token), ~int(token)) for token, _, _ in run]
        request.drawing, request.needed_side = False, len(run) + request.block_length

    def _verified(self, token: float, logprob_change: float, accepted: float) -> list[Row]:
        """Log-probabilities stay those of the block's state, which is what `replay` computes."""
        request, count = self.request, int(accepted)
        self._tally.passes += 1
        self._tally.proposed += len(self.draft)
        self._tally.accepted += count
        rows = [
            [drafted, *row[1:]]
            for drafted, row in zip(self.draft, self._waiting[:count], strict=False)
        ]
        if count < len(self.draft):
            _, logprob, entropy = self._waiting[count]
            rows.append([token, logprob + logprob_change, entropy])
        rest = self._waiting[len(rows) :]
        if len(rows) >= even_share(request.block_length, request.step, request.task.num_steps):
            rest = [[-1, *row[1:]] for row in rest]  # Else the sampler's picks fill the quota.
        return rows + rest
