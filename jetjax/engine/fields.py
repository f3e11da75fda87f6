"""The layout of a slot, which the host and the device share.

A *slot* is the place of one running sequence in arrays of a fixed size. The host's arrays are in
the `SlotTable`, and the device's are in `DeviceSlots`. `spans_of` runs on both.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int32, UInt32

from jetjax.runtime.buckets import MAX_LOGIT_ROWS
from jetjax.sampling.cache_modes import sub_block_range
from jetjax.sampling.outcome import MASKED

type Column = Int[Any, "*slots"]  # A NumPy array on the host, and a JAX array on the device.

ANY_BLOCK = -1
_FEWEST_FOCUS_MASKS = 4
_SAMPLED = [("id", "i4"), ("logprob", "f4"), ("entropy", "f4"), ("step", "i4")]
REPORTED_TOKEN = np.dtype([*_SAMPLED, ("row", "i4")])  # A position in a step's report.
TOKEN_RECORD = np.dtype([*_SAMPLED, ("forced", "i4")])  # A position in the host's table.
STEP = _SAMPLED.index(("step", "i4"))  # The index of the step in both records.


class Progress(NamedTuple):
    """How far a sequence has come. The device's `advance` computes it anew in each step."""

    block_start: int = 0  # The start of the current block. Earlier tokens are final.
    block_step: int = 0  # Steps taken in the current block.
    total_steps: int = 0
    forward_passes: int = 0  # Passes that it has sampled from.
    num_masks: int = 0  # Masked positions in the current block.
    cached: int = 0  # Positions whose keys and values the next pass can reuse.
    num_speculative: int = 0  # Speculative tokens that are ready for the next pass.
    verifying: int = 0  # Whether those tokens verify a draft, so that the pass must include them.
    frontier_only: int = 0  # Under a grammar: report all that a step reveals, but keep one token.
    narrow_start: int = 0  # The part of the block that the next step runs alone.
    narrow_end: int = 0  # 0 if the step is not narrowed.
    narrow_masks: int = 0  # Masked positions in that part.
    done: int = 0  # Whether it has reached a stop token or the end of its last block.


