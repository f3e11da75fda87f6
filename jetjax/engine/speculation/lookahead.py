"""`Lookahead`: guessed states of the current block run beside it, as *branches*.

The device follows the right guesses and makes the next ones, so the next pass need not wait for the
host. A guess that finishes the block is followed by a branch with the next block's masks. If that
guess is right, the pass *crosses* into the next block and takes its first step too.

Three programs do this: `follow_branches`, `list_candidates` and `guess_branches`. Only the second,
which is small, is compiled for each bucket of rows. `guessing.py` has the rule for the guesses.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Int32

from jetjax.engine.fields import STOPS, SlotFields
from jetjax.engine.sampling_runner import PendingReport, SamplerGroup
from jetjax.engine.scheduler import Proposal
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import Batch, SlotList
from jetjax.engine.speculation import Backoff, SpeculationState, Speculator, guessing
from jetjax.engine.speculation.guessing import Branches, Candidates
from jetjax.engine.step.advance import (
    PackedReport,
    apply_outcome,
    outcome_of,
    reported_column,
    store_branches,
)
from jetjax.engine.step.decide import (
    Members,
    MemberTable,
    SamplerParameters,
    SamplerSpec,
    marked_choices,
    read_blocks,
    run_sampler,
)
from jetjax.engine.step.sample import SCORED, TOP_LOGPROB, TOP_TOKEN, ScoredRows
from jetjax.engine.step.state import DeviceSlots, LogitRows, SampleTable, SlotRows
from jetjax.model.shards import Shards
from jetjax.runtime.program import program
from jetjax.sampling import noise
from jetjax.sampling.outcome import MASKED, Outcome
from jetjax.sampling.reveal import BlockState
from jetjax.sampling.speculation import CHEAP_TOKENS, Lookahead
from pallas_kernels.remask import Allowed, Logits
from pallas_kernels.remask.merge import look_up

_DEEPEST = 5  # The most steps that a guess looks ahead.
# A sampler that reads logits may make an array of their size in each rollout.
_ROLLOUTS_WITH_LOGITS = 4
_NUM_SPECULATIVE = SlotFields._fields.index("num_speculative")


class PatientBackoff(Backoff):
    """Goes by the share of recent passes that gained, since good guesses also miss in runs."""

    _WORTH_GUESSING, _RECOVERED = 0.15, 0.3

    def __init__(self) -> None:
        super().__init__()
        self._share = 0.22  # A moving average. From here, four misses lead to a pause.

    def record(self, *, gained: bool) -> None:
        self._share += 0.1 * (gained - self._share)
        if self._share >= self._RECOVERED:
            self._misses = 0
        elif self._share < self._WORTH_GUESSING and not gained:
            self._misses = max(self._misses, self._PATIENCE - 1)
            super().record(gained=False)


class LookaheadState(SpeculationState):
    def __init__(self, method: Lookahead) -> None:
        super().__init__(method)
        self.backoff = PatientBackoff()
        self.num_useful = 0  # How many of the latest step's branches are worth running.


class LookaheadSpeculator(Speculator):
    methods = (Lookahead,)
    state_type = LookaheadState

    def propose(self, sequence: Sequence, limit: int, *, in_flight: bool) -> Proposal:
        progress, length = self.table.progress(sequence), sequence.block_length
        count = self.state(sequence).num_useful * length
        # A finished block that runs again takes the place of a branch, so the bucket is the same.
        if in_flight:
            count -= length * (progress.block_step + 1 >= sequence.request.num_steps)
        else:  # The host then knows how many branches the device has.
            count = min(count - progress.block_start + progress.cached, progress.num_speculative)
        return Proposal(max(min(count, limit), 0))

    def advance(self, batch: Batch) -> list[PendingReport]:
        """Advances each sequence that has branches to follow, or room for some in the next pass.

        In both cases its replica has few rows, so `sampling_runner.logits` holds them all.
        """
        config, fields, sampling = self.runner.config, self.table.fields, batch.sampling
        lengths = (fields.block_length * sampling).reshape(config.replicas, -1)
        own = np.maximum((lengths * self.slots.reshape(lengths.shape)).sum(axis=1), 1)
        # The scheduler reserves tokens for each block and for the one that may follow it.
        room = config.speculation_tokens - 2 * lengths.sum(axis=1)
        cheap_room = np.minimum(room, CHEAP_TOKENS - lengths.sum(axis=1))
        share, cheap_share = ((each // own).repeat(lengths.shape[1]) for each in (room, cheap_room))
        has_branches = batch.num_speculative > 0
        if not (running := self.sequences(sampling & ((share > 0) | has_branches))):
            return []

        # A guess needs this step before it, and a step to take from it.
        steps_left = fields.denoising_steps - fields.block_step
        may_guess = (steps_left > 2) | fields.may_cross & ((steps_left > 1) | has_branches)
        by_count: dict[int, Any] = defaultdict(lambda: np.zeros_like(sampling))
        for slot, sequence in running:
            state = self.state(sequence)
            most = state.method.branches_for(sequence.block_length)
            count = min(int((share if state.method.branches else cheap_share)[slot]), most)
            guesses = count > 0 and may_guess[slot] and not state.backoff.skips()
            state.num_useful = count if guesses else 0
            if state.num_useful or has_branches[slot]:
                by_count[most][slot] = True
        return [
            report
            for most, chosen in by_count.items()
            for group, slots in self.sampling_runner.groups.split(chosen)
            for report in self._look_ahead(batch, group, slots, most)
        ]

    def _look_ahead(
        self, batch: Batch, group: SamplerGroup, slots: SlotList, most_branches: int
    ) -> list[PendingReport]:
        runner, sampling_runner, config = self.runner, self.sampling_runner, self.runner.config
        scored, length, reports = sampling_runner.logits, group.block_length, []
        assert scored
        if group.traced.needs_logits:
            self.decide_with_branches(batch, group, slots)
        depth = min(most_branches, max(length - 1, 1), _DEEPEST)
        fewest, most = config.lookahead_batches(length)
        sizes = sampling_runner.by_replica(slots, most, lambda n: fewest if n <= fewest else most)
        for padded in sizes:
            common = (group, slots, group.parameters)
            report = sampling_runner.advance_with(
                follow_branches, *common, group.spec, most_branches, padded=padded
            )
            if any(self.state(each).num_useful for each in self.table.sequences[report.slots]):
                candidates = runner.run(
                    list_candidates,
                    runner.state.slots,
                    runner.state.samples,
                    runner.upload(slots[padded.indices].astype(np.int32)),
                    report.packed,
                    scored,
                    runner.state.allowed,
                    depth,
                )
                logits = scored.logits if group.traced.reads_logits else None
                arguments = (report.packed, candidates, logits, group.spec, most_branches)
                report = sampling_runner.advance_with(
                    guess_branches, *common, *arguments, padded=padded
                )
            reports.append(report)
        return reports


@program("", "", "", "", "", donate=(0,), runs_sampler=True)
def follow_branches(
    _: Shards,
    slots: DeviceSlots,
    samples: SampleTable,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    spec: SamplerSpec,
    most_branches: int,
) -> tuple[DeviceSlots, PackedReport]:
    """Advances each member through the branches that it reaches. The report covers two blocks."""
    members, length, states = Members(*table.T), spec.block_length, 1 + most_branches
    slot, branch = members.slot.repeat(states), jnp.tile(jnp.arange(states), len(table))
    blocks, is_branch = read_blocks(slots, slot_rows, slot, branch, length, spec.traced)
    if spec.traced.needs_logits:
        choices = marked_choices(samples, blocks)
    else:
        choices = run_sampler(samples, blocks, tuple(leaf[slot] for leaf in parameters), spec)

    # A branch in the next block is reached through the finished state that it continues.
    in_next_block = is_branch & slots.in_next_block(slot, branch)
    index = jnp.arange(length)[None]
    finished = slots.speculative_tokens[slot[:, None], (branch[:, None] - 2) * length + index]
    before = jnp.where(blocks.row >= 0, MASKED, blocks.tokens)
    before = jnp.where(in_next_block[:, None], finished, before)

    def by_member(array: Array) -> Array:
        shape = jnp.shape(array)[1:]  # Some fields of an `Outcome` are one number for all blocks.
        return jnp.broadcast_to(array, (len(slot), *shape)).reshape(len(table), states, *shape)

    each = (outcome_of(samples, blocks, choices), before, blocks.step, is_branch, in_next_block)
    next_positions = slots.of(members.slot).block_end[:, None] + index
    next_block = slots.given(members.slot[:, None], next_positions)
    arguments: Any = (*jax.tree.map(by_member, each), next_block)
    return apply_outcome(slots, members, jax.vmap(take_steps)(*arguments), length)


def take_steps(
    each: Outcome,
    states: Int[Array, "states block_length"],
    steps: Int[Array, "states"],
    is_branch: Bool[Array, "states"],
    in_next_block: Bool[Array, "states"],
    next_block: Int[Array, "block_length"],
) -> Outcome:
    """The steps from a block's own state through its right guesses, over it and the next block.

    `each` is the result of one step from each of `states`, of which the block's own is the first.
    `next_block` is what that block holds before its first step.
    """
    # A guess that leads to NaN is left to the next pass, where it is the block's own state.
    usable = is_branch & ~jnp.isnan(each.logprobs).any(axis=1) & ~jnp.isnan(each.logprobs[0]).any()
    reached, tried = reached_states(states, each.tokens, steps, usable, in_next_block)
    taken = (steps - steps[0] + 1) * (reached & ~in_next_block)
    last, index = taken.argmax(), jnp.arange(states.shape[1])
    # Each position's last masked state.
    sampled_in = (taken[:, None] * (states == MASKED)).argmax(axis=0)

    # The rest of the engine counts on a pass ending at most one block.
    crossings = reached & in_next_block & (each.tokens == MASKED).any(axis=1)
    crossed, onward = crossings.any(), crossings.argmax()

    def over_both(field: Array) -> Array:
        return jnp.concatenate([field[sampled_in, index], jnp.where(crossed, field[onward], 0)])

    num_steps = taken[last] + crossed
    return Outcome(
        tokens=jnp.append(each.tokens[last], jnp.where(crossed, each.tokens[onward], next_block)),
        logprobs=over_both(each.logprobs),
        entropies=over_both(each.entropies),
        steps=over_both(each.steps * jnp.where(in_next_block, num_steps, taken)[:, None]),
        rows=over_both(each.rows),
        num_steps=num_steps,
        proposed=tried.sum(),
        accepted=num_steps - 1,
        crossed=crossed,
    )


def reached_states(
    states: Int[Array, "states block_length"],
    results: Int[Array, "states block_length"],
    steps: Int[Array, "states"],
    usable: Bool[Array, "states"],
    in_next_block: Bool[Array, "states"],
) -> tuple[Bool[Array, "states"], Bool[Array, "states"]]:
    """The states that are reached from the first by following each one's result.

    Also returns those that were tried: the `usable` ones that repeat no earlier one.
    """
    index = jnp.arange(len(steps))
    same = (states[:, None] == states[None]).all(axis=2) & (steps[:, None] == steps[None])
    tried = usable & (same.argmax(axis=1) == index)
    is_next_step = ((steps[:, None] + 1 == steps[None]) | in_next_block[None]) & tried[None]
    leads_to = (results[:, None] == states[None]).all(axis=2) & is_next_step
    reaches = leads_to & ~in_next_block[:, None] | (index[:, None] == index[None])
    for _ in range((min(len(steps) - 1, _DEEPEST) - 1).bit_length()):
        reaches = (reaches[:, :, None] & reaches[None]).any(axis=1)
    return reaches[0], tried


@program("", "", "", "", SCORED, "allowed", gives="rows")
def list_candidates(
    shards: Shards,
    slots: DeviceSlots,
    samples: SampleTable,
    slot: Int32[Array, "members"],
    packed: PackedReport,
    scored: ScoredRows,
    allowed: Allowed,
    depth: int,
) -> Candidates:
    """The candidates of the next `depth` steps, for each position of each member's block."""
    slot, packed = shards.own((slot, packed), "data")
    own, row = slots.of(slot[:, None, None]), _in_current_block(packed, "row")
    positions = own.block_start + jnp.arange(row.shape[1])[None, :, None]
    keys = noise.token_keys(own.stream, positions, own.block_step + jnp.arange(depth)[None, None])

    row = row.ravel()
    source = _among_own_rows(shards, samples, row)
    logits, settings = scored.logits[source], LogitRows.settings(scored.rows[source])
    top = look_up(scored.logits, samples[TOP_TOKEN, row].astype(int), shards.axes("tensor"), source)
    logprobs = (logits - top[:, None]) * settings.inverse_temperature[:, None]
    logprobs += samples[TOP_LOGPROB, row][:, None]
    kept = (allowed[settings.mask] != 0) & (logits >= scored.threshold[source][:, None])
    logprobs, keys = jnp.where(kept, logprobs, -jnp.inf), keys.reshape(-1, depth, 2)
    return guessing.find_candidates(shards, logprobs, keys, settings.temperature > 0)


