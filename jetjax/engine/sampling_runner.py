"""`SamplingRunner`: launches the programs that turn a pass's hidden states into tokens."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jetjax.engine.buckets import BucketChooser, EngineBuckets
from jetjax.engine.fields import SlotFields, as_float
from jetjax.engine.logits_processor import LogitsProcessor
from jetjax.engine.model_runner import ModelRunner
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import Batch, Report, SlotList, SlotMask, SlotTable
from jetjax.engine.step import advance, canvas, decide, sample
from jetjax.engine.step.advance import PackedReport, SamplerStates
from jetjax.engine.step.decide import Members, MemberTable, SamplerSpec
from jetjax.engine.step.sample import ScoredRows
from jetjax.engine.step.state import RowTable
from jetjax.model.sharding import put
from jetjax.model.transformer import head_weight
from jetjax.runtime import memory
from jetjax.runtime.background import Job
from jetjax.runtime.buckets import next_power_of_two
from jetjax.runtime.program import Program
from jetjax.sampling.outcome import MASKED
from jetjax.sampling.tracing import SplitSampler
from pallas_kernels.remask import Logits

LARGEST_STATE_TABLE = 32 << 20  # Bytes.


class SamplerError(Exception):
    """A sampler failed in the middle of a step. The cause is the sampler's own error."""

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        self.sequences = set(sequences)


class PaddedMembers(NamedTuple):
    """The part of a list of slots that one launch takes, padded to a compiled size."""

    indices: Int[np.ndarray, "members"]  # Into the list. Padding repeats a real one.
    real: Bool[np.ndarray, "members"]


class PendingReport(NamedTuple):
    """A report that the device may still be working on."""

    slots: SlotList
    packed: PackedReport
    real: Bool[np.ndarray, "members"]
    sampler_records: Any = None


