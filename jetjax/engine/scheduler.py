"""`Scheduler`: continuous batching, chunked prefill, prefix caching and preemption.

Decoding sequences get their tokens first. Chunks and pages go to the oldest sequence first, and a
sequence can preempt only younger ones. The oldest fits the cache alone, and an otherwise empty pass
always takes a whole block, so every step makes progress.

A running sequence takes part in a pass in one of two ways:

- It gets a *chunk*: a range of positions that the scheduler picks. Prefill works this way, and so
  does every step under a cache mode that reruns earlier tokens.
- It is *decoding*: the device runs its current block without being told, along with the previous
  block if that has just ended. The scheduler only reserves tokens and pages, for all slots at once.

The next pass is scheduled while the result of the last step is still *in flight*. A decoding slot
needs nothing but room for the block that may follow. For a chunk, the scheduler guesses that only a
block's last step ends the block. If the guess is wrong, the device skips the chunk.
"""

import dataclasses
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from jetjax.engine.buckets import PassBuckets
from jetjax.engine.fields import Progress, SlotFields
from jetjax.engine.pages import PageAllocator, SlidingWindowAllocator
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import Batch, SlotMask, SlotTable
from jetjax.sampling.cache_modes import Window

type BySlot = Int[np.ndarray, "slots"]


class Chunk(NamedTuple):
    """The positions of one sequence that a pass runs: its window, or the next part of it.

    A window starts where the cached tokens end. So a finished block runs again beside the first
    step of the next block, which commits its keys and values without a pass of its own.
    """

    sequence: Sequence
    start: int
    end: int
    window: Window
    num_verifying: int = 0  # Speculative tokens that must run beside the end of the window.

    @property
    def samples(self) -> bool:
        return self.end == self.window.end and self.window.masks_from is None

    @property
    def num_tokens(self) -> int:
        own = (self.end - self.start) * (1 + self.sequence.guided)
        return own + self.samples * self.num_verifying


@dataclasses.dataclass(frozen=True)
class Plan:
    """The scheduler's decisions for one pass. The slot table already holds them."""

    size: int  # Tokens in each replica, with padding. 0 if there is nothing to run.
    chunks: tuple[Chunk, ...]
    admitted: tuple[Sequence, ...]
    preempted: tuple[Sequence, ...]
    failed: tuple[tuple[Sequence, Exception], ...]  # Sequences whose drafter raised an error.
    # For `resolve_batch`: each slot's version and block, and whether the block may end early.
    version: BySlot
    block_start: BySlot
    may_end_early: SlotMask


class Proposal(NamedTuple):
    """The speculative tokens that a sequence would like to run."""

    num_tokens: int = 0
    drafts: list[int] | None = None  # None if the tokens are already on the device.
    error: Exception | None = None


class Proposer(Protocol):
    """A method of speculation, as the scheduler sees it."""

    def start_proposing(self) -> SlotMask | None:
        """The slots to ask for proposals in this pass, or None to skip the pass."""

    def propose(self, sequence: Sequence, limit: int, *, in_flight: bool) -> Proposal:
        """Proposes up to `limit` tokens. `in_flight` says that the last step is still unread."""


@dataclasses.dataclass
class Replica:
    """The queues and pages of one data-parallel replica."""

    allocator: PageAllocator
    running: dict[Sequence, int] = dataclasses.field(default_factory=dict)  # By admission order.
    waiting: OrderedDict[Sequence, None] = dataclasses.field(default_factory=OrderedDict)
    preemptions: int = 0


class _Forecast(NamedTuple):
    """What each slot will need in the next pass, whatever the step in flight does."""

    decoding: SlotMask
    num_tokens: BySlot  # Tokens that a decoding slot will run, or is likely to under `focus`.
    extra_tokens: BySlot  # Tokens that it also runs if the step in flight ends its block early.
    end: BySlot  # The position at which its speculative tokens would start.
    plans_next_block: SlotMask  # Whether to find pages, or a chunk, for the following block.


