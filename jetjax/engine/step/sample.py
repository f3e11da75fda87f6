"""Runs a group's sampler over blocks, and marks the draws that stay masked as ~token."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jetjax.decoding import noise
from jetjax.decoding.logprobs import token_logprobs
from jetjax.decoding.outcome import MASKED
from jetjax.decoding.reveal import BlockState, reveal_blocks
from jetjax.engine.programs.program import program
from jetjax.engine.state.fields import as_float
from jetjax.engine.state.slots import Draws, Rows, RowTable, SlotRows, Slots
from jetjax.engine.step.draw import LOGPROB, TOKEN, set_rows
from jetjax.model.shards import Shards
from pallas_kernels.remask import Allowed, Logits

type MemberTable = Int32[Array, "members 3"]  # The columns of `Members`.
type Leaves = tuple[Array, ...]  # A sampler's numbers, with an entry for every slot.


class Members(NamedTuple):
    """Blocks of one group. Padding repeats one, so a sampler sees none that does not exist."""

    slot: Int32[Array, "members"]
    real: Int32[Array, "members"]
    # 0 is the slot's own block. Under a causal model, k is the position after its kth draft.
    branch: Int32[Array, "members"]


class Sampling(NamedTuple):
    """What a group's programs are compiled for."""

    structure: Any  # The sampler without its numbers.
    block_length: int
    vocab_size: int


def read_blocks(
    slots: Slots,
    slot_rows: SlotRows,
    slot: Int32[Array, "blocks"],
    branch: Int32[Array, "blocks"] | None,
    length: int,
) -> tuple[BlockState, Bool[Array, "blocks"]]:
    """Each slot's block or branch, and whether it is a branch.

    The slot's own block stands in for a branch that did not run or has no step left to take.
    """
    own, (first_row, side) = slots.of(slot), slot_rows[:, slot]
    index = jnp.arange(length)[None]
    tokens = slots.tokens[slot[:, None], own.block_start[:, None] + index]
    row = first_row[:, None] + (tokens == MASKED).cumsum(axis=1) - 1
    start, step, is_branch = own.block_start, own.step, jnp.zeros(len(slot), bool)
    if branch is not None:
        side_index = (branch[:, None] - 1) * length + index
        guess = jnp.where(own.causal[:, None], MASKED, slots.side_tokens[slot[:, None], side_index])
        guess_step = jnp.where(own.causal, 0, slots.branch_steps[slot, branch - 1])
        is_open = (guess == MASKED).any(axis=1) & (guess_step < own.num_steps)
        is_branch = (branch > 0) & (branch * length <= side) & is_open
        tokens = jnp.where(is_branch[:, None], guess, tokens)
        row = jnp.where(is_branch[:, None], (first_row + own.masks)[:, None] + side_index, row)
        start += branch * own.causal * is_branch
        step = jnp.where(is_branch, guess_step, step)
    state = BlockState(
        tokens=jnp.where(tokens == MASKED, own.mask_id[:, None], tokens),
        row=jnp.where(tokens == MASKED, row, -1),
        step=step,
        num_steps=own.num_steps,
        first_index=start - own.prompt_length,
        confidence=own.confidence,
        key=noise.sampler_keys(own.stream, start, step),
        temperature=as_float(own.temperature),
        time_schedule=own.time_schedule != 0,
        first_alone=(own.first_alone != 0) & own.untouched,
        constrained=own.constrained != 0,
    )
    return state, is_branch


def marked_tokens(
    draws: Draws, state: BlockState, leaves: Leaves, sampling: Sampling
) -> Float[Array, "blocks block_length"]:
    """The drawn tokens, marked by a sampler that reads no logits."""
    unread = jnp.zeros((*state.row.shape, sampling.vocab_size))  # So XLA never makes them.
    revealed, _ = reveal_blocks(sampling.structure, leaves, state, draws, unread)
    return jnp.where(revealed, draws[TOKEN, state.row], -1 - draws[TOKEN, state.row])


@program("", "", "", "", "", donate=(0,), runs_sampler=True)
def sample(
    _: Shards,
    draws: Draws,
    slots: Slots,
    slot_rows: SlotRows,
    table: MemberTable,
    leaves: Leaves,
    sampling: Sampling,
) -> Draws:
    """It is too little work to share out among replicas."""
    state, leaves, row = _open(slots, slot_rows, table, leaves, sampling.block_length)
    return set_rows(draws, TOKEN, row, marked_tokens(draws, state, leaves, sampling))


@program("", "", "", "", "", "logits", "allowed", "rows", donate=(0,), runs_sampler=True)
def sample_with_logits(
    shards: Shards,
    draws: Draws,
    slots: Slots,
    slot_rows: SlotRows,
    table: MemberTable,
    leaves: Leaves,
    logits: Logits,
    allowed: Allowed,
    rows: RowTable,
    sampling: Sampling,
) -> Draws:
    """As `sample`, with a row of `logits` for every position, and the sampler's own tokens.

    A chosen token that could not have been drawn, such as the mask, gives way to the drawn one.
    """
    table, settings = shards.own(table, "data"), Rows.settings(rows)
    state, leaves, row = _open(slots, slot_rows, table, leaves, sampling.block_length)
    logits, allowed = shards.gather((logits, allowed), "tensor", axis=1)

    def by_block(array: Shaped[Array, "rows ..."]) -> Shaped[Array, "blocks block_length ..."]:
        return array[: row.size].reshape(*row.shape, *array.shape[1:])

    logits = jnp.where(state.row[..., None] >= 0, by_block(logits), 0)
    revealed, chosen = reveal_blocks(sampling.structure, leaves, state, draws, logits)
    tokens, logprobs = draws[TOKEN, row], draws[LOGPROB, row]
    if chosen is not None:
        in_range = jnp.clip(chosen, 0, logits.shape[-1] - 1)
        usable = (chosen == in_range) & (allowed[by_block(settings.mask), in_range] != 0)
        differs = usable & (chosen != tokens) & ~jnp.isnan(logprobs)
        own = token_logprobs(logits, in_range, by_block(settings.temperature))
        logprobs = jnp.where(differs, own, logprobs)
        tokens = jnp.where(differs, chosen.astype(jnp.float32), tokens)
    tokens = jnp.where(revealed, tokens, -1 - tokens)
    row, tokens, logprobs = shards.gather((row, tokens, logprobs), "data")
    return set_rows(set_rows(draws, LOGPROB, row, logprobs), TOKEN, row, tokens)


def _open(
    slots: Slots, slot_rows: SlotRows, table: MemberTable, leaves: Leaves, length: int
) -> tuple[BlockState, Leaves, Int32[Array, "blocks block_length"]]:
    """The members' blocks and numbers, and the rows that take their results."""
    members = Members(*table.T)
    state, is_branch = read_blocks(slots, slot_rows, members.slot, members.branch, length)
    kept = (members.real != 0) & (is_branch | (members.branch == 0))
    own = tuple(leaf[members.slot] for leaf in leaves)
    return state, own, jnp.where(kept[:, None], state.row, -1)