class SamplerGroup:
    """The slots whose samplers differ only in their parameters, and so share a program.

    Small sampler states live in `state_table`, which has a row for every slot. A large state, such
    as one of the size of a block's logits, is a separate array for each running sequence.
    """

    def __init__(self, sampler: SplitSampler, config: ResolvedConfig, vocab_size: int) -> None:
        self.traced = sampler.traced
        self.block_length = sampler.traced.width  # With any padding.
        self.has_large_states = self.traced.state_bytes * config.num_slots > LARGEST_STATE_TABLE
        self._vocab_size = vocab_size
        self._sharding = config.placement.sharding()
        self._num_slots = config.num_slots
        self._tables = [each[None].repeat(config.num_slots, axis=0) for each in sampler.parameters]
        self._on_device: tuple[Array, ...] | None = None

    def add(self, slot: int, sampler: SplitSampler) -> None:
        self.traced = sampler.traced  # It is equal, but under `disable_jit` its prints may differ.
        for table, parameter in zip(self._tables, sampler.parameters, strict=True):
            if table[slot].tobytes() != parameter.tobytes():
                table[slot] = parameter
                self._on_device = None

    @property
    def spec(self) -> SamplerSpec:
        return SamplerSpec(self.traced, self.block_length, self._vocab_size)

    @property
    def parameters(self) -> tuple[Array, ...]:
        if self._on_device is None:
            self._on_device = tuple(put(table.copy(), self._sharding) for table in self._tables)
        return self._on_device

    @functools.cached_property
    def state_table(self) -> SamplerStates:
        """Each step donates this, and puts its result in its place."""
        return self.blank_state(self._num_slots)

    def blank_state(self, *rows: int) -> Any:
        """Zeros in the shape of a state. A block's first step replaces them by `init`'s result."""

        def zeros(leaf: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros((*rows, *leaf.shape), leaf.dtype, device=self._sharding)

        return jax.tree.map(zeros, self.traced.decision.state)


class SamplerGroups:
    """Which group each slot belongs to."""

    def __init__(self, config: ResolvedConfig, vocab_size: int) -> None:
        self._config = config
        self._vocab_size = vocab_size
        self._numbers = itertools.count()
        self._groups: dict[Any, tuple[int, SamplerGroup]] = {}
        self._number_of = np.full(config.num_slots, -1)

    def join(self, slot: int, sampler: SplitSampler, occupied: SlotMask) -> None:
        if (key := sampler.traced) not in self._groups:
            in_use = self._number_of[occupied]
            self._groups = {old: pair for old, pair in self._groups.items() if pair[0] in in_use}
            group = SamplerGroup(sampler, self._config, self._vocab_size)
            self._groups[key] = (next(self._numbers), group)
        self._number_of[slot], group = self._groups[key]
        group.add(slot, sampler)

    def split(self, slots: SlotMask) -> Iterator[tuple[SamplerGroup, SlotList]]:
        """Yields each group that has some of `slots`, with those slots."""
        for number, group in self._groups.values():
            if len(members := np.flatnonzero(slots & (self._number_of == number))):
                yield group, members


class SamplingRunner:
    """A step has two halves: `sample_tokens` for every masked position, and then `advance`.

    `advance` runs each sequence's sampler, which decides which of those tokens to reveal.
    """

    def __init__(self, runner: ModelRunner, table: SlotTable, buckets: EngineBuckets) -> None:
        self._runner = runner
        self._config = runner.config
        self._table = table
        self._buckets = buckets
        self.eager = False  # Whether the user has asked for samplers to run without jit.
        self.max_rows = runner.config.max_logit_rows
        self.reset()

    def reset(self) -> None:
        """Forgets the groups, states and biases, and so frees their arrays on the device."""
        self.groups = SamplerGroups(self._config, self._runner.model.vocab_size)
        self.large_states: dict[Sequence, Any] = {}
        # The latest rows that were sampled. After `sample_tokens`, these are each replica's first.
        self.logits: ScoredRows | None = None
        self._processor = LogitsProcessor(self._runner, self._table)

    def admit(self, sequences: Collection[Sequence]) -> None:
        """Takes the sampling settings of sequences that have just got a slot."""
        table = self._table
        for sequence in sequences:
            self.groups.join(table.slot_of(sequence), sequence.request.sampler, table.occupied)
        if sequences:
            self._processor.admit(sequences)

    def forget(self, sequence: Sequence) -> None:
        self.large_states.pop(sequence, None)

    def sample_tokens(self, batch: Batch) -> Iterator[range]:
        """Samples a token for every row of logits, at most `max_rows` of each replica at a time.

        Yields each range of rows while `logits` holds it.
        """
        runner, state, config = self._runner, self._runner.state, self._config
        fields, sampling = self._table.fields, batch.sampling
        if fields.guided[sampling].any():
            distances = runner.upload(
                (batch.spans.end - batch.spans.start).ravel().astype(np.int32)
            )
            state.hidden = runner.run(
                sample.apply_guidance, state.hidden, state.rows, state.slots, distances
            )
        most = int(batch.spans.rows.sum(axis=1).max())
        for first in reversed(range(0, most, self.max_rows)):
            size = self.buckets_for(batch).choose(min(most - first, self.max_rows))
            self.logits = None  # This frees them before the next are made.
            index = first + np.arange(config.replicas * size) % size
            self.logits = self.compute_logits(batch, index)
            state.samples = runner.run(
                sample.sample_tokens,
                state.samples,
                self.logits,
                state.allowed,
                config.backends.sampling,
            )
            if runner.model.gemma:
                embedding = runner.weights.on_device()["embedding"]
                state.slots = runner.run(
                    canvas.condition, state.slots, state.samples, self.logits, embedding
                )
            yield range(first, first + size)

    def compute_logits(self, batch: Batch, index: Int[np.ndarray, "rows"]) -> ScoredRows:
        """The logits of each replica's rows at `index`, with the thresholds of their filters."""
        logits, rows = self._adjusted_logits(batch, index)
        return ScoredRows(logits, rows, self._processor.threshold(batch.sampling, logits, rows))

    def buckets_for(self, batch: Batch) -> BucketChooser:
        fields = self._table.fields
        filters = ((fields.top_k > 0) | (as_float(fields.top_p) < 1))[batch.sampling].any()
        return self._buckets.rows_for(filters)

    def advance(self, batch: Batch, already: Iterable[PendingReport]) -> list[PendingReport]:
        """Takes an ordinary step in each sampling slot that has no report `already`."""
        slots = batch.sampling
        for report in already:
            slots[report.slots] = False
        reports = []
        for group, members in self.groups.split(slots):
            program, parts = advance.advance, iter([(self._all_members(group, members), ())])
            if group.traced.needs_logits:
                program = advance.advance_with_logits
                parts = self._block_logits(batch, group, members, np.zeros_like(members))
            for padded, logits in parts:
                states = self._load_states(group, members, padded)
                report, states, records = self._launch(
                    program, group, members, padded, group.parameters, states, *logits, group.spec
                )
                del logits  # This frees them before the next are made.
                self._store_states(group, members, padded, states)
                if records is not None:
                    report = report._replace(sampler_records=jax.copy_to_host_async(records))
                reports.append(report)
        self.logits = None
        return reports

    def advance_with(
        self,
        program: Program,
        group: SamplerGroup,
        slots: SlotList,
        *arguments: Any,
        padded: PaddedMembers | None = None,
    ) -> PendingReport:
        """Advances `slots` with a program whose first four arrays are those of `advance`."""
        padded = padded or self._all_members(group, slots)
        [report] = self._launch(program, group, slots, padded, *arguments)
        return report

    def decide(
        self, batch: Batch, group: SamplerGroup, slots: SlotList, branches: SlotList
    ) -> None:
        """Runs the sampler on these branches, and marks its decisions in the table of samples."""
        state, config, length = self._runner.state, self._config, group.block_length
        most = config.max_blocks(length) + config.replicas * config.speculation_tokens // length
        program, parts = decide.decide, iter([(self._padded(len(slots), most), ())])
        if group.traced.needs_logits:
            program = decide.decide_with_logits
            parts = self._block_logits(batch, group, slots, branches)
        for padded, logits in parts:
            members = self._member_table(group, slots, padded, branches)
            state.samples = self._run_sampler(
                slots,
                program,
                state.samples,
                state.slots,
                state.slot_rows,
                members,
                group.parameters,
                *logits,
                group.spec,
            )
            del logits

    def read(self, pending: PendingReport) -> Report:
        """Waits for a report."""
        with self._blaming_callbacks(pending.slots):
            report = Report.unpack(pending.slots, np.asarray(pending.packed)[pending.real])
            if pending.sampler_records is None:
                return report
            records = jax.tree.map(lambda a: np.asarray(a)[pending.real], pending.sampler_records)
            return report._replace(sampler_records=records)

    def by_replica(
        self, slots: SlotList, most: int, bucket: Callable[[int], int]
    ) -> Iterator[PaddedMembers]:
        """Splits the sorted `slots` into launches, with up to `most` slots of each replica."""
        config = self._config
        counts = np.bincount(slots // config.slots_per_replica, minlength=config.replicas)[:, None]
        first = counts.cumsum(axis=0) - counts
        for done in range(0, counts.max(), most):
            offsets = np.arange(done, done + bucket(min(int(counts.max()) - done, most)))
            end = np.minimum(counts, done + most)
            yield PaddedMembers(
                (np.minimum(offsets, end - 1) + first).ravel(), (offsets < end).ravel()
            )

    def _launch(
        self,
        program: Program,
        group: SamplerGroup,
        slots: SlotList,
        padded: PaddedMembers,
        *arguments: Any,
    ) -> tuple[Any, ...]:
        """Returns the pending report, and then any further results of the program."""
        state, members = self._runner.state, self._member_table(group, slots, padded)
        slots = slots[padded.indices[padded.real]]
        state.slots, packed, *rest = self._run_sampler(
            slots, program, state.slots, state.samples, state.slot_rows, members, *arguments
        )
        packed.copy_to_host_async()
        return PendingReport(slots, packed, padded.real), *rest

    def _block_logits(
        self, batch: Batch, group: SamplerGroup, slots: SlotList, branches: SlotList
    ) -> Iterator[tuple[PaddedMembers, tuple[Any, ...]]]:
        """Yields some slots at a time, with their blocks' logits, the allowed tokens, and the rows.

        Keeping all logits from `sample_tokens` would take gigabytes, so the head runs again, unless
        the rows that are still in `logits` happen to be the right ones.
        """
        config, length, fit = self._config, group.block_length, self.buckets_for(batch).fit
        rows = self._rows_of(batch, slots, branches, length)
        at_once = max(config.max_logit_rows // length, 1)
        for padded in self.by_replica(slots, at_once, lambda count: fit(count * length) // length):
            own = rows[padded.indices].reshape(config.replicas, -1)
            size = fit(own.shape[1])
            are_first = (own == np.arange(own.shape[1])).all()
            if are_first and self.logits and len(self.logits.rows) == config.replicas * size:
                logits, table, _ = self.logits
            else:
                index = np.pad(own, ((0, 0), (0, size - own.shape[1])), constant_values=-1)
                logits, table = self._adjusted_logits(batch, index.ravel())
            yield padded, (logits, self._runner.state.allowed, table)
            del logits

    def _rows_of(
        self, batch: Batch, slots: SlotList, branches: SlotList, length: int
    ) -> Int[np.ndarray, "blocks block_length"]:
        """The row of each position of these blocks within its replica, or -1 where it has none."""
        table, index = self._table, np.arange(length)
        first, own = batch.first_row[slots, None], SlotFields(*table.array[:, slots, None])
        position = own.block_start + index
        masked = table.tokens["id"][slots[:, None], position] == MASKED
        sampled = np.where(own.samples_filled, position >= own.first_sampled, masked)
        number = sampled.cumsum(axis=1)
        in_block = np.where(sampled & (number <= own.block_rows), first + number - 1, -1)
        in_branch = first + own.num_masks + (branches[:, None] - 1) * length + index
        return np.where(branches[:, None] > 0, in_branch, in_block)

    def _adjusted_logits(
        self, batch: Batch, index: Int[np.ndarray, "rows"]
    ) -> tuple[Logits, RowTable]:
        runner, state = self._runner, self._runner.state
        size = len(index) // self._config.replicas
        runner.compiler.wait_for(Job(self.buckets_for(batch).program, size))
        logits, rows = runner.run(
            sample.head,
            head_weight(runner.weights.on_device()),
            state.hidden,
            state.rows,
            runner.upload(index.astype(np.int32), "rows"),
            runner.model.logit_cap,
            self._config.backends.matmul,
        )
        return self._processor.adjust(batch.sampling, logits, rows), rows

    def _load_states(
        self, group: SamplerGroup, slots: SlotList, padded: PaddedMembers
    ) -> SamplerStates:
        """A table that holds the members' sampler states, for a step to donate."""
        with self._blaming_callbacks(slots), self._needing_memory(slots):
            if not group.has_large_states:
                return group.state_table
            states, own = self.large_states, self._table.sequences[slots[padded.indices]].tolist()
            states |= {sequence: group.blank_state() for sequence in set(own) - states.keys()}
            return self._runner.run(advance.stack_states, tuple(map(states.get, own)), group.spec)

    def _store_states(
        self, group: SamplerGroup, slots: SlotList, padded: PaddedMembers, table: SamplerStates
    ) -> None:
        if not group.has_large_states:
            group.state_table = table
            return
        with self._blaming_callbacks(slots), self._needing_memory(slots):
            states = self._runner.run(advance.unstack_states, table, group.spec)
        pairs = zip(self._table.sequences[slots[padded.indices]], states, strict=True)
        self.large_states |= itertools.compress(pairs, padded.real)

    def _all_members(self, group: SamplerGroup, slots: SlotList) -> PaddedMembers:
        """All `slots` in one launch. Padding would multiply large states, so those get less."""
        most = self._config.max_blocks(group.block_length)
        fitted = min(next_power_of_two(len(slots)), most)
        return self._padded(len(slots), fitted if group.has_large_states else most)

    def _padded(self, count: int, size: int) -> PaddedMembers:
        index = np.arange(count if self.eager else size)
        return PaddedMembers(np.minimum(index, count - 1), index < count)

    def _member_table(
        self,
        group: SamplerGroup,
        slots: SlotList,
        padded: PaddedMembers,
        branches: SlotList | None = None,
    ) -> MemberTable:
        table = np.zeros((len(padded.indices), len(Members._fields)), np.int32)
        slot, real, branch, state_row = table.T
        slot[:], real[:] = slots[padded.indices], padded.real
        branch[:] = 0 if branches is None else branches[padded.indices]
        state_row[:] = np.arange(len(table)) if group.has_large_states else slot
        return self._runner.upload(table)

    def _run_sampler(self, slots: SlotList, program: Program, *arguments: Any) -> Any:
        """Runs a program. An error that is not the device's comes from the sampler of `slots`."""
        eager = self.eager and program.runs_sampler
        with self._blaming_callbacks(slots), jax.disable_jit(eager):
            try:
                return self._runner.run(program, *arguments)
            except Exception as error:
                if isinstance(error, jax.errors.JaxRuntimeError) or memory.is_exhausted(error):
                    raise
                raise SamplerError(self._table.sequences[slots]) from error

    @contextlib.contextmanager
    def _blaming_callbacks(self, slots: SlotList) -> Iterator[None]:
        """JAX reports a failed callback as an error of the device, also in later programs."""
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if not memory.is_exhausted(error):
                for suspects in (self._table.sequences[slots], self._table.sequences):
                    if blamed := [
                        s for s in suspects if s and s.request.sampler.traced.has_callback
                    ]:
                        raise SamplerError(blamed) from error
            raise

    @contextlib.contextmanager
    def _needing_memory(self, slots: SlotList) -> Iterator[None]:
        """Fails only the sequences in `slots` if the device has no room for their states."""
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if not memory.is_exhausted(error):
                raise
            raise SamplerError(self._table.sequences[slots]) from error
