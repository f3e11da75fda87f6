"""Applies a step to the slots: revealed tokens, the block's end, stop tokens and limits."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jetjax.engine.fields import FIRST_REPORTED_TOKEN, PROGRESS, REPORTED_TOKEN, STOPS, SlotFields
from jetjax.engine.step.decide import (
    Choices,
    Members,
    MemberTable,
    SamplerParameters,
    SamplerSpec,
    read_blocks,
    run_sampler,
    run_sampler_on_logits,
)
from jetjax.engine.step.sample import ENTROPY, TOP_LOGPROB, TOP_TOKEN
from jetjax.engine.step.state import DeviceSlots, RowTable, SampleTable, SlotRows
from jetjax.model.shards import Shards
from jetjax.runtime.program import program
from jetjax.sampling.cache_modes import runs_sub_block, sub_block_range
from jetjax.sampling.outcome import MASKED, Outcome
from jetjax.sampling.reveal import BlockState
from pallas_kernels.remask import Allowed, Logits

type PackedReport = Int32[Array, "members words"]  # See `Report.unpack`.
type SamplerStates = Any  # A sampler's state, with a row for every slot or for every member.
# The last item is the members' `Decision.record`.
type StepResult = tuple[DeviceSlots, PackedReport, SamplerStates, Any]


@program("", "", "", "", "", "", donate=(0, 5), runs_sampler=True)
def advance(
    _: Shards,
    slots: DeviceSlots,
    samples: SampleTable,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    states: SamplerStates,
    spec: SamplerSpec,
) -> StepResult:
    """One step for each member. It is too little work to share out among replicas."""
    state, parameters = _read_members(slots, slot_rows, table, parameters, states, spec)
    choices = run_sampler(samples, state, parameters, spec)
    return _apply_choices(slots, samples, table, states, state, choices)


@program("", "", "", "", "", "", "logits", "allowed", "rows", donate=(0, 5), runs_sampler=True)
def advance_with_logits(
    shards: Shards,
    slots: DeviceSlots,
    samples: SampleTable,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    states: SamplerStates,
    logits: Logits,
    allowed: Allowed,
    rows: RowTable,
    spec: SamplerSpec,
) -> StepResult:
    """As `advance`, for a sampler that needs logits."""
    state, parameters = _read_members(
        slots, slot_rows, shards.own(table, "data"), parameters, states, spec
    )
    choices = run_sampler_on_logits(
        shards, samples, state, parameters, (logits, allowed, rows), spec
    )
    state, choices = shards.gather((state._replace(sampler_state=None), choices), "data")
    return _apply_choices(slots, samples, table, states, state, choices)


@program("", runs_sampler=True)
def stack_states(_: Shards, states: tuple[Any, ...], spec: SamplerSpec) -> SamplerStates:
    """Joins the members' states into one table.

    `spec` is unused. It lets this program be evicted along with the sampler's others.
    """
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *states)


@program("", runs_sampler=True)
def unstack_states(_: Shards, states: SamplerStates, spec: SamplerSpec) -> tuple[Any, ...]:
    """The reverse of `stack_states`."""
    rows = range(len(jax.tree.leaves(states)[0]))
    return tuple(jax.tree.map(operator.itemgetter(row), states) for row in rows)


def outcome_of(samples: SampleTable, state: BlockState, choices: Choices) -> Outcome:
    """One step from `state`. Writing the token that is already there counts as no change."""
    decision, sampled = choices.decision, state.row >= 0
    before = jnp.where(sampled & ~state.editable, MASKED, state.tokens)
    after = jnp.where(sampled & decision.reveal, choices.tokens, before)
    if decision.remask is not None:
        after = jnp.where(decision.remask, MASKED, after)
    return Outcome(
        tokens=after,
        logprobs=jnp.where(sampled, choices.logprobs, 0),
        entropies=jnp.where(sampled, samples[ENTROPY, state.row], 0),
        steps=(after != before).astype(jnp.int32),
        rows=state.row,
        holds=decision.done is not None and ~jnp.asarray(decision.done),
    )


def store_branches(
    slots: DeviceSlots,
    members: Members,
    tokens: Int32[Array, "members branches block_length"],
    steps: Int32[Array, "members branches"],
) -> DeviceSlots:
    """Stores states of each member's block, to run beside it in the next pass."""
    slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    tokens = tokens.reshape(len(slot), -1)[:, : slots.speculative_tokens.shape[1]]
    return slots._replace(
        speculative_tokens=slots.speculative_tokens.at[slot, : tokens.shape[1]].set(
            tokens, mode="drop"
        ),
        branch_steps=slots.branch_steps.at[slot, : steps.shape[1]].set(steps, mode="drop"),
    )


