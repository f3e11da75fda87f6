"""`SlotTable`: the one owner of every sequence's tokens and progress on the host."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, Int32, Shaped

from jetjax.engine.fields import (
    ANY_BLOCK,
    FIRST_REPORTED_TOKEN,
    PROGRESS,
    REPORTED_TOKEN,
    STEP,
    STOPS,
    TOKEN_RECORD,
    Progress,
    SlotFields,
    Spans,
    spans_of,
)
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.sequence import Sequence
from jetjax.sampling.cache_modes import Window, first_block_start
from jetjax.sampling.noise import stream_for_sample
from jetjax.sampling.outcome import MASKED
from jetjax.sampling.speculation import SelfDraft

type SlotMask = Bool[np.ndarray, "slots"]
type SlotList = Int[np.ndarray, "members"]  # *Members* are the slots that one launch advances.
type TokenRecords = Shaped[np.ndarray, "_positions"]  # A `TOKEN_RECORD` for each position.
type Edits = Int32[np.ndarray, "4 edits"]  # Each has a `DeviceArray`, a slot, a column and a value.

DEVICE_STOP_IDS = STOPS.stop - STOPS.start  # How many stop tokens the device can look for.
_CAPACITY = SlotFields._fields.index("capacity")
_FLOAT_SETTINGS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "cfg_scale",
)


class DeviceArray(enum.IntEnum):
    """The arrays on the device that an edit can write to."""

    FIELDS, PAGES, TOKENS, TEMPLATE, SPECULATIVE_TOKENS, SLIDING_PAGES = range(6)


class Report(NamedTuple):
    """What a step did to some slots on the device."""

    slots: SlotList
    progress: Int32[np.ndarray, "members progress"]
    # A `REPORTED_TOKEN` for each position from where the block started. Its step is 0 if the
    # position did not change.
    tokens: Int32[np.ndarray, "members width 5"]
    proposed: Int32[np.ndarray, "members"]  # Drafts or guesses that the pass checked.
    accepted: Int32[np.ndarray, "members"]
    sampler_records: Any = None  # The members' `Decision.record`, with a first axis of members.

    @classmethod
    def unpack(cls, slots: SlotList, packed: Int32[np.ndarray, "members words"]) -> "Report":
        words = REPORTED_TOKEN.itemsize // 4
        tokens = packed[:, FIRST_REPORTED_TOKEN:].copy().reshape(len(slots), -1, words)
        proposed, accepted = packed[:, PROGRESS.stop : FIRST_REPORTED_TOKEN].T
        return cls(slots, packed[:, PROGRESS], tokens, proposed, accepted)

    @property
    def token_fields(self) -> Shaped[np.ndarray, "members width"]:
        """`tokens`, with their columns by name."""
        return self.tokens.view(REPORTED_TOKEN)[..., 0]

    @property
    def fields(self) -> SlotFields:
        """`progress`, with its columns by name."""
        return SlotFields(*self.progress.T)

    def select(self, kept: Bool[np.ndarray, "members"]) -> "Report":
        return self if kept.all() else jax.tree.map(lambda part: part[kept], self)


@dataclasses.dataclass(frozen=True)
class Batch:
    """A pass as the device ran it. The host knows it once it has read the previous report."""

    spans: Spans  # By replica and slot.
    num_speculative: Int[np.ndarray, "slots"]  # This and the next are from `spans`, flattened.
    first_row: Int[np.ndarray, "slots"]
    version: Int[np.ndarray, "slots"]  # Each slot's at launch, or -1 if it has no rows of logits.
    current_version: Int[np.ndarray, "slots"]  # A live view of the table's versions.

    @property
    def sampling(self) -> SlotMask:
        """The slots to sample, without those that the host has edited since the launch."""
        return self.version == self.current_version


class HostWrite(NamedTuple):
    """Tokens and progress that the host has worked out itself."""

    progress: Progress
    first: int  # The position of the first of `records`.
    records: list[tuple[Any, ...]]  # Each is a `TOKEN_RECORD`.
    # Whether the device's slot already holds the same. If not, its pass in flight becomes stale.
    device_agrees: bool


class _Parked(NamedTuple):
    """The state of a sequence that has no slot."""

    progress: Progress
    tokens: TokenRecords
    forward_tokens: int = 0


class SlotTable:
    """Holds the tokens and progress of all sequences. Nothing else on the host can write them.

    A running sequence has a slot, so that a step's report reaches all sequences in a few array
    operations. A waiting sequence is *parked*. Everyone may read the public arrays, which are
    read-only views. `take_edits` returns the writes that bring the device's copy up to date.

    The device runs one pass ahead of the host. When the host changes a slot's progress, the table
    raises the slot's *version*. That makes the slot's part of the pass in flight *stale*, and its
    result is ignored.

    Ctrl-C can stop any method at any line. So a block becomes final in one assignment, a sequence's
    state is always copied before its old place is given up, and `rewind` needs only final tokens.
    """

    def __init__(self, config: ResolvedConfig) -> None:
        count = config.num_slots
        self._config = config
        self._table = np.zeros((len(SlotFields._fields), count), np.int32)
        self._fields = SlotFields(*self._table)
        self._tokens = np.zeros((count, config.slot_length), TOKEN_RECORD)
        self._forward_tokens = np.zeros(count, np.int64)
        self._sequences = np.full(count, None)
        self._occupied = np.zeros(count, bool)
        self._version = np.zeros(count, np.int64)
        self._hook_slots: dict[type, SlotMask] = defaultdict(lambda: np.zeros(count, bool))
        self._slot_of: dict[Sequence, int] = {}
        self._parked: dict[Sequence, _Parked] = {}  # A sequence that has not started is in neither.

        # The device's fields, as the edits and reports so far have left them.
        self._on_device = self._table.copy()
        by_replica = self._on_device.reshape(len(self._table), config.replicas, -1)
        self._device_fields = SlotFields(*by_replica)
        self._device_is_unknown = True
        self._progress_dirty = np.zeros(
            count, bool
        )  # Slots whose progress the device must be sent.
        # By array and slot: the first column to write, and the values.
        self._pending_writes: dict[tuple[DeviceArray, int], tuple[int, Any]] = {}

        self.array = _read_only(self._table)
        self.fields = SlotFields(*self.array)
        self.tokens = _read_only(self._tokens)
        self.sequences: Any = _read_only(self._sequences)
        self.occupied: SlotMask = _read_only(self._occupied)
        self.version = _read_only(self._version)

    # Reading one sequence, whether it is running or waiting.

    def slot_of(self, sequence: Sequence) -> int:
        """The slot of a running sequence."""
        return self._slot_of[sequence]

    def has_started(self, sequence: Sequence) -> bool:
        """False while a sequence has no state. It gets one late, so that a long queue is small."""
        return sequence in self._slot_of or sequence in self._parked

    def progress(self, sequence: Sequence) -> Progress:
        if (slot := self._slot_of.get(sequence)) is not None:
            return Progress._make(self._table[PROGRESS, slot].tolist())
        return self._parked_state(sequence).progress

    def records(self, sequence: Sequence) -> TokenRecords:
        """A record for each position of the prompt and of the completion."""
        if (slot := self._slot_of.get(sequence)) is not None:
            return self.tokens[slot, : sequence.canvas_end]
        return _read_only(self._parked_state(sequence).tokens)

    def token_ids(self, sequence: Sequence) -> Int32[np.ndarray, "canvas"]:
        """The id at each position, or MASKED."""
        return self.records(sequence)["id"]

    def num_final(self, sequence: Sequence) -> int:
        """How many generated tokens are in finished blocks."""
        if (slot := self._slot_of.get(sequence)) is not None:
            block_start = self._fields.block_start.item(slot)
        else:
            block_start = self.progress(sequence).block_start if sequence in self._parked else 0
        return max(block_start - sequence.prompt_length, 0)

    def forward_tokens(self, sequence: Sequence) -> int:
        """How many tokens the model has run for the sequence."""
        if (slot := self._slot_of.get(sequence)) is not None:
            return self._forward_tokens.item(slot)
        return self._parked_state(sequence).forward_tokens

    def slots_with(self, hook: type) -> SlotMask | None:
        """The slots whose sequences use a hook. None if no sequence has used it yet."""
        return self._hook_slots.get(hook)

    # Moving sequences in and out of slots.

    def admit(self, sequence: Sequence, cached: int) -> None:
        """Moves a sequence into a free slot of its replica, with `cached` tokens already cached."""
        per_replica, request = self._config.slots_per_replica, sequence.request
        first = sequence.replica * per_replica
        slot = first + int(self._occupied[first : first + per_replica].argmin())
        parked = self._parked_state(sequence)
        self._table[:, slot] = _settings_of(sequence)
        self._table[PROGRESS, slot] = parked.progress._replace(cached=cached)
        self._tokens[slot, : sequence.canvas_end] = parked.tokens
        self._forward_tokens[slot] = parked.forward_tokens
        self._slot_of[sequence] = slot
        del self._parked[sequence]

        self._sequences[slot] = sequence
        self._occupied[slot] = True
        for hook in sequence.hook_states:
            self._hook_slots[hook][slot] = True
        if len(given := request.template if len(request.template) else _first_noise(sequence)):
            self._pending_writes[DeviceArray.TEMPLATE, slot] = (sequence.prompt_length, given)
        self._resend(slot, first_changed=0)

    def park(self, sequence: Sequence) -> None:
        """Frees a sequence's slot. The sequence keeps its tokens, but none of them is cached."""
        if sequence not in self._slot_of:
            return
        progress = self.progress(sequence)
        progress = progress._replace(
            cached=0,
            num_speculative=0,
            verifying=0,
            narrow_end=0,
            # The draft is lost, so the pass that sampled it will be repeated.
            forward_passes=progress.forward_passes - progress.verifying,
        )
        tokens = self.records(sequence).copy()
        self._parked[sequence] = _Parked(progress, tokens, self.forward_tokens(sequence))
        self._free_slot(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._slot_of:
            self._free_slot(sequence)
        self._parked.pop(sequence, None)

    def rewind(self, sequence: Sequence) -> None:
        """Parks a sequence at the start of its current block.

        Noise depends only on the seed, the position and the step, so the block will come out the
        same.
        """
        if not self.has_started(sequence):
            return
        self.park(sequence)
        progress, tokens, forward_tokens = self._parked[sequence]
        first = max(progress.block_start, sequence.prompt_length)
        _blank(sequence, tokens, first)
        sequence.history.forget_from(progress.block_start)
        last_write = int(tokens["step"][:first].max(initial=0))
        start = _next_block_with_masks(sequence, tokens, progress.block_start)
        rewound = Progress(
            block_start=start,
            total_steps=max(sequence.history.block_ends.values(), default=last_write),
            forward_passes=progress.forward_passes,
            num_masks=sequence.initial_masks(start),
        )
        self._parked[sequence] = _Parked(rewound, tokens, forward_tokens)

    def reset(self, kept: Collection[Sequence]) -> None:
        """Parks the `kept` sequences and forgets all else, whatever state the table was left in."""
        for sequence in kept:
            self.park(sequence)
        self._parked = {each: self._parked[each] for each in kept if each in self._parked}
        self._slot_of, self._pending_writes = {}, {}
        self._hook_slots.clear()
        self._table[:] = 0
        self._sequences[:] = None
        self._occupied[:] = False
        self._version += 1
        self._device_is_unknown = True

    # The scheduler's decisions for the next pass.

    def clear_chunks(self) -> None:
        self._fields.chunk_end[:] = 0
        self._fields.speculative_room[:] = 0

    def set_chunk(
        self,
        slot: int,
        positions: range,
        window: Window,
        block_start: int | None,
        *,
        samples: bool,
        then_decodes: bool,
    ) -> None:
        """Has a slot run `positions` of `window`, if it is on that block. None means any block."""
        fields = self._fields
        fields.chunk_start[slot] = positions.start
        fields.chunk_end[slot] = positions.stop
        fields.chunk_samples[slot] = samples
        fields.chunk_block[slot] = ANY_BLOCK if block_start is None else block_start
        fields.kv_len[slot] = window.kv_len
        fields.masks_from[slot] = window.masks_from or 0
        fields.decoding[slot] = then_decodes

    def set_speculative(self, slot: int, start: int, count: int, drafts: list[int] | None) -> None:
        """Lets a slot run `count` tokens from `start` on: `drafts`, or the device's branches."""
        self._fields.speculative_room[slot] = count
        if drafts is None:
            self._fields.speculative_end[slot] = start + count
        else:
            self._pending_writes[DeviceArray.SPECULATIVE_TOKENS, slot] = (0, drafts[:count])

    def set_pages(
        self, slot: int, pages: list[int], sliding_pages: list[int], sliding_start: int
    ) -> None:
        """Updates a slot's row of the page table. `sliding_pages` are the sliding layers'."""
        page_size = self._config.page_size
        known = (
            0 if self._progress_dirty[slot] else self._on_device.item(_CAPACITY, slot) // page_size
        )
        self._pending_writes[DeviceArray.PAGES, slot] = (known, pages[known:])
        if sliding_pages:
            column = self._config.table_width + sliding_start
            self._pending_writes[DeviceArray.SLIDING_PAGES, slot] = (column, list(sliding_pages))
        self._fields.capacity[slot] = len(pages) * page_size

    def take_edits(self) -> Edits:
        """The writes that bring the device's slots up to date."""
        changed = self._table != self._on_device
        changed[PROGRESS] = self._progress_dirty  # In other slots the device is ahead of the host.
        if self._device_is_unknown:
            changed[:] = True
            self._device_is_unknown = False
        if not (changed.any() or self._pending_writes):
            return np.empty((4, 0), np.int32)
        field, slot = changed.nonzero()
        self._on_device[field, slot] = values = self._table[field, slot]
        parts: list[Any] = [np.stack([np.full_like(slot, DeviceArray.FIELDS), slot, field, values])]
        for (array, own), (first, run) in self._pending_writes.items():
            part = np.empty((4, len(run)), np.int32)
            part[0], part[1], part[2], part[3] = array, own, np.arange(first, first + len(run)), run
            parts.append(part)
        self._progress_dirty[:] = False
        self._pending_writes = {}
        return np.concatenate(parts, axis=1, dtype=np.int32)

    # What came of a pass.

    def device_spans(self, size: int) -> Spans:
        """What the device runs in a pass of `size` tokens, once earlier reports are applied."""
        return spans_of(self._device_fields, size)

    def count_pass(self, lengths: Int[np.ndarray, "slots"]) -> None:
        """Counts each slot's tokens in a pass. A decoding slot has now cached its final blocks."""
        self._forward_tokens += lengths
        fields = self._fields
        decoded = (lengths > 0) & (fields.chunk_end == 0)
        np.copyto(fields.cached, fields.block_start - fields.self_draft, where=decoded)

    def record_cached(self, slot: int, cached: int) -> None:
        self._fields.cached[slot] = max(self._fields.cached[slot], cached)

    def apply(self, report: Report, corrected: Collection[Sequence] = ()) -> None:
        """Takes in a step's tokens and progress, except for the `corrected` sequences.

        The report must still include those. The pass in flight runs them as the device left them,
        and their spans decide where the rows of all later slots lie.
        """
        self._on_device[PROGRESS, report.slots] = report.progress.T
        if corrected:
            sequences = self._sequences[report.slots]
            report = report.select(np.array([each not in corrected for each in sequences]))
        member, offset = report.tokens[..., STEP].nonzero()
        slot = report.slots[member]
        words = self._tokens.view(np.int32).reshape(*self._tokens.shape, -1)
        words[slot, self._fields.block_start[slot] + offset, :4] = report.tokens[member, offset, :4]
        # This assignment makes blocks final, so it comes last.
        self._table[PROGRESS, report.slots] = report.progress.T
        if self._fields.template_end.any():
            self._skip_given_blocks(report.slots)

    def correct(self, sequence: Sequence, write: HostWrite) -> None:
        progress, first, records, device_agrees = write
        if (slot := self._slot_of.get(sequence)) is None:
            parked = self._parked_state(sequence)
            parked.tokens[first : first + len(records)] = records
            self._parked[sequence] = parked._replace(progress=progress)
            return
        old_start = self._fields.block_start.item(slot)
        self._tokens[slot, first : first + len(records)] = records
        self._table[PROGRESS, slot] = progress
        if not device_agrees:
            self._resend(slot, old_start)

    def _skip_given_blocks(self, slots: SlotList) -> None:
        """Moves each sequence with a template past the blocks that have no hole."""
        fields = self._fields
        at_new_block = (fields.template_end[slots] > 0) & (fields.block_step[slots] == 0)
        for sequence in self._sequences[slots[at_new_block]]:
            progress = self.progress(sequence)
            start = _next_block_with_masks(sequence, self.records(sequence), progress.block_start)
            if start > progress.block_start:
                skipped = progress._replace(
                    block_start=start,
                    num_masks=sequence.initial_masks(start),
                    done=start >= sequence.canvas_end,
                )
                self.correct(sequence, HostWrite(skipped, start, [], device_agrees=False))

    def _parked_state(self, sequence: Sequence) -> _Parked:
        if sequence not in self._parked:
            self._parked[sequence] = _initial_state(sequence)
        return self._parked[sequence]

    def _free_slot(self, sequence: Sequence) -> None:
        slot = self._slot_of.pop(sequence)
        self._table[:, slot] = 0
        self._sequences[slot] = None
        self._occupied[slot] = False
        for hook in sequence.hook_states:
            self._hook_slots[hook][slot] = False
        self._version[slot] += 1
        self._progress_dirty[slot] = True

    def _resend(self, slot: int, first_changed: int) -> None:
        """Has the next edits overwrite a slot's progress, and its tokens from `first_changed`."""
        fields = self._fields
        self._version[slot] += 1
        self._progress_dirty[slot] = True
        fields.decoding[slot] = False
        block_end = fields.block_start[slot] + fields.block_length[slot]
        ids = self._tokens["id"][slot, first_changed : min(block_end, fields.canvas_end[slot])]
        self._pending_writes[DeviceArray.TOKENS, slot] = (first_changed, ids.copy())


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _initial_state(sequence: Sequence) -> _Parked:
    tokens = np.zeros(sequence.canvas_end, TOKEN_RECORD)
    tokens["id"][: sequence.prompt_length] = sequence.request.prompt
    _blank(sequence, tokens, sequence.prompt_length)
    from_zero = sequence.cache_mode.from_zero
    start = first_block_start(sequence.prompt_length, sequence.block_length, grid=from_zero)
    return _Parked(Progress(block_start=start, num_masks=sequence.initial_masks(start)), tokens)


def _blank(sequence: Sequence, tokens: TokenRecords, first: int) -> None:
    """Resets the positions from `first` on to masks, or to the tokens that a template gives."""
    tokens[first:] = (MASKED, 0, 0, 0, False)
    given = sequence.request.template[first - sequence.prompt_length :]
    tokens["id"][first : first + len(given)] = given
    tokens["forced"][first : first + len(given)] = given != MASKED


def _next_block_with_masks(sequence: Sequence, tokens: TokenRecords, block_start: int) -> int:
    """The start of the first block from `block_start` on with a mask, or else `canvas_end`."""
    if not len(template := sequence.request.template):
        return block_start
    holes = tokens["id"][block_start : sequence.prompt_length + len(template)] == MASKED
    if not holes.any():
        return sequence.canvas_end
    return block_start + int(holes.argmax()) // sequence.block_length * sequence.block_length


def _first_noise(sequence: Sequence) -> Int32[np.ndarray, "given"]:
    return sequence.request.first_noise[: sequence.canvas_end - sequence.prompt_length]


def _settings_of(sequence: Sequence) -> SlotFields:
    """The fields of a sequence that never change."""
    request, config, mode = sequence.request, sequence.request.config, sequence.cache_mode
    prompt_length, block_length = sequence.prompt_length, sequence.block_length
    assert config.seed is not None
    stream = stream_for_sample(config.seed, sequence.sample_index)
    stream_high, stream_low = np.array(divmod(stream, 2**32), np.uint32).view(np.int32)
    with np.errstate(over="ignore"):
        floats = np.array([getattr(config, name) for name in _FLOAT_SETTINGS], np.float32)
    min_tokens = min(config.min_tokens, sequence.canvas_end)
    values: dict[str, Any] = {
        "prompt_length": prompt_length,
        "block_length": block_length,
        "sub_block_length": min(config.sub_block_length or block_length, block_length),
        "canvas_end": sequence.canvas_end,
        "template_end": prompt_length + len(request.template) if len(request.template) else 0,
        "noise_end": prompt_length + len(_first_noise(sequence)),
        "mask_id": request.mask_id or 0,
        "guided": sequence.guided,
        "required_speculative": request.required_speculative,
        "causal": mode.causal,
        "on_grid": mode.on_grid,
        "time_schedule": mode.time_schedule,
        "quota_from_masks": mode.quota_from_masks,
        "first_alone": mode.first_alone,
        "in_order": mode.in_order,
        "seeded": mode.seeded,
        "self_draft": mode.self_draft,
        "sub_block": mode.sub_block,
        "focus": mode.focus,
        "denoising_steps": request.num_steps,
        "extra_steps": request.sampler.extra_steps,
        "self_conditioning": request.sampler.traced.conditions,
        "samples_filled": request.sampler.traced.samples_filled,
        "constrained": request.grammar is not None,
        "restricted": config.allowed_token_ids is not None,
        "biased": config.logit_bias is not None,
        "tempered": request.logit_temperatures is not None,
        "confidence": request.confidence,
        "top_k": config.top_k,
        "stream_high": stream_high,
        "stream_low": stream_low,
        "earliest_stop": prompt_length + min_tokens if min_tokens else 0,
    }
    if isinstance(method := config.speculation, SelfDraft):
        values["draft_threshold"] = np.float32(method.threshold).view(np.int32)
        values |= {"draft_steps": config.denoising_steps, "draft_adapter": method.adapter}
    values.update(zip(_FLOAT_SETTINGS, floats.view(np.int32), strict=True))
    values.update(zip(SlotFields._fields[STOPS], sorted(sequence.stop_ids), strict=False))
    return SlotFields(**values)
