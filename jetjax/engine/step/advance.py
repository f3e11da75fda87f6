"""Applies a step to the slots: revealed tokens, the block's end, stop ids and limits."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jetjax.decoding.outcome import MASKED, Outcome
from jetjax.decoding.reveal import BlockState
from jetjax.engine.programs.program import program
from jetjax.engine.state.fields import PROGRESS, STOPS
from jetjax.engine.state.slots import Draws, RowTable, SlotRows, Slots
from jetjax.engine.step.draw import ENTROPY
from jetjax.engine.step.sample import (
    Leaves,
    Members,
    MemberTable,
    Sampling,
    Writes,
    read_blocks,
    run_sampler,
    run_sampler_on_logits,
)
from jetjax.model.shards import Shards
from pallas_kernels.remask import Allowed, Logits

type PackedReport = Int32[Array, "members words"]  # See `Report.unpack`.
type Memory = Any  # A sampler's state, with an entry for every slot.


@program("", "", "", "", "", "", donate=(0, 5), runs_sampler=True)
def advance(
    _: Shards,
    slots: Slots,
    draws: Draws,
    slot_rows: SlotRows,
    table: MemberTable,
    leaves: Leaves,
    memory: Memory,
    sampling: Sampling,
) -> tuple[Slots, PackedReport, Memory]:
    """One step for each member. It is too little work to share out among replicas."""
    state, leaves = _open(slots, slot_rows, table, leaves, memory, sampling)
    writes = run_sampler(draws, state, leaves, sampling)
    return _close(slots, table, memory, outcome_of(draws, state, writes), writes.decision.state)


@program("", "", "", "", "", "", "logits", "allowed", "rows", donate=(0, 5), runs_sampler=True)
def advance_with_logits(
    shards: Shards,
    slots: Slots,
    draws: Draws,
    slot_rows: SlotRows,
    table: MemberTable,
    leaves: Leaves,
    memory: Memory,
    logits: Logits,
    allowed: Allowed,
    rows: RowTable,
    sampling: Sampling,
) -> tuple[Slots, PackedReport, Memory]:
    """As `advance`, for a sampler that reads logits or chooses tokens."""
    state, leaves = _open(slots, slot_rows, shards.own(table, "data"), leaves, memory, sampling)
    writes = run_sampler_on_logits(shards, draws, state, leaves, (logits, allowed, rows), sampling)
    state, writes = shards.gather((state._replace(memory=None), writes), "data")
    return _close(slots, table, memory, outcome_of(draws, state, writes), writes.decision.state)


def outcome_of(draws: Draws, state: BlockState, writes: Writes) -> Outcome:
    """One step from `state`. To write the token that is already there changes nothing."""
    decision, drawn = writes.decision, state.row >= 0
    before = jnp.where(drawn & ~state.editable, MASKED, state.tokens)
    after = jnp.where(drawn & decision.reveal, writes.tokens, before)
    if decision.remask is not None:
        after = jnp.where(decision.remask, MASKED, after)
    return Outcome(
        tokens=after,
        logprobs=jnp.where(drawn, writes.logprobs, 0),
        entropies=jnp.where(drawn, draws[ENTROPY, state.row], 0),
        steps=(after != before).astype(jnp.int32),
        rows=state.row,
        holds=decision.done is not None and ~jnp.asarray(decision.done),
    )


def leave_branches(
    slots: Slots,
    members: Members,
    tokens: Int32[Array, "members branches block_length"],
    steps: Int32[Array, "members branches"],
) -> Slots:
    """Stores states of each member's block, to run beside it in the next pass."""
    slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    tokens = tokens.reshape(len(slot), -1)[:, : slots.side_tokens.shape[1]]
    return slots._replace(
        side_tokens=slots.side_tokens.at[slot, : tokens.shape[1]].set(tokens, mode="drop"),
        branch_steps=slots.branch_steps.at[slot, : steps.shape[1]].set(steps, mode="drop"),
    )


def commit(
    slots: Slots, members: Members, outcome: Outcome, length: int
) -> tuple[Slots, PackedReport]:
    """Writes the outcome, moves past the blocks that it finishes, and reports both."""
    own, tokens = slots.of(members.slot), outcome.tokens
    count, width = tokens.shape
    index = jnp.arange(width)[None]
    filled = jnp.where(tokens == MASKED, index, width).min(axis=1)
    moved = jnp.where(outcome.holds, 0, filled - filled % length)
    position = own.block_start[:, None] + jnp.arange(width + length)[None]
    following = slots.given(members.slot[:, None], position[:, width:])
    generated = (index < moved[:, None]) & (index >= (own.prompt_length - own.block_start)[:, None])
    stopped = (generated[None] & (tokens[None] == jnp.stack(own[STOPS])[..., None])).any((0, 2))
    after = own._replace(
        block_start=own.block_start + moved,
        step=jnp.where(moved > 0, 0, own.step + outcome.num_steps),
        steps=own.steps + outcome.num_steps,
        passes=own.passes + 1,
        masks=jnp.where(moved > 0, *((each == MASKED).sum(axis=1) for each in (following, tokens))),
        # The last finished block ran beside masks, so the next pass runs it again.
        cached=own.block_start + jnp.maximum(moved - length, 0),
        side=outcome.side,
        verifying=outcome.verifying,
        done=stopped | (own.block_start + moved >= own.canvas_end),
    )

    def stack(columns: tuple[Any, ...]) -> Int32[Array, "members columns"]:
        return jnp.stack([jnp.broadcast_to(each, count) for each in columns], 1, dtype=jnp.int32)

    progress = stack(after[PROGRESS])
    slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    with_next_block = jnp.concatenate([tokens, following], axis=1)
    slots = slots._replace(
        fields=slots.fields.at[PROGRESS, slot].set(progress.T, mode="drop"),
        tokens=slots.tokens.at[slot[:, None], position].set(with_next_block, mode="drop"),
    )
    steps = jnp.where(outcome.steps > 0, own.steps[:, None] + outcome.steps, 0)
    figures = (outcome.logprobs.view(jnp.int32), outcome.entropies.view(jnp.int32))
    by_token = jnp.stack([tokens, *figures, steps, outcome.rows], axis=2).reshape(count, -1)
    counts = stack((outcome.proposed, outcome.accepted))
    return slots, jnp.concatenate([progress, counts, by_token], axis=1)


def _open(
    slots: Slots,
    slot_rows: SlotRows,
    table: MemberTable,
    leaves: Leaves,
    memory: Memory,
    sampling: Sampling,
) -> tuple[BlockState, Leaves]:
    """The members' blocks, with their samplers' states, and their samplers' numbers."""
    slot = Members(*table.T).slot
    state, _ = read_blocks(slots, slot_rows, slot, None, sampling.block_length, sampling.code)
    leaves, memory = jax.tree.map(lambda array: array[slot], (leaves, memory))
    return state._replace(memory=memory), leaves


def _close(
    slots: Slots, table: MemberTable, memory: Memory, outcome: Outcome, states: Any
) -> tuple[Slots, PackedReport, Memory]:
    members = Members(*table.T)
    slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    memory = jax.tree.map(lambda old, new: old.at[slot].set(new, mode="drop"), memory, states)
    return *commit(slots, members, outcome, outcome.tokens.shape[1]), memory
