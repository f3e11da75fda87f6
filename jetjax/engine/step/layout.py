"""Lays out a pass from the slots: a flat batch of tokens, what each attends to, and the logit rows.

Under guidance, a slot's span is followed by its *unconditional branch*: the same positions with the
prompt masked. That branch's keys lie after the canvas in the slot's own pages, so the scheduler can
treat the two as one sequence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jetjax.engine.fields import SlotFields, Spans
from jetjax.engine.step.state import DeviceSlots, LogitRows, RowTable, no_stop_mask, own_mask
from jetjax.model import masks
from jetjax.model.attention import PagedAttention, paged_layout
from jetjax.model.shards import Shards
from jetjax.sampling import noise
from jetjax.sampling.outcome import MASKED
from pallas_kernels.attention import Pages, spread
from pallas_kernels.backends import Backends

type ByToken = Int32[Array, "tokens"]

# While a slot is `verifying`, its first branch is the drafted block, read from left to right.
# Its second is masks, each of which sees the draft up to its own position.
DRAFT_BRANCH, TARGET_BRANCH = 1, 2


class PassTokens(NamedTuple):
    """Where each token of a replica's pass comes from."""

    real: Bool[Array, "tokens"]  # False for padding.
    slot: ByToken
    own: SlotFields  # The fields of the token's slot.
    span: Spans
    place: ByToken  # Its position, counting speculative tokens as if they went on from the span.
    speculative_index: ByToken  # Its index among the slot's speculative tokens, or negative.
    branch: ByToken  # Branches count from 1. The slot's own block is 0.
    in_next_block: Bool[Array, "tokens"]  # Whether its branch continues the branch before it.
    position: ByToken
    unconditional: Bool[Array, "tokens"]

    @property
    def in_draft(self) -> Bool[Array, "tokens"]:
        """Whether the token is in a block that `SelfDraft` is drafting. The seed is too."""
        return self.real & self.own.drafting & (self.position >= self.own.block_start - 1)


