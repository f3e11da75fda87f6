"""`SelfVerify`: a step's draws wait for a second pass, which reads them from left to right.

That pass holds the block as it was, which gives the draft's logits again, and two branches: the
drafted block, and a mask for each position of the draft. See `step/layout.py`.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from jetjax.decoding.reveal import even_share
from jetjax.decoding.speculation import SelfVerify
from jetjax.engine.features.speculation.method import Speculation
from jetjax.engine.programs.buckets import DRAW_ROWS
from jetjax.engine.programs.program import program
from jetjax.engine.request import Request
from jetjax.engine.sampling_runner import Step
from jetjax.engine.state.fields import MASKED
from jetjax.engine.state.slots import Draws, Rows, RowTable, SlotRows, Slots
from jetjax.engine.step.advance import Outcome, PackedReport, commit, outcome_of
from jetjax.engine.step.draw import LOGPROB, TOKEN, Threshold, set_rows
from jetjax.engine.step.sample import Members, MemberTable, read_blocks
from jetjax.model.shards import Shards
from pallas_kernels import rejection
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Logits
from pallas_kernels.remask.merge import look_up


class SelfVerifying(Speculation):
    methods = (SelfVerify,)

    def advance(self, step: Step) -> None:
        """Whether a second pass follows decides its size, so the host reads before it plans."""
        sampler, drawing = self.parts.sampler, step.drawing
        min_span = np.zeros(len(drawing), np.int32)
        part: dict[Request, range] = {}
        for request in self.requests(drawing):
            min_span[request.slot] = request.features[self].method.min_span
        for group, slots in sampler.groups.split(drawing & self.slots):
            sampler.sample(step, group, slots, np.zeros_like(slots))
        for request in self.requests(drawing & (step.mirror.fields.verifying != 0)):
            run = _first_run(request)
            if part and sum(map(len, part.values())) + len(run) > DRAW_ROWS:
                self._verify(step, part)
                part = {}
            part[request] = run
        if part:
            self._verify(step, part)
        for group, slots in sampler.groups.split(drawing & self.slots):
            sent = self.parts.runner.upload(min_span)
            sampler.report(step, conclude, group, slots, sent, group.block_length)
            step.read_first = True

    def _verify(self, step: Step, runs: dict[Request, range]) -> None:
        """For runs of drafted positions that fit in one draw."""
        runner, sampler, config = self.parts.runner, self.parts.sampler, self.parts.runner.config
        drafts, targets, owners = [], [], []
        for request, run in runs.items():
            first = int(step.batch.spans.first_row[request.slot])
            drafts += range(first, first + len(run))
            targets += [first + request.masks + request.block_length + index for index in run]
            owners += [request.slot] * len(run)
        slots = np.array(owners)
        [(index, real)] = sampler.by_replica(slots, len(slots), config.buckets.size)
        target, draft = (
            sampler.score(step, np.where(real, np.array(rows)[index], -1))
            for rows in (targets, drafts)
        )
        state = runner.state
        arguments = (state.draws, state.slots, *target, *draft, state.allowed)
        state.draws = runner.run(verify, *arguments, config.slots_per_replica, config.backend)


def _first_run(request: Request) -> range:
    """The first masks of the block that have no token between them, counted from its start."""
    masked = (request.ids[request.block_start :][: request.block_length] == MASKED).tolist()
    first = masked.index(True)
    return range(first, [*masked, False].index(False, first))


@program("", "", *("logits", "rows", "rows") * 2, "allowed", donate=(0,))
def verify(
    shards: Shards,
    draws: Draws,
    slots: Slots,
    target_logits: Logits,
    target_table: RowTable,
    target_threshold: Threshold,
    draft_logits: Logits,
    draft_table: RowTable,
    draft_threshold: Threshold,
    allowed: Allowed,
    slots_per_replica: int,
    backend: Backend,
) -> Draws:
    """Overwrites the target rows' draws: with the accepted tokens, the replacement, then MASKED.

    Log-probabilities stay those of the block's state, which is what `replay` computes.
    """
    rows, draft_row = Rows(*target_table.T), Rows(*draft_table.T).row
    settings, axes = Rows.settings(target_table), shards.axes("tensor")
    kept = (allowed[settings.mask] != 0) & (draft_logits >= draft_threshold[:, None])
    kept |= rows.row[:, None] < 0  # So that padding holds no NaN.
    top = lax.pmax(jnp.where(kept, draft_logits, -jnp.inf).max(axis=1, keepdims=True), axes)
    scale = settings.inverse_temperature
    weights = jnp.where(kept, jnp.exp((draft_logits - top) * scale[:, None]), 0)
    probabilities = weights / shards.sum(weights.sum(axis=1, keepdims=True), "tensor")

    index, real = jnp.arange(len(draft_row)), rows.row >= 0
    run = ((rows.slot != jnp.roll(rows.slot, 1)) & (index > 0)).cumsum()  # Each row's.
    runs = jnp.arange(min(len(index), slots_per_replica) + 1)
    offsets = (real[None] & (run[None] < runs[:, None])).sum(axis=1)
    drafted = slots.side_tokens[rows.slot, rows.position - slots.of(rows.slot).block_start]
    target = rejection.Target(target_logits, settings, target_threshold)
    drafts = rejection.Drafts(drafted * real, offsets, probabilities)
    verdict = rejection.sample(drafts, target, None, allowed, backend=backend, axes=axes)

    beyond = index - offsets[run] - verdict.accepted[run]
    token = jnp.where(beyond < 0, drafted, jnp.where(beyond == 0, verdict.token[run], MASKED))
    drawn = draws[TOKEN, draft_row].astype(jnp.int32)
    new, old = (look_up(draft_logits, ids, axes) for ids in (token, jnp.maximum(drawn, ~drawn)))
    logprob = draws[LOGPROB, draft_row] + (new - old) * scale
    logprob = jnp.where((beyond == 0) & ~verdict.finite[run], jnp.nan, logprob)
    row, values = shards.gather((rows.row, jnp.stack([token, logprob], 1, dtype="float32")), "data")
    return set_rows(draws, slice(TOKEN, LOGPROB + 1), row, values.T)


@program("", "", "", "", "", donate=(0,))
def conclude(
    _: Shards,
    slots: Slots,
    draws: Draws,
    slot_rows: SlotRows,
    table: MemberTable,
    min_span: Int32[Array, "slots"],
    length: int,
) -> tuple[Slots, PackedReport]:
    """After a step's first pass, holds its draws back as a draft. After the second, takes it."""
    members, index = Members(*table.T), jnp.arange(length)[None]
    own = slots.of(members.slot)
    state, _is_branch = read_blocks(slots, slot_rows, members.slot, None, length)
    plain, masked, second = outcome_of(draws, state), state.row >= 0, own.verifying != 0
    run = masked & ((~masked & (index > masked.argmax(axis=1)[:, None])).cumsum(axis=1) == 0)

    target_row = (slot_rows[0, members.slot] + own.masks + length)[:, None] + index
    verdict = draws[TOKEN, target_row].astype(jnp.int32)
    judged = run & second[:, None]
    decided = judged & ((verdict >= 0) | jnp.isnan(draws[LOGPROB, target_row]))
    # The sampler's own picks count only if the verified tokens fall short of the quota.
    enough = second & (decided.sum(axis=1) >= even_share(length, own.step, own.num_steps))

    left = (run & (plain.tokens == MASKED)).sum(axis=1)
    sound = ~jnp.isnan(plain.logprobs).any(axis=1)
    holds = ~second & sound & ~own.on_last_step & (left >= min_span[members.slot])
    tokens = jnp.where(masked & (enough | holds)[:, None], MASKED, plain.tokens)
    tokens = jnp.where(decided, verdict, tokens)
    outcome = Outcome(
        tokens=tokens,
        logprobs=jnp.where(decided, draws[LOGPROB, target_row], plain.logprobs),
        entropies=plain.entropies,
        steps=(masked & (tokens != MASKED)).astype(jnp.int32),
        num_steps=(~holds).astype(jnp.int32),
        side=holds * 2 * length,
        verifying=holds,
        proposed=judged.sum(axis=1),
        accepted=(decided & (verdict == slots.side_tokens[members.slot, :length])).sum(axis=1),
    )

    drawn = draws[TOKEN, state.row].astype(jnp.int32)
    drafted = jnp.where(run, jnp.maximum(drawn, ~drawn), state.tokens)
    branches = jnp.concatenate([drafted, jnp.where(run, MASKED, state.tokens)], axis=1)
    slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    slots = slots._replace(
        side_tokens=slots.side_tokens.at[slot, : 2 * length].set(branches, mode="drop"),
        branch_steps=slots.branch_steps.at[slot, :2].set(own.step[:, None], mode="drop"),
    )
    return commit(slots, members, outcome, length)