class SlotFields(NamedTuple):
    """The rows of one `[fields, slots]` array. Floats are stored as their bits, flags as 0 or 1."""

    # The sequence's `Progress`.
    block_start: Column = 0
    block_step: Column = 0
    total_steps: Column = 0
    forward_passes: Column = 0
    num_masks: Column = 0
    cached: Column = 0
    num_speculative: Column = 0
    verifying: Column = 0
    frontier_only: Column = 0
    narrow_start: Column = 0
    narrow_end: Column = 0
    narrow_masks: Column = 0
    done: Column = 0

    # Its shape. These and the next two groups are written once, when it is admitted.
    prompt_length: Column = 0
    block_length: Column = 0
    sub_block_length: Column = 0
    canvas_end: Column = 0  # The end of its last block.
    template_end: Column = 0  # 0 if it has no template.
    noise_end: Column = 0  # Its sampler supplies the initial noise up to this position.
    mask_id: Column = 0
    guided: Column = 0  # Whether each pass also runs an unconditional branch.
    required_speculative: Column = 0  # The most speculative tokens that a pass must include.

    # The flags of its `CacheMode`.
    causal: Column = 0
    on_grid: Column = 0
    time_schedule: Column = 0
    quota_from_masks: Column = 0
    first_alone: Column = 0
    in_order: Column = 0
    seeded: Column = 0
    self_draft: Column = 0
    sub_block: Column = 0
    focus: Column = 0

    # Its sampling settings.
    denoising_steps: Column = 0
    extra_steps: Column = 0
    draft_threshold: Column = 0  # This and the next two are for `SelfDraft`.
    draft_steps: Column = 0  # The most passes that a draft takes.
    draft_adapter: Column = 0
    self_conditioning: Column = 0
    samples_filled: Column = 0  # Whether tokens are sampled at filled positions too.
    constrained: Column = 0  # Whether it has a grammar, and so fills blocks from the left.
    restricted: Column = 0  # Whether it has `allowed_token_ids`.
    biased: Column = 0  # Whether it has a `logit_bias`.
    tempered: Column = 0  # Whether its sampler has a `logit_temperature`.
    confidence: Column = 0  # An index into CONFIDENCES.
    temperature: Column = 0
    top_k: Column = 0
    top_p: Column = 0
    min_p: Column = 0
    repetition_penalty: Column = 0
    presence_penalty: Column = 0
    frequency_penalty: Column = 0
    cfg_scale: Column = 0
    stream_high: Column = 0  # The two halves of the number that its noise is derived from.
    stream_low: Column = 0
    earliest_stop: Column = 0  # The first position at which `min_tokens` allows a stop token.
    stop_0: Column = MASKED  # If it has more than four stop tokens, the host finds the others.
    stop_1: Column = MASKED
    stop_2: Column = MASKED
    stop_3: Column = MASKED

    # What the scheduler has decided for the next pass.
    capacity: Column = 0  # Positions that its pages hold.
    decoding: Column = 0  # Whether it runs its current block in every pass, without a chunk.
    speculative_room: Column = 0  # Optional speculative tokens that it may run.
    speculative_end: Column = 0  # The position that they must end by, even if its block moves on.
    chunk_start: Column = 0
    chunk_end: Column = 0  # 0 if it has no chunk.
    kv_len: Column = 0  # As in `Window`. It stays in force while the slot is decoding.
    masks_from: Column = 0  # As in `Window`, with 0 for None.
    chunk_samples: Column = 0  # Whether tokens are sampled from the chunk.
    # The block that the chunk was scheduled for. It is skipped if the slot is on another block.
    chunk_block: Column = 0

    @property
    def block_end(self) -> Column:
        return self.block_start + self.block_length

    @property
    def stream(self) -> tuple[UInt32[Any, "*slots"], UInt32[Any, "*slots"]]:
        return self.stream_high.view(np.uint32), self.stream_low.view(np.uint32)

    @property
    def focus_masks(self) -> Column:
        """How many masks the next step runs under `cache="focus"`.

        That is twice what a step is expected to reveal, by the quota or by the sequence's own
        record. A block's last step runs them all.
        """
        xp = self.block_step.__array_namespace__()
        revealed = self.block_end - self.num_masks - self.prompt_length
        by_record = -(-2 * revealed // xp.maximum(self.total_steps, 1))
        by_quota = 2 * -(-self.block_length // xp.maximum(self.denoising_steps, 1))
        wanted = xp.maximum(xp.maximum(by_record, by_quota), _FEWEST_FOCUS_MASKS)
        return xp.where(self.on_last_step, self.num_masks, xp.minimum(wanted, self.num_masks))

    @property
    def step_masks(self) -> Column:
        """The masked positions that the next step runs."""
        xp = self.block_step.__array_namespace__()
        masks = self.num_masks
        if xp is not np or self.focus.any():  # The host asks several times in every step.
            masks = xp.where(self.focus, self.focus_masks, masks)
        return xp.where(self.narrow_end, self.narrow_masks, masks)

    @property
    def step_end(self) -> Column:
        """Where the next step's tokens end. Unless `narrow_end` is set, the masks come last."""
        xp = self.block_step.__array_namespace__()
        left_out = self.num_masks - self.step_masks
        return xp.where(self.narrow_end, self.narrow_end, self.block_end - left_out)

    def shown_end(self, first_mask: Column) -> Column:
        """Where the masks that the sampler sees end. It and `first_mask` are block offsets."""
        xp = self.block_step.__array_namespace__()
        size = xp.where(self.seeding, 1, self.sub_block_length)
        _, end = sub_block_range(first_mask, size, self.block_length)
        return xp.minimum(end, self.step_end - self.block_start)

    @property
    def seeding(self) -> Bool[Any, "*slots"]:
        """Whether the next step runs only the text before the block, to sample the block's seed."""
        return (self.seeded != 0) & (self.block_step == 0) & (self.num_masks == self.block_length)

    @property
    def drafting(self) -> Bool[Any, "*slots"]:
        """Whether the next pass fills masks of a draft. The output's first token has no draft."""
        started = self.block_start > self.prompt_length
        return (self.self_draft != 0) & started & (self.verifying == 0)

    @property
    def due_speculative(self) -> Column:
        """The speculative tokens that the next pass must include."""
        return self.num_speculative * self.verifying + self.required_speculative * self.drafting

    @property
    def first_sampled(self) -> Column:
        """Under `samples_filled`, the block's first position that gets a row of logits."""
        xp = self.block_step.__array_namespace__()
        skipped = self.first_alone * (self.block_step > 0)
        return xp.maximum(self.block_start + skipped, self.prompt_length)

    @property
    def block_rows(self) -> Column:
        """How many rows of logits the current block needs."""
        xp = self.block_step.__array_namespace__()
        rows = xp.where(self.samples_filled, self.block_end - self.first_sampled, self.step_masks)
        return xp.where(self.seeding, 1, rows)

    @property
    def on_last_step(self) -> Bool[Any, "*slots"]:
        """Whether the next step is certain to end the block. An earlier step may end it too."""
        xp = self.block_step.__array_namespace__()
        total = self.denoising_steps + self.extra_steps
        last = xp.where(self.constrained, self.num_masks == 1, self.block_step + 1 >= total)
        return last & ~self.drafting

    @property
    def may_cross(self) -> Bool[Any, "*slots"]:
        """Whether a branch may take the first step of the next block.

        That step must run nothing but the finished block and masks, with no help from the host.
        """
        plain = (self.on_grid != 0) & (self.constrained == 0) & (self.template_end == 0)
        return plain & (self.block_end < self.canvas_end)


PROGRESS = slice(len(Progress._fields))
FIRST_REPORTED_TOKEN = PROGRESS.stop + 2  # A packed report has two counts after its progress.
STOPS = slice(SlotFields._fields.index("stop_0"), SlotFields._fields.index("capacity"))
assert SlotFields._fields[PROGRESS] == Progress._fields


def as_float(bits: Int32[Any, "*slots"]) -> Any:
    return bits.view(np.float32)


class Spans(NamedTuple):
    """The tokens that each slot runs in a pass."""

    start: Column
    end: Column  # Speculative tokens follow this position.
    num_speculative: Column
    length: Column  # All of the slot's tokens in the pass, or 0 if it does not run.
    rows: Column  # Its rows of logits, or 0 if it does not sample.
    first_row: Column  # Counted within its replica.


def spans_of(slots: SlotFields, size: int) -> Spans:
    """Each slot's span in a pass of `size` tokens per replica. Fields are `[*replicas, slots]`.

    The device lays out its batch by this rule. The host applies the same rule once it has read the
    previous report, and so knows the batch without asking the device.

    Scheduled chunks always fit. Decoding slots share the rest, and one that finds no room waits for
    the next pass.
    """
    xp = slots.chunk_start.__array_namespace__()
    foreseen = (slots.chunk_block == slots.block_start) | (slots.chunk_block == ANY_BLOCK)
    has_chunk = (slots.chunk_end > 0) & foreseen
    decoding = (slots.chunk_end == 0) & (slots.decoding != 0)
    start = xp.where(has_chunk, slots.chunk_start, slots.cached)
    end = xp.where(slots.seeding, slots.block_start, slots.block_end - slots.causal)
    end = xp.where(has_chunk, slots.chunk_end, end)
    samples = decoding | (slots.chunk_samples != 0)
    start = xp.where(slots.narrow_end, slots.narrow_start, start)
    end = xp.where(samples & ((slots.sub_block | slots.focus) != 0), slots.step_end, end)
    # A causal model's speculative tokens are drafts, which the host writes along with their room.
    room = slots.speculative_room
    # If the block has ended since the room was given, the next block takes a branch's place.
    branches = xp.minimum(slots.num_speculative, xp.minimum(room, slots.speculative_end - end))
    optional = xp.where(slots.causal, room, xp.maximum(branches, 0))
    speculative = xp.where(slots.required_speculative, slots.due_speculative, optional) * samples

    able = (slots.done == 0) & (end + speculative <= slots.capacity)
    # Under a grammar, each draft that is verified takes one of a replica's spare vocabulary masks.
    vocab_masks = speculative * slots.self_draft * slots.constrained * slots.verifying * decoding
    able &= (vocab_masks == 0) | ((vocab_masks * able).cumsum(axis=-1) <= MAX_LOGIT_ROWS)
    length = ((end - start) * (1 + slots.guided) + speculative) * able
    left = size - (length * has_chunk).sum(axis=-1, keepdims=True)
    runs = able & (has_chunk | decoding & ((length * decoding).cumsum(axis=-1) <= left))
    rows = (slots.block_rows + speculative) * (runs & samples)
    return Spans(start, end, speculative * runs, length * runs, rows, rows.cumsum(axis=-1) - rows)