class Paging(NamedTuple):
    """Turns what each token sees into attention over pages."""

    shards: Shards
    tokens: PassTokens
    spans: Spans
    backends: Backends
    max_branches: int

    def attention(
        self,
        page_table: Int32[Array, "slots width"],
        pages: Pages,
        group_size: int,
        stored: ByToken,
        prefix_end: ByToken,
        own_start: ByToken,
        own_end: ByToken,
        displacement: ByToken | None = None,
    ) -> PagedAttention:
        (num_pages, _, _, page_size, _), tokens = pages.shape, self.tokens
        page = jnp.where(tokens.real, page_table[tokens.slot, stored // page_size], num_pages)
        ranges = masks.KeyRanges(prefix_end, own_start, own_end)
        own_table = self.shards.own(page_table, "data")
        most_branches = 0 if displacement is None else self.max_branches
        displacement = displacement if most_branches else None
        keys = paged_layout(
            ranges, own_table, self.spans.length, group_size, displacement, most_branches
        )
        slots = page * page_size + stored % page_size
        return PagedAttention(keys, slots, self.backends, positions=tokens.position)


def locate_tokens(
    slots: DeviceSlots, spans: Spans, first_slot: Int32[Array, ""] | int, size: int
) -> PassTokens:
    index, offset = spread(spans.length, size)
    real, index = index < len(spans.length), jnp.minimum(index, len(spans.length) - 1)
    own, span = slots.of(first_slot + index), Spans(*jnp.stack(spans)[:, index])
    unconditional = real & (own.guided != 0) & (offset >= span.end - span.start)
    place = jnp.where(real, span.start + offset - unconditional * (span.end - span.start), 0)
    speculative_index = jnp.where(real, place - span.end, -1)
    length = jnp.maximum(own.block_length, 1)
    in_branch = (speculative_index >= 0) & (own.causal == 0)
    branch = jnp.where(in_branch, 1 + speculative_index // length, 0)
    in_next_block = slots.in_next_block(first_slot + index, branch)
    position = place - (branch - in_next_block) * length
    return PassTokens(
        real,
        first_slot + index,
        own,
        span,
        place,
        speculative_index,
        branch,
        in_next_block,
        position,
        unconditional,
    )


def token_ids(slots: DeviceSlots, tokens: PassTokens) -> ByToken:
    """The id of each token of the pass, with MASKED for a mask."""
    own = tokens.own
    known_end = jnp.where((own.chunk_end > 0) & (own.masks_from > 0), own.masks_from, own.block_end)
    given = slots.given(tokens.slot, tokens.place)
    ids = jnp.where(tokens.place < known_end, slots.tokens[tokens.slot, tokens.place], given)
    in_prompt = (tokens.place < own.prompt_length) | (given != MASKED)
    ids = jnp.where(tokens.unconditional & in_prompt, MASKED, ids)
    speculative_ids = slots.speculative_tokens[tokens.slot, tokens.speculative_index]
    speculative_ids = jnp.where(own.drafting & (own.block_step == 0), MASKED, speculative_ids)
    return jnp.where(tokens.speculative_index >= 0, speculative_ids, ids)


def visible_keys(tokens: PassTokens) -> tuple[ByToken, ByToken, ByToken, ByToken, ByToken]:
    """Each token's position in the cache, and then its bounds and displacement in a `Layout`."""
    own, position = tokens.own, tokens.position
    branch = tokens.branch - tokens.in_next_block  # A finished block and the next move as one.
    # Most tokens see to the end of their block, or to `kv_len`.
    grid = jnp.maximum(own.block_length * own.on_grid, 1)
    grid = jnp.where((own.seeded != 0) & (position < own.block_start), 1, grid)
    block_end = masks.block_end(position, grid, own.block_start)
    block_end = jnp.where(tokens.in_draft, own.block_start + own.required_speculative, block_end)
    block_end = jnp.where(own.focus, jnp.minimum(block_end, own.step_end), block_end)
    prefix_end = jnp.maximum(block_end, own.kv_len) * tokens.real

    # A draft takes the block's place in the cache, so that a prefix can end inside it.
    verifying = tokens.real & (own.verifying != 0) & (position >= own.block_start)
    verifying &= own.causal == 0  # Drafts that a causal pass verifies simply follow the text.
    stored_as = jnp.where(verifying & (branch <= DRAFT_BRANCH), DRAFT_BRANCH - branch, branch)
    stored = position + stored_as * own.block_length
    draft, target = (verifying & (branch == each) for each in (DRAFT_BRANCH, TARGET_BRANCH))

    # A branch sees what comes before the block, any branch that it continues, and itself.
    apart = verifying | (branch > 0)
    first = own.block_start + stored_as * own.block_length
    prefix_end = jnp.where(target, position, jnp.where(apart, own.block_start, prefix_end))
    own_start = jnp.where(target, stored, first) * apart
    end = first + own.block_length * (1 + tokens.in_next_block)
    own_end = jnp.where(draft | target, stored + 1, end) * apart

    unconditional, shift = tokens.unconditional, tokens.unconditional * own.canvas_end
    return (
        stored + shift,
        prefix_end * ~unconditional,
        own_start + shift,
        own_end + shift + prefix_end * unconditional,
        branch * own.block_length * ~verifying,
    )


def logit_rows(
    slots: DeviceSlots,
    tokens: PassTokens,
    shift: int,
    first_row: Int32[Array, ""] | int,
    capacity: int,
) -> RowTable:
    """A row for each token that predicts a sampled position, and for each speculative token."""
    own, speculative_index, branch = tokens.own, tokens.speculative_index, tokens.branch
    is_speculative = speculative_index >= 0
    predicts_next = (own.causal != 0) | own.seeding | bool(shift)
    position = tokens.position + (predicts_next & ~(own.drafting & is_speculative))
    in_block = (position >= own.block_start) & (position < own.step_end)
    masked = slots.tokens[tokens.slot, position] == MASKED
    sampled = jnp.where(own.samples_filled, position >= own.first_sampled, masked)
    sampled &= in_block & ~tokens.unconditional
    has_row = tokens.real & (tokens.span.rows > 0) & (sampled | is_speculative)
    row = has_row.cumsum(dtype=jnp.int32) - 1
    # A branch's filled positions keep their place in the table, and are left as padding.
    masked_in_branch = slots.speculative_tokens[tokens.slot, speculative_index] == MASKED
    wanted = has_row & ((branch == 0) | masked_in_branch)

    target = (own.verifying != 0) & (branch == TARGET_BRANCH)
    step = jnp.where(branch > 0, slots.branch_steps[tokens.slot, branch - 1], own.block_step)
    step *= own.causal == 0  # A draft shares its noise with the token that it is compared to.
    high, low = (
        jnp.where(target, *pair)
        for pair in zip(noise.stream_for_verifying(own.stream), own.stream, strict=True)
    )
    keys = noise.token_keys((high, low), position, step).view(jnp.int32)

    mask = own.restricted * own_mask(tokens.slot)
    mask = jnp.where(position < own.earliest_stop, no_stop_mask(tokens.slot), mask)
    at_frontier = (own.constrained != 0) & (row == tokens.span.first_row + own.drafting)
    seen_from = jnp.maximum(branch - tokens.in_next_block - 1, 0) * own.block_length * ~target
    seen_to = jnp.where(branch > 0, seen_from + own.block_length, speculative_index + 1)
    seen_to *= ~own.drafting
    rows = LogitRows(
        row=first_row + row,
        source=jnp.arange(len(row)),
        slot=tokens.slot,
        position=position,
        temperature=own.temperature,
        top_k=own.top_k,
        top_p=own.top_p,
        mask=jnp.where(at_frontier, own_mask(tokens.slot), mask),
        key_high=keys[:, 0],
        key_low=keys[:, 1],
        seen_from=seen_from,
        seen_to=jnp.where(target, position - own.block_start, seen_to),
    )
    # Fused into the scatter, the columns would make one kernel that takes a second to compile.
    table = jnp.stack(jax.lax.optimization_barrier(rows), axis=1)
    padding = jnp.tile(np.array(LogitRows(), np.int32)[None], (capacity, 1))
    return padding.at[jnp.where(wanted, row, capacity)].set(table, mode="drop")
