"""Runs a group's sampler on its blocks, to decide which of the sampled tokens to reveal.

`advance` applies the decisions at once. Speculation needs them first, so `decide` *marks* them in
the table of samples: a token that stays masked is stored as ~token.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jetjax.engine.fields import as_float
from jetjax.engine.step.sample import LOGPROB, TOKEN, TOP_LOGPROB, TOP_TOKEN, set_rows
from jetjax.engine.step.state import DeviceSlots, LogitRows, RowTable, SampleTable, SlotRows
from jetjax.model.shards import Shards
from jetjax.runtime.program import program
from jetjax.sampling import noise
from jetjax.sampling.block import Decision
from jetjax.sampling.logprobs import token_logprobs
from jetjax.sampling.outcome import MASKED
from jetjax.sampling.reveal import BlockState, reveal_blocks
from jetjax.sampling.tracing import TracedSampler
from pallas_kernels.remask import Allowed, Logits

type MemberTable = Int32[Array, "_members 4"]  # The columns of `Members`.
type SamplerParameters = tuple[Array, ...]  # Each has an entry for every slot.


class Members(NamedTuple):
    """The blocks that one launch takes. Padding repeats one, so a sampler sees only real blocks."""

    slot: Int32[Array, "members"]
    real: Int32[Array, "members"]
    # 0 is the slot's own block. Under a causal model, k is the position after its kth draft.
    branch: Int32[Array, "members"]
    state_row: Int32[Array, "members"]  # The block's row in the table of sampler states.


class SamplerSpec(NamedTuple):
    """What a group's programs are compiled for."""

    traced: TracedSampler
    block_length: int
    vocab_size: int


class Choices(NamedTuple):
    """A sampler's decisions for some blocks, with a token and its log-probability everywhere."""

    decision: Decision
    tokens: Int32[Array, "*blocks block_length"]
    logprobs: Float[Array, "*blocks block_length"]


def read_blocks(
    slots: DeviceSlots,
    slot_rows: SlotRows,
    slot: Int32[Array, "blocks"],
    branch: Int32[Array, "blocks"] | None,
    length: int,
    traced: TracedSampler | None = None,
) -> tuple[BlockState, Bool[Array, "blocks"]]:
    """Each slot's block or branch, and whether it is a branch.

    The slot's own block stands in for a branch that did not run or has no step left to take.
    """
    own, (first_row, speculative) = slots.of(slot), slot_rows[:, slot]
    index = jnp.arange(length)[None]
    tokens = slots.tokens[slot[:, None], position := own.block_start[:, None] + index]
    tokens = jnp.where(index < own.block_length[:, None], tokens, 0)  # See `TracedSampler.width`.
    row = first_row[:, None] + (tokens == MASKED).cumsum(axis=1) - 1
    editable = jnp.zeros(tokens.shape, bool)
    if traced and traced.samples_filled:
        row = (first_row - own.first_sampled)[:, None] + position
    # Masks past a seed, or past the part of the block that ran, have no rows and are not shown.
    row = jnp.minimum(row, (first_row + own.block_rows - 1)[:, None])
    if traced and traced.revises:
        editable = (tokens != MASKED) & (position >= own.first_sampled[:, None])
        editable &= slots.given(slot[:, None], position) == MASKED
    start, step, is_branch = own.block_start, own.block_step, jnp.zeros(len(slot), bool)
    first_guessed = jnp.zeros_like(slot)  # The speculative token that stands at `block_start`.
    if branch is not None:
        speculative_index = (branch[:, None] - 1) * length + index
        guess = jnp.where(
            own.causal[:, None], MASKED, slots.speculative_tokens[slot[:, None], speculative_index]
        )
        guess_step = jnp.where(own.causal, 0, slots.branch_steps[slot, branch - 1])
        unfinished = (guess == MASKED).any(axis=1) & (guess_step < own.denoising_steps)
        is_branch = (branch > 0) & (branch * length <= speculative) & unfinished
        tokens = jnp.where(is_branch[:, None], guess, tokens)
        row = jnp.where(
            is_branch[:, None], (first_row + own.num_masks)[:, None] + speculative_index, row
        )
        in_next_block = slots.in_next_block(slot, branch)
        start += (branch * own.causal + length * in_next_block) * is_branch
        first_guessed = (branch - 2) * length * in_next_block
        step = jnp.where(is_branch, guess_step, step)
    context = None
    if traced and traced.context_length:
        context = _context(slots, slot, start, first_guessed, traced.context_length)
    state = BlockState(
        tokens=jnp.where(tokens == MASKED, own.mask_id[:, None], tokens),
        row=jnp.where((tokens == MASKED) | editable, row, -1),
        editable=editable,
        step=step,
        num_steps=own.denoising_steps,
        extra_steps=own.extra_steps,
        shown_end=own.shown_end((tokens == MASKED).argmax(axis=1)),
        first_index=start - own.prompt_length,
        outside_quota=own.quota_from_masks * jnp.maximum(own.prompt_length - start, 0),
        confidence=own.confidence,
        key=noise.sampler_keys(own.stream, start, step),
        temperature=as_float(own.temperature),
        time_schedule=own.time_schedule != 0,
        first_alone=own.first_alone != 0,
        constrained=own.constrained != 0,
        context=context,
    )
    return state, is_branch