@program("", "", "", "", "", "", "rows", "logits", donate=(0,), runs_sampler=True)
def guess_branches(
    shards: Shards,
    slots: DeviceSlots,
    samples: SampleTable,
    slot_rows: SlotRows,
    table: MemberTable,
    parameters: SamplerParameters,
    packed: PackedReport,
    candidates: Candidates,
    logits: Logits | None,
    spec: SamplerSpec,
    most_branches: int,
) -> tuple[DeviceSlots, PackedReport]:
    """Stores the next pass's branches, and adds their count to the report of `follow_branches`."""
    own_table, report = shards.own((table, packed), "data")
    slot, length = Members(*own_table.T).slot, spec.block_length
    known, _ = read_blocks(slots, slot_rows, slot, None, length, spec.traced)
    newest = _in_current_block(report, "step") == slots.of(slot).total_steps[:, None]
    candidates = jax.tree.map(lambda a: a.reshape(len(slot), length, *a.shape[1:]), candidates)
    shown = jnp.zeros((len(slot), length, spec.vocab_size))  # XLA never allocates these.
    if logits is not None:
        source = _among_own_rows(shards, samples, _in_current_block(report, "row"))
        whole = shards.gather(logits[source], "tensor", axis=2)
        shown = jnp.where(known.row[..., None] >= 0, whole, 0)

    def guess(
        parameters: SamplerParameters,
        own: SlotFields,
        known: BlockState,
        newest: Bool[Array, "block_length"],
        candidates: Candidates,
        shown: Array,
    ) -> Branches:
        steps = known.step + jnp.arange(candidates.tokens.shape[1])
        keys = noise.sampler_keys(own.stream, own.block_start, steps)
        count = guessing.ROLLOUTS if logits is None else _ROLLOUTS_WITH_LOGITS
        decide = spec.traced.bind(parameters)
        paths = guessing.roll_out(decide, known, newest, candidates, keys, shown, count)
        stops = (paths[..., None] == jnp.stack(own[STOPS])[None, None, None]).any(axis=(2, 3))
        has_masks = (paths == MASKED).any(axis=2)
        usable = jnp.where(has_masks, steps[:, None] + 1 < known.num_steps, own.may_cross & ~stops)
        usable &= known.step > 0  # Before a block's first step there are no logits to guess from.
        return guessing.choose_branches(paths, steps + 1, usable, most_branches)

    parameters = tuple(leaf[slot] for leaf in parameters)
    branches = jax.vmap(guess)(parameters, slots.of(slot), known, newest, candidates, shown)
    tokens, steps, count = shards.gather(branches, "data")
    members = Members(*table.T)
    slots = store_branches(slots, members, tokens, steps)
    real_slot = jnp.where(members.real != 0, members.slot, len(slots.tokens))
    fields = slots.fields.at[_NUM_SPECULATIVE, real_slot].set(count * length, mode="drop")
    return slots._replace(fields=fields), packed.at[:, _NUM_SPECULATIVE].set(count * length)


def _in_current_block(packed: PackedReport, name: str) -> Int32[Array, "members block_length"]:
    """A column of the report of `follow_branches`, for the block in which its last step was."""
    first, second = jnp.split(reported_column(packed, name), 2, axis=1)
    crossed = reported_column(packed, "step")[:, first.shape[1] :].any(axis=1, keepdims=True)
    return jnp.where(crossed, second, first)


def _among_own_rows(
    shards: Shards, samples: SampleTable, row: Int32[Array, "*rows"]
) -> Int32[Array, "*rows"]:
    """Where rows of the table of samples lie among this replica's logits."""
    return jnp.maximum(row - shards.index("data") * (samples.shape[1] // shards.data), 0)
