"""Applies a step to the slots: revealed tokens, the block's end, stop ids and limits."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jetjax.decoding.outcome import MASKED, Outcome
from jetjax.decoding.reveal import BlockState
from jetjax.engine.programs.program import program
from jetjax.engine.state.fields import PROGRESS, STOPS
from jetjax.engine.state.slots import Draws, SlotRows, Slots
from jetjax.engine.step.draw import ENTROPY, LOGPROB, TOKEN
from jetjax.engine.step.sample import (
    Leaves,
    Members,
    MemberTable,
    Sampling,
    marked_tokens,
    read_blocks,
)
from jetjax.model.shards import Shards

type PackedReport = Int32[Array, "members words"]  # See `Report.unpack`.


@program("", "", "", "", "", donate=(0,), runs_sampler=True)
def advance(
    _: Shards,
    slots: Slots,
    draws: Draws,
    slot_rows: SlotRows,
    table: MemberTable,
    leaves: Leaves | None,
    sampling: Sampling,
) -> tuple[Slots, PackedReport]:
    """One step for each member. Without `leaves`, the sampler has already marked the draws."""
    members, length, marked = Members(*table.T), sampling.block_length, None
    state, _is_branch = read_blocks(slots, slot_rows, members.slot, None, length)
    if leaves is not None:
        own = tuple(leaf[members.slot] for leaf in leaves)
        marked = marked_tokens(draws, state, own, sampling)
    return commit(slots, members, outcome_of(draws, state, marked), length)


def outcome_of(
    draws: Draws, state: BlockState, marked: Float[Array, "*blocks block_length"] | None = None
) -> Outcome:
    """One step from `state`, with the marks in `draws` unless they are given."""
    was_masked = state.row >= 0
    drawn = (draws[TOKEN, state.row] if marked is None else marked).astype(jnp.int32)
    return Outcome(
        tokens=jnp.where(was_masked, jnp.maximum(drawn, MASKED), state.tokens),
        logprobs=jnp.where(was_masked, draws[LOGPROB, state.row], 0),
        entropies=jnp.where(was_masked, draws[ENTROPY, state.row], 0),
        steps=(was_masked & (drawn >= 0)).astype(jnp.int32),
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
    moved = filled - filled % length
    generated = (index < moved[:, None]) & (index >= (own.prompt_length - own.block_start)[:, None])
    stopped = (generated[None] & (tokens[None] == jnp.stack(own[STOPS])[..., None])).any((0, 2))
    after = own._replace(
        block_start=own.block_start + moved,
        step=jnp.where(moved > 0, 0, own.step + outcome.num_steps),
        steps=own.steps + outcome.num_steps,
        passes=own.passes + 1,
        masks=jnp.where(moved > 0, length, (tokens == MASKED).sum(axis=1)),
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
    position = own.block_start[:, None] + jnp.arange(width + length)[None]
    with_next_block = jnp.pad(tokens, ((0, 0), (0, length)), constant_values=MASKED)
    slots = slots._replace(
        fields=slots.fields.at[PROGRESS, slot].set(progress.T, mode="drop"),
        tokens=slots.tokens.at[slot[:, None], position].set(with_next_block, mode="drop"),
    )
    steps = jnp.where(outcome.steps > 0, own.steps[:, None] + outcome.steps, 0)
    figures = (outcome.logprobs.view(jnp.int32), outcome.entropies.view(jnp.int32))
    by_token = jnp.stack([tokens, *figures, steps], axis=2).reshape(count, -1)
    counts = stack((outcome.proposed, outcome.accepted))
    return slots, jnp.concatenate([progress, counts, by_token], axis=1)