def _context(
    slots: DeviceSlots,
    slot: Int32[Array, "blocks"],
    start: Int32[Array, "blocks"],
    first_guessed: Int32[Array, "blocks"],
    length: int,
) -> Int32[Array, "blocks context"]:
    """The `length` tokens before `start`. From the slot's own block on, those are speculative."""
    position = start[:, None] - length + jnp.arange(length)[None]
    offset = position - slots.of(slot).block_start[:, None]
    guessed = slots.speculative_tokens[slot[:, None], first_guessed[:, None] + offset]
    tokens = jnp.where(offset >= 0, guessed, slots.tokens[slot[:, None], position])
    return jnp.where(position >= 0, tokens, -1)


def run_sampler(
    samples: SampleTable, state: BlockState, parameters: SamplerParameters, spec: SamplerSpec
) -> Choices:
    """Runs a sampler that needs no logits. Any token that it chooses is the sampled or top one."""
    unread = jnp.zeros((*state.row.shape, spec.vocab_size))  # XLA never allocates these.
    decision = reveal_blocks(spec.traced.bind, parameters, state, samples, unread)
    tokens, logprobs = samples[TOKEN, state.row].astype(jnp.int32), samples[LOGPROB, state.row]
    if (chosen := decision.tokens) is not None:
        takes_top = (chosen == samples[TOP_TOKEN, state.row]) & ~jnp.isnan(logprobs)
        tokens = jnp.where(takes_top, chosen, tokens)
        logprobs = jnp.where(takes_top, samples[TOP_LOGPROB, state.row], logprobs)
    return Choices(decision, tokens, logprobs)


def run_sampler_on_logits(
    shards: Shards,
    samples: SampleTable,
    state: BlockState,
    parameters: SamplerParameters,
    source: tuple[Logits, Allowed, RowTable],
    spec: SamplerSpec,
) -> Choices:
    """Runs a sampler that needs logits. `source` has a row for every position of these blocks.

    A chosen token that is not allowed, such as the mask, is replaced by the sampled one.
    """
    (logits, allowed), row = shards.gather(source[:2], "tensor", axis=1), state.row
    settings = LogitRows.settings(source[2])

    def by_block(array: Shaped[Array, "rows ..."]) -> Shaped[Array, "blocks block_length ..."]:
        return array[: row.size].reshape(*row.shape, *array.shape[1:])

    logits = jnp.where(row[..., None] >= 0, by_block(logits), 0)
    decision = reveal_blocks(spec.traced.bind, parameters, state, samples, logits)
    tokens, logprobs = samples[TOKEN, row].astype(jnp.int32), samples[LOGPROB, row]
    if (chosen := decision.tokens) is not None:
        in_range = jnp.clip(chosen, 0, logits.shape[-1] - 1)
        usable = (chosen == in_range) & (allowed[by_block(settings.mask), in_range] != 0)
        differs = usable & (chosen != tokens) & ~jnp.isnan(logprobs)
        own = token_logprobs(logits, in_range, by_block(settings.temperature))
        tokens, logprobs = jnp.where(differs, chosen, tokens), jnp.where(differs, own, logprobs)
    return Choices(decision, tokens, logprobs)


def marked_choices(samples: SampleTable, state: BlockState) -> Choices:
    """The choices that `decide` has marked in the samples."""
    marked = samples[TOKEN, state.row].astype(jnp.int32)
    return Choices(Decision(marked >= 0), jnp.maximum(marked, ~marked), samples[LOGPROB, state.row])


@program("", "", "", "", "", donate=(0,), runs_sampler=True)
def decide(
    _: Shards,
    samples: SampleTable,
    slots: DeviceSlots,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    spec: SamplerSpec,
) -> SampleTable:
    """Runs the sampler and marks its choices in the samples. Each replica does all the work."""
    state, parameters, row = _read_members(slots, slot_rows, table, parameters, spec)
    return set_rows(samples, TOKEN, row, _marked(run_sampler(samples, state, parameters, spec)))


@program("", "", "", "", "", "logits", "allowed", "rows", donate=(0,), runs_sampler=True)
def decide_with_logits(
    shards: Shards,
    samples: SampleTable,
    slots: DeviceSlots,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    logits: Logits,
    allowed: Allowed,
    rows: RowTable,
    spec: SamplerSpec,
) -> SampleTable:
    """As `decide`, for a sampler that needs logits."""
    table = shards.own(table, "data")
    state, parameters, row = _read_members(slots, slot_rows, table, parameters, spec)
    choices = run_sampler_on_logits(
        shards, samples, state, parameters, (logits, allowed, rows), spec
    )
    row, tokens, logprobs = shards.gather((row, _marked(choices), choices.logprobs), "data")
    return set_rows(set_rows(samples, LOGPROB, row, logprobs), TOKEN, row, tokens)


def _marked(choices: Choices) -> Float[Array, "blocks block_length"]:
    return jnp.where(choices.decision.reveal, choices.tokens, ~choices.tokens).astype(jnp.float32)


def _read_members(
    slots: DeviceSlots,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    spec: SamplerSpec,
) -> tuple[BlockState, SamplerParameters, Int32[Array, "blocks block_length"]]:
    """The members' blocks and sampler parameters, and the rows that take their results."""
    members = Members(*table.T)
    state, is_branch = read_blocks(
        slots, slot_rows, members.slot, members.branch, spec.block_length, spec.traced
    )
    kept = (members.real != 0) & (is_branch | (members.branch == 0))
    own = tuple(leaf[members.slot] for leaf in parameters)
    return state, own, jnp.where(kept[:, None], state.row, -1)