def apply_outcome(
    slots: DeviceSlots, members: Members, outcome: Outcome, length: int
) -> tuple[DeviceSlots, PackedReport]:
    """Writes the outcome, moves past the blocks that it finishes, and reports both."""
    own = slots.of(members.slot)
    held_back = (own.frontier_only[:, None] != 0) & (outcome.steps.cumsum(axis=1) > 1)
    tokens = jnp.where(held_back, MASKED, outcome.tokens)
    count, width = tokens.shape
    index = jnp.arange(width)[None]
    filled = jnp.where(tokens == MASKED, index, width).min(axis=1)
    moved = jnp.where(outcome.holds, 0, filled - filled % length)
    moved = jnp.where(own.causal, moved, jnp.minimum(moved, length))
    # Under `in_order`, a stop with no mask before it ends its block as it is. As in Nemotron's own
    # loop, a seed does so only after the next step.
    at_once = (own.in_order != 0) & (own.samples_filled == 0) & ~own.seeding
    final = jnp.where(at_once, filled, moved)
    generated = (index < final[:, None]) & (index >= (own.prompt_length - own.block_start)[:, None])
    stopped = (generated[None] & (tokens[None] == jnp.stack(own[STOPS])[..., None])).any((0, 2))
    moved = jnp.where(stopped, jnp.maximum(moved, length), moved)
    moved = jnp.minimum(
        moved, own.canvas_end - own.block_start
    )  # A padded block may reach past it.
    position = own.block_start[:, None] + jnp.arange(width + length)[None]
    following = slots.given(members.slot[:, None], position[:, width:])
    with_next_block = jnp.concatenate([tokens, following], axis=1)
    current = jnp.take_along_axis(with_next_block, moved[:, None] + index[:, :length], axis=1)
    after = own._replace(
        block_start=own.block_start + moved,
        block_step=jnp.where(moved > 0, outcome.crossed, own.block_step + outcome.num_steps),
        total_steps=own.total_steps + outcome.num_steps,
        forward_passes=own.forward_passes + 1,
        num_masks=(current == MASKED).sum(axis=1),
        # The last finished block ran beside masks, so the next pass runs it again. So did the
        # token before a draft.
        cached=own.block_start + jnp.maximum(moved - length, 0) - own.drafting,
        num_speculative=outcome.num_speculative,
        verifying=outcome.verifying,
        done=stopped | (own.block_start + moved >= own.canvas_end),
    )

    def stack(columns: tuple[Any, ...]) -> Int32[Array, "members columns"]:
        return jnp.stack([jnp.broadcast_to(each, count) for each in columns], 1, dtype=jnp.int32)

    progress = stack(_narrowed(own, after, outcome)[PROGRESS])
    slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    slots = slots._replace(
        fields=slots.fields.at[PROGRESS, slot].set(progress.T, mode="drop"),
        tokens=slots.tokens.at[slot[:, None], position].set(with_next_block, mode="drop"),
    )
    steps = jnp.where(outcome.steps > 0, own.total_steps[:, None] + outcome.steps, 0)
    statistics = (outcome.logprobs.view(jnp.int32), outcome.entropies.view(jnp.int32))
    by_token = jnp.stack([outcome.tokens, *statistics, steps, outcome.rows], axis=2).reshape(
        count, -1
    )
    counts = stack((outcome.proposed, outcome.accepted))
    return slots, jnp.concatenate([progress, counts, by_token], axis=1)