@dataclasses.dataclass(slots=True)
class _WindowState:
    """What a cache mode is told about a sequence."""

    prompt_length: int
    block_length: int
    canvas_end: int
    cached: int


class Scheduler:
    def __init__(self, config: ResolvedConfig, table: SlotTable, buckets: PassBuckets) -> None:
        self._config = config
        self._table = table
        self._buckets = buckets
        self._admission_order = itertools.count()
        # How many full pages each slot had cached after its last pass.
        self._cached_pages = np.zeros(config.num_slots, np.int32)
        # A sequence goes to a replica only once that has a place for it, so none runs dry early.
        self.unrouted: OrderedDict[Sequence, None] = OrderedDict()
        self.replicas = [Replica(self._new_allocator()) for _ in range(config.replicas)]
        self.prefix_hit_tokens = 0
        self._early_share = 0.0  # A moving average of the blocks that end before their last step.

    def add(self, sequence: Sequence) -> None:
        self.unrouted[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of the queues, and frees its pages."""
        replica = self.replicas[sequence.replica]
        self.unrouted.pop(sequence, None)
        replica.running.pop(sequence, None)
        replica.waiting.pop(sequence, None)
        replica.allocator.free(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Takes a sequence's slot and pages, and puts it first in line. It keeps its tokens."""
        replica = self.replicas[sequence.replica]
        self._table.park(sequence)
        self.remove(sequence)
        replica.waiting[sequence] = None
        replica.waiting.move_to_end(sequence, last=False)
        replica.preemptions += 1

    def reset(self) -> None:
        """Forgets all sequences and cached prefixes, whatever state they were left in."""
        self.unrouted = OrderedDict()
        self.replicas = [
            Replica(self._new_allocator(), preemptions=old.preemptions) for old in self.replicas
        ]

    def schedule(self, in_flight: SlotMask | None, proposers: Iterable[Proposer] = ()) -> Plan:
        """Decides the next pass. `in_flight` marks the slots whose last step is still unread."""
        table, fields = self._table, self._table.fields
        in_flight = np.zeros_like(table.occupied) if in_flight is None else in_flight
        table.clear_chunks()
        forecast = _forecast(fields, in_flight)
        version = table.version.copy()
        self._route()

        # Running sequences get their pages and chunks first. Waiting ones get what is left.
        chunks: list[Chunk] = []
        admitted: list[Chunk] = []
        preempted: list[Sequence] = []
        reserved = self._by_replica(forecast.num_tokens + forecast.extra_tokens).sum(axis=1)
        budgets = (self._buckets.limit - reserved).tolist()
        windows = self._next_windows(forecast, in_flight)
        for replica, own_windows, budget in zip(self.replicas, windows, budgets, strict=True):
            preemptions = replica.preemptions
            own, full = self._schedule_running(replica, own_windows, budget)
            preempted += itertools.islice(replica.waiting, replica.preemptions - preemptions)
            if replica.waiting and not full and replica.preemptions == preemptions:
                left = budget - sum(chunk.num_tokens for chunk in own)
                admitted += self._admit_waiting(replica, own, left)
            chunks += own
        chunks += admitted

        unchanged = table.version == version  # False for the slots of the preempted and admitted.
        may_sample = forecast.decoding & unchanged
        num_tokens = forecast.num_tokens * unchanged
        extra_tokens = forecast.extra_tokens * unchanged
        end = forecast.end
        for chunk in chunks:
            slot = table.slot_of(chunk.sequence)
            self._write_chunk(chunk, slot, next_block=bool(forecast.plans_next_block[slot]))
            num_tokens[slot], end[slot], may_sample[slot] = (
                chunk.num_tokens,
                chunk.end,
                chunk.samples,
            )

        size, failed = 0, []
        if num_tokens.any():
            for proposer in proposers:
                used = num_tokens + extra_tokens
                failed += self._schedule_speculation(proposer, may_sample, in_flight, used, end)
            size = self._choose_size(num_tokens, extra_tokens)
        return Plan(
            size=size,
            chunks=tuple(chunks),
            admitted=tuple(chunk.sequence for chunk in admitted),
            preempted=tuple(preempted),
            failed=tuple(failed),
            version=table.version.copy(),
            block_start=fields.block_start.copy(),
            may_end_early=extra_tokens > 0,
        )

    def resolve_batch(self, plan: Plan) -> Batch | None:
        """Works out what the device ran for a plan, and adds finished pages to the prefix cache.

        The reports of all earlier steps must have been applied. Returns None if the whole pass is
        stale. The pass may still be running, but the device finishes it before any later one.
        """
        table, fields = self._table, self._table.fields
        spans = table.device_spans(plan.size)
        current = table.version == plan.version
        ended = (fields.block_start != plan.block_start)[current & plan.may_end_early]
        if len(ended):
            self._early_share += 0.3 * (np.count_nonzero(ended) / len(ended) - self._early_share)
        lengths = spans.length.ravel() * current
        if not (ran := lengths > 0).any():
            return None

        table.count_pass(lengths)
        for sequence, _, end, window, _ in plan.chunks:
            replica = self.replicas[sequence.replica]
            if sequence in replica.running and ran[slot := table.slot_of(sequence)]:
                table.record_cached(slot, min(end, window.num_committed))
                replica.allocator.cache_prefix(sequence, fields.cached.item(slot))
        pages = fields.cached // self._config.page_size
        passed_a_page = ran & (fields.chunk_end == 0) & (pages != self._cached_pages)
        for slot in np.flatnonzero(passed_a_page).tolist():
            sequence = table.sequences[slot]
            allocator = self.replicas[sequence.replica].allocator
            allocator.cache_prefix(sequence, fields.cached.item(slot))
        np.copyto(self._cached_pages, pages, where=ran)
        return Batch(
            spans=spans,
            num_speculative=spans.num_speculative.ravel(),
            first_row=spans.first_row.ravel(),
            version=np.where(spans.rows.ravel(), plan.version, -1),
            current_version=table.version,
        )

    def _route(self) -> None:
        """Evens out the replicas' loads in runs, so that a prompt's samples mostly share pages."""
        if not self.unrouted:
            return
        loads = [len(replica.running) + len(replica.waiting) for replica in self.replicas]
        even_share = -(-(sum(loads) + len(self.unrouted)) // len(loads))
        for index in sorted(range(len(loads)), key=loads.__getitem__):
            places = min(even_share, self._config.max_sequences) - loads[index]
            for _ in range(min(places, len(self.unrouted))):
                sequence, _ = self.unrouted.popitem(last=False)
                sequence.replica = index
                self.replicas[index].waiting[sequence] = None

    def _next_windows(
        self, forecast: _Forecast, in_flight: SlotMask
    ) -> list[dict[Sequence, Window]]:
        """By replica, the next window of each running sequence that needs a chunk or a page."""
        table, fields = self._table, self._table.fields
        reach = forecast.end + forecast.extra_tokens + fields.required_speculative
        needs_page = forecast.decoding & (reach > fields.capacity)
        needs_chunk = table.occupied & (fields.decoding == 0)
        windows: list[dict[Sequence, Window]] = [{} for _ in self.replicas]
        for slot in np.flatnonzero(needs_page | needs_chunk).tolist():
            sequence = table.sequences[slot]
            progress = table.progress(sequence)
            start, step = progress.block_start, progress.block_step + 1
            if not in_flight[slot]:
                step = _step_for_cache(sequence, progress)
            elif forecast.plans_next_block[slot]:
                start, step = start + sequence.block_length, 0
                if sequence.cache_mode.self_draft and forecast.decoding[slot]:
                    start = forecast.end.item(slot)  # It needs pages in case all drafts stand.
                if start >= sequence.canvas_end:
                    continue
            windows[sequence.replica][sequence] = _window(sequence, progress.cached, start, step)
        return windows

    def _schedule_running(
        self, replica: Replica, windows: dict[Sequence, Window], budget: int
    ) -> tuple[list[Chunk], bool]:
        """Finds pages and chunks for `windows`, oldest first. Also says if the pass is full."""
        table, chunks, full = self._table, [], False
        for sequence in sorted(windows, key=replica.running.__getitem__):
            if sequence not in replica.running:  # It was preempted, and so were all younger ones.
                break
            window = windows[sequence]
            if table.fields.decoding[table.slot_of(sequence)]:
                self._allocate_or_preempt(
                    replica, Chunk(sequence, window.start, window.end, window)
                )
            elif not full:
                chunk = self._cut_chunk(sequence, window, window.start, budget)
                if chunk and self._allocate_or_preempt(replica, chunk):
                    chunks.append(chunk)
                    budget -= chunk.num_tokens
                else:
                    full = True
        return chunks, full

    def _admit_waiting(self, replica: Replica, scheduled: list[Chunk], budget: int) -> list[Chunk]:
        """Starts waiting sequences in order, as long as there are slots, tokens and pages."""
        if not (places := self._config.max_sequences - len(replica.running)):
            return []
        allocator, chunks = replica.allocator, []
        # Samples of one prompt wait for the first of them to prefill it, and then share its pages.
        being_computed = {
            allocator.key_after(each, allocator.allocations[each].num_published)
            for each in (chunk.sequence for chunk in scheduled)
        }
        for sequence in list(itertools.islice(replica.waiting, places)):
            shared = allocator.find_prefix(sequence)
            key = allocator.key_after(sequence, len(shared))
            if key is not None and key in being_computed:
                continue
            progress = self._table.progress(sequence)
            window = _window(sequence, 0, progress.block_start, _step_for_cache(sequence, progress))
            cached = len(shared) * self._config.page_size
            chunk = self._cut_chunk(sequence, window, cached, budget)
            if chunk is None or not self._allocate(replica, chunk, shared):
                break
            self._table.admit(sequence, cached)
            self._write_pages(sequence)
            del replica.waiting[sequence]
            replica.running[sequence] = next(self._admission_order)
            self.prefix_hit_tokens += cached
            if sequence.prefix_hit_tokens is None:
                sequence.prefix_hit_tokens = cached
            budget -= chunk.num_tokens
            chunks.append(chunk)
            being_computed.add(key)
        return chunks

    def _cut_chunk(
        self, sequence: Sequence, window: Window, start: int, budget: int
    ) -> Chunk | None:
        """As much of a window as the budget allows. Tokens that see each other stay together."""
        progress = self._table.progress(sequence)
        verifying = progress.num_speculative if progress.verifying else 0
        if sequence.cache_mode.self_draft and window.end > sequence.prompt_length:
            verifying = sequence.request.required_speculative
        alone_in_pass = budget == self._buckets.limit
        budget //= 1 + sequence.guided
        if alone_in_pass:
            blocks = 1 if window.needs_from is None else 2
            budget = max(budget, blocks * sequence.block_length + verifying, window.kv_len - start)
        if window.end + verifying - start <= budget:
            return Chunk(sequence, start, window.end, window, verifying)
        last = window.end - 1 if window.needs_from is None else window.needs_from
        end = sequence.round_down(min(start + budget, last))
        return Chunk(sequence, start, end, window) if end > start and end >= window.kv_len else None

    def _allocate(self, replica: Replica, chunk: Chunk, shared: list[int]) -> bool:
        """Takes pages for the chunk's whole window. Returns False if there are too few."""
        sequence, window = chunk.sequence, chunk.window
        block_start = self._table.progress(sequence).block_start
        end = max(window.end + sequence.request.required_speculative, window.kv_len, block_start)
        # The unconditional branch's keys and values lie after the canvas.
        positions = end + sequence.guided * sequence.canvas_end
        prefill_end = None if chunk.samples else chunk.end
        return replica.allocator.allocate(sequence, positions, prefill_end, shared)

    def _allocate_or_preempt(self, replica: Replica, chunk: Chunk) -> bool:
        """Preempts the youngest sequences until the chunk has pages. False if its own had to go."""
        while not self._allocate(replica, chunk, []):
            youngest = next(reversed(replica.running))
            self.preempt(youngest)
            if youngest is chunk.sequence:
                return False
        self._write_pages(chunk.sequence)
        return True

    def _write_pages(self, sequence: Sequence) -> None:
        held = self.replicas[sequence.replica].allocator.allocations[sequence]
        slot = self._table.slot_of(sequence)
        self._table.set_pages(slot, held.pages, held.sliding_pages, held.sliding_start)

    def _write_chunk(self, chunk: Chunk, slot: int, *, next_block: bool) -> None:
        sequence, window, mode = chunk.sequence, chunk.window, chunk.sequence.cache_mode
        block_start = self._table.fields.block_start.item(slot) + next_block * sequence.block_length
        # On a grid, each later window is one block, or two after a block's end.
        longest = 2 * sequence.block_length - mode.causal + sequence.request.required_speculative
        can_decode = mode.on_grid and not sequence.guided and longest <= self._buckets.limit
        self._table.set_chunk(
            slot,
            range(chunk.start, chunk.end),
            window,
            # A window that reuses nothing is right for whichever block the slot is on.
            block_start if mode.on_grid or window.num_committed else None,
            samples=chunk.samples,
            then_decodes=can_decode and chunk.samples,
        )

    def _schedule_speculation(
        self,
        proposer: Proposer,
        may_sample: SlotMask,
        in_flight: SlotMask,
        num_tokens: BySlot,
        end: BySlot,
    ) -> list[tuple[Sequence, Exception]]:
        """Shares the pass's spare tokens evenly among a proposer's sequences. Returns failures."""
        if (candidates := proposer.start_proposing()) is None:
            return []
        failed = []
        limit = self._buckets.speculation_limit
        rooms = (limit - self._by_replica(num_tokens).sum(axis=1)).tolist()
        if min(rooms) < 0:  # All replicas share a bucket, and a large one cannot hold branches.
            return []
        wanted = self._by_replica(candidates & may_sample)
        for index, room in enumerate(rooms):
            if room <= 0:
                continue
            slots = np.flatnonzero(wanted[index]) + index * self._config.slots_per_replica
            for served, slot in enumerate(slots.tolist()):
                sequence, share = self._table.sequences[slot], room // (len(slots) - served)
                proposal = proposer.propose(sequence, share, in_flight=bool(in_flight[slot]))
                if proposal.error:
                    failed.append((sequence, proposal.error))
                elif proposal.num_tokens:
                    count = self._room_in_pages(sequence, end.item(slot), proposal.num_tokens)
                    self._table.set_speculative(slot, end.item(slot), count, proposal.drafts)
                    room -= count
        return failed

    def _room_in_pages(self, sequence: Sequence, end: int, count: int) -> int:
        """How many of `count` tokens after `end` can have pages without a preemption."""
        if end + count > self._table.fields.capacity[self._table.slot_of(sequence)]:
            reach = min(end + count, self._config.table_width * self._config.page_size)
            capacity = self.replicas[sequence.replica].allocator.extend(sequence, reach)
            self._write_pages(sequence)
            count = min(count, capacity - end)
        return count - count % sequence.block_length

    def _choose_size(self, num_tokens: BySlot, extra_tokens: BySlot) -> int:
        """The pass's bucket, with room for as many early block ends as are likely.

        A decoding slot that finds no room waits for the next pass, which changes no result.
        """
        share, speculative = self._early_share, self._table.fields.speculative_room
        certain = self._by_replica(num_tokens + speculative).sum(axis=1).tolist()
        wanted = 0
        # A slot whose block ends drops its speculative tokens.
        for tokens, extra in zip(
            certain, self._by_replica(extra_tokens - speculative), strict=True
        ):
            extras = extra[extra > 0].tolist()
            expected = len(extras) * share
            likely = sum(extras[: int(expected + 2.5 * math.sqrt(expected * (1 - share)))])
            at_no_cost = min(tokens + sum(extras), self._config.buckets.free_tokens)
            wanted = max(wanted, tokens + likely, at_no_cost)
        if wanted > self._buckets.limit:
            wanted = min(wanted, max(self._buckets.limit, int(num_tokens.max())))
        return self._buckets.choose(wanted)

    def _new_allocator(self) -> PageAllocator:
        kind = SlidingWindowAllocator if self._config.sliding_window else PageAllocator
        return kind(self._config, self._table)

    def _by_replica(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self._config.replicas, -1)


def _forecast(fields: SlotFields, in_flight: SlotMask) -> _Forecast:
    block_end = fields.block_end
    must_end = in_flight & fields.on_last_step
    next_block = fields.block_length * (in_flight & (block_end < fields.canvas_end))
    decoding = (fields.decoding != 0) & ~(must_end & (next_block == 0))
    start = np.where(in_flight, fields.block_start, fields.cached)
    # The pass that commits a block also runs the next one, unless it only gives that one's seed.
    next_tokens = next_block * (1 - fields.seeded)
    end = block_end - fields.causal + next_tokens * must_end
    end = np.where(fields.seeding & ~in_flight, fields.block_start, end)
    num_tokens = end - start + fields.due_speculative
    if (self_draft := fields.self_draft != 0).any():
        # Its every pass runs one token and a draft. Only their place depends on the step in flight.
        num_tokens = np.where(self_draft, 1 + fields.required_speculative, num_tokens)
        furthest = np.minimum(end + fields.due_speculative * must_end, fields.canvas_end - 1)
        end, next_tokens = np.where(self_draft, furthest, end), next_tokens * ~self_draft
    if fields.focus.any():
        likely = np.where(fields.focus, _tokens_in_focus(fields, in_flight, must_end), num_tokens)
        num_tokens, next_tokens = likely, next_tokens + (num_tokens - likely) * in_flight
    return _Forecast(
        decoding=decoding,
        num_tokens=num_tokens * decoding,
        extra_tokens=next_tokens * (decoding & ~must_end),
        end=end,
        plans_next_block=np.where(decoding, next_block > 0, must_end),
    )


def _tokens_in_focus(fields: SlotFields, in_flight: SlotMask, must_end: SlotMask) -> BySlot:
    """The tokens of each slot's next pass under `cache="focus"`.

    While a step is in flight this is an estimate: about as many as that step runs.
    """
    start = np.where(in_flight, fields.block_start, fields.cached)
    now = fields.step_end - np.where(fields.narrow_end, fields.narrow_start, start)
    estimate = np.minimum(np.maximum(now, 3 * fields.focus_masks // 2), fields.block_length)
    in_next_block = fields._replace(
        block_start=fields.block_end,
        block_step=0 * fields.block_step,
        total_steps=fields.total_steps + 1,
        num_masks=fields.block_length,
    )
    committing = fields.block_length + in_next_block.focus_masks
    return np.select([must_end, in_flight], [committing, estimate], now)


def _window(sequence: Sequence, cached: int, block_start: int, step: int) -> Window:
    state = _WindowState(sequence.prompt_length, sequence.block_length, sequence.canvas_end, cached)
    if sequence.cache_mode.seeded and sequence.initial_masks(block_start) < sequence.block_length:
        step = max(step, 1)  # A block with a template's tokens has no step for a seed.
    return sequence.cache_mode.window(state, block_start, step)


def _step_for_cache(sequence: Sequence, progress: Progress) -> int:
    """The step within the block. A block with forced tokens is treated as past step 0."""
    untouched = sequence.initial_masks(progress.block_start)
    return progress.block_step or int(progress.num_masks < untouched)
