"""`NGram` and `Drafter`: drafted tokens follow a causal sequence in its pass.

They come without probabilities, so the rule is that of `rejection.sample` for such drafts: each
position is drawn with its ordinary noise, and a drafted token stands if it equals the draw.
"""

import jax.numpy as jnp
import numpy as np

from jetjax.decoding.ngrams import NGramIndex
from jetjax.decoding.speculation import Drafter, NGram
from jetjax.engine.features.feature import Parts
from jetjax.engine.features.speculation.method import Backoff, Speculation, Speculator
from jetjax.engine.programs.buckets import next_power_of_two
from jetjax.engine.programs.program import program
from jetjax.engine.request import Request
from jetjax.engine.sampling_runner import Step
from jetjax.engine.scheduling.planner import Plan
from jetjax.engine.state.fields import MASKED
from jetjax.engine.state.mirror import Report
from jetjax.engine.state.slots import Draws, SlotRows, Slots
from jetjax.engine.step.advance import Outcome, PackedReport, commit
from jetjax.engine.step.draw import ENTROPY, TOKEN
from jetjax.engine.step.sample import Members, MemberTable
from jetjax.model.shards import Shards

# Drafts that stall the device must add this many tokens for each one that the step draws anyway.
_WORTH_A_STALL = 0.25


class Drafts(Speculator):
    def __init__(self, method: NGram | Drafter) -> None:
        super().__init__(method)
        self.lead: list[int] = []  # Its guess of a token that was still being drawn.
        self._tokens: list[int] = []
        self._index = NGramIndex(method.min_n, method.max_n) if isinstance(method, NGram) else None

    def draft(self, request: Request, count: int, vocab_size: int) -> list[int]:
        self._tokens += request.ids[len(self._tokens) : request.block_start].tolist()
        if self._index:
            return self._index.draft(self._tokens, len(self._tokens), count)
        ids = np.asarray(draft := self.method.draft(list(self._tokens), count))
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f"a drafter must return a list of token ids, not {draft!r:.80}")
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise ValueError(
                f"a drafter returned token id {outside[0]}, which is out of range for a "
                f"vocabulary of {vocab_size}"
            )
        return ids[:count].tolist()


class Drafting(Speculation):
    methods, speculator = (NGram, Drafter), Drafts

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.reset_estimates()

    def reset_estimates(self) -> None:
        self._stalls = Backoff()
        self._stalled = self._gained = 0  # Requests that waited for drafts, and their gain.

    def before_pass(self, plan: Plan) -> None:
        if self._stalled:
            self._stalls.record(paid=self._gained >= _WORTH_A_STALL * self._stalled)
            self._stalled = self._gained = 0
        if not self._stalls.rests():
            for request, most in self.shares(plan):
                self._propose(plan, request, most)

    def advance(self, step: Step) -> None:
        """The verdict decides what is drafted next, so the host reads it before the next pass."""
        sampler, drawing = self.parts.sampler, step.drawing
        checked, longest = np.zeros_like(drawing), 0
        for request in self.requests(drawing & (step.batch.spans.side > 0)):
            drafts, start = request.features[self], request.block_start
            if request.ids[start - len(drafts.lead) : start].tolist() == drafts.lead:
                checked[request.slot], longest = True, max(longest, drafts.method.num_tokens)
            else:
                drafts.backoff.record(paid=False)
                self.count(drafts.method, int(step.batch.spans.side[request.slot]), accepted=0)
        for group, slots in sampler.groups.split(checked):
            self.sample_branches(step, group, slots)
            sampler.report(
                step, accept_drafts, group, slots, max(next_power_of_two(longest + 1), 8)
            )
            step.read_first, self._stalled = True, int(drawing.sum())

    def read(self, report: Report) -> Report:
        self._gained += int(report.accepted.sum())
        return super().read(report)

    def _propose(self, plan: Plan, request: Request, most: int) -> None:
        slot = request.slot
        drafts, planner, lag = request.features[self], self.parts.planner, int(plan.unread[slot])
        to_come = request.canvas_end - request.block_start - 1 - lag
        if (count := min(most, drafts.method.num_tokens, to_come)) <= 0 or drafts.backoff.rests():
            return
        try:
            draft = drafts.draft(request, lag + count, self.parts.runner.model.vocab_size)
        except Exception as error:
            error.add_note(f"in the drafter of prompt {request.task.prompt_index}")
            self.parts.outputs.fail(request, error)
            return
        drafts.lead, draft = draft[:lag], draft[lag:]
        planner.mirror.write_side_tokens(slot, draft[: planner.lend(plan, request, len(draft))])


@program("", "", "", "", donate=(0,))
def accept_drafts(
    _: Shards, slots: Slots, draws: Draws, slot_rows: SlotRows, table: MemberTable, width: int
) -> tuple[Slots, PackedReport]:
    """Takes each member's draws up to the first that differs from its draft."""
    members, index = Members(*table.T), jnp.arange(width)[None]
    first_row, side = slot_rows[:, members.slot]
    tokens, logprobs, entropies = draws[TOKEN : ENTROPY + 1, first_row[:, None] + index]
    tokens = tokens.astype(jnp.int32)
    # A draft that leads to NaN is left to the next pass, which a stop may make needless.
    agrees = (tokens == slots.side_tokens[members.slot, :width]) & (index < side[:, None])
    agrees &= ~jnp.isnan(jnp.roll(logprobs, -1, axis=1))
    accepted = jnp.where(agrees, width, index).min(axis=1)
    taken = index <= accepted[:, None]
    outcome = Outcome(
        tokens=jnp.where(taken, tokens, MASKED),
        logprobs=jnp.where(taken, logprobs, 0),
        entropies=jnp.where(taken, entropies, 0),
        steps=(index + 1) * taken,
        num_steps=accepted + 1,
        proposed=side,
        accepted=accepted,
    )
    return commit(slots, members, outcome, length=1)