def reported_column(packed: PackedReport, name: str) -> Int32[Array, "members width"]:
    """One field of a report's `REPORTED_TOKEN`s, for a program that follows the step."""
    names = REPORTED_TOKEN.names or ()
    return packed[:, FIRST_REPORTED_TOKEN + names.index(name) :: len(names)]


def _read_members(
    slots: DeviceSlots,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    states: SamplerStates,
    spec: SamplerSpec,
) -> tuple[BlockState, SamplerParameters]:
    """The members' blocks, with their samplers' states, and their samplers' parameters."""
    slot, *_, row = Members(*table.T)
    state, _ = read_blocks(slots, slot_rows, slot, None, spec.block_length, spec.traced)
    states = jax.tree.map(lambda array: array[row], states)
    return state._replace(sampler_state=states), tuple(leaf[slot] for leaf in parameters)


def _apply_choices(
    slots: DeviceSlots,
    samples: SampleTable,
    table: MemberTable,
    states: SamplerStates,
    state: BlockState,
    choices: Choices,
) -> StepResult:
    members, length = Members(*table.T), state.row.shape[1]
    own = slots.of(members.slot)
    # Fast-dLLM v2 takes a block's first token greedily.
    first_step = (own.in_order != 0) & (own.seeded == 0) & (own.block_step == 0)
    greedy = first_step[:, None] & (jnp.arange(length) == 0)[None]
    choices = choices._replace(
        tokens=jnp.where(greedy, samples[TOP_TOKEN, state.row].astype(jnp.int32), choices.tokens),
        logprobs=jnp.where(greedy, samples[TOP_LOGPROB, state.row], choices.logprobs),
    )

    def store(old: Array, new: Array) -> Array:
        row = jnp.where(members.real != 0, members.state_row, len(old))
        return old.at[row].set(new, mode="drop")

    states = jax.tree.map(store, states, choices.decision.state)
    outcome = outcome_of(samples, state, choices)
    if (done := choices.decision.done) is not None:  # DiffusionGemma's last step rewrites all.
        rewritten = ((own.self_conditioning != 0) & done)[:, None] & choices.decision.reveal
        outcome = outcome._replace(steps=outcome.steps | rewritten)
    return *apply_outcome(slots, members, outcome, length), states, choices.decision.record


def _narrowed(own: SlotFields, after: SlotFields, outcome: Outcome) -> SlotFields:
    """Records the part of the block that the next step runs alone, under a mode that narrows."""
    masked, was_masked = outcome.tokens == MASKED, outcome.rows >= 0
    first_mask, index = masked.argmax(axis=1), jnp.arange(masked.shape[1])[None]
    start, end = sub_block_range(first_mask, own.sub_block_length, own.block_length)
    narrow = (own.sub_block != 0) & runs_sub_block(
        first_mask,
        own.sub_block_length,
        step=after.block_step,
        last_step=own.denoising_steps + own.extra_steps - 1,
        after_prompt=own.block_start >= own.prompt_length,
    )

    # Where logits are shifted, the token before the first mask must run too.
    focus_start = jnp.minimum(was_masked.argmax(axis=1), first_mask - own.first_alone)
    focus_end = (masked.cumsum(axis=1) < after.focus_masks[:, None]).sum(axis=1) + 1
    focus_end = jnp.where(after.focus_masks == after.num_masks, own.block_length, focus_end)
    start, end = jnp.where(own.focus, focus_start, start), jnp.where(own.focus, focus_end, end)
    # A grammar may force tokens on the host, so its steps run from the start of the block.
    narrow |= (own.focus != 0) & (after.block_step > 0) & (own.constrained == 0)
    return after._replace(
        narrow_start=own.block_start + start,
        narrow_end=narrow * (own.block_start + end),
        narrow_masks=(masked & (index < end[:, None])).sum(axis=1),
    )
