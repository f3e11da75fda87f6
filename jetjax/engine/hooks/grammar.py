"""Grammars in a step: a vocabulary mask before sampling, and a correction after it.

The *frontier* is a sequence's first masked position. See `grammar/cursor.py`.

The next pass starts before the host has checked a step, so it rests on a guess about any tokens
that the step revealed after the frontier. A wrong guess costs the sequence that pass. So where the
grammar has been refusing such tokens, the device reports them but goes on without them.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt32

from jetjax.engine.completion import Ending
from jetjax.engine.fields import STEP, Progress
from jetjax.engine.hooks import Correction, Hook
from jetjax.engine.model_runner import MIN_MASK_ROWS
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.sampling_runner import PendingReport
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import Batch, HostWrite, Report
from jetjax.engine.step.state import assign_masks, first_spare_mask, own_mask
from jetjax.errors import PromptError
from jetjax.grammar.cursor import Cursor, Token, closing_token
from jetjax.runtime.buckets import MAX_LOGIT_ROWS, next_power_of_two
from jetjax.sampling.outcome import MASKED

# A corrected sequence loses its part of the pass in flight. Past this share of corrected sequences,
# an idle device costs less. A CPU cannot overlap the two, and so always waits.
WORTH_WAITING = {"cpu": 0.0, "gpu": 0.25}


@dataclasses.dataclass
class _State:
    cursor: Cursor
    # From 0 to 3. It rises when the grammar refuses the token that a step revealed after the
    # frontier, and falls when the grammar keeps it. From 2, the device goes on without such tokens.
    doubt: int = 1


class GrammarHook(Hook):
    _masks: UInt32[np.ndarray, "rows words"] = np.zeros((0, 0), np.uint32)
    _num_sampling = 1
    _corrected_share = 0.0  # A moving average over steps.

    def applies_to(self, request: ProcessedRequest) -> bool:
        return request.grammar is not None

    def new_state(self, sequence: Sequence) -> _State:
        request, output = sequence.request, []
        assert request.grammar
        assert request.tokenizer
        if count := self.table.num_final(sequence):
            output = self.table.token_ids(sequence)[sequence.prompt_length :][:count].tolist()
        closing = closing_token(request.prompt, request.tokenizer.eos_token_id, request.stop_ids)
        cursor = Cursor(
            request.grammar, request.config, request.max_tokens, request.stop_ids, closing, output
        )
        return _State(cursor)

    def start(self, sequence: Sequence) -> Correction | None:
        """Writes the tokens that the grammar forces before any is sampled."""
        cursor = self._cursor(sequence)
        first = sequence.prompt_length + cursor.length
        if not (forced := cursor.take([], sequence.request.most_forced)):
            return Correction(sequence, ending=_ending_of(cursor))
        progress = _caught_up(sequence, cursor, self.table.progress(sequence))
        records = _records_of(forced, progress.total_steps)
        write = HostWrite(progress, first, records, device_agrees=False)
        return Correction(sequence, write, _ending_of(cursor))

    def before_sampling(self, batch: Batch) -> list[Correction]:
        """Computes each frontier's mask while the device runs the model."""
        from jetjax.grammar.matcher import fill_masks

        sampling = batch.sampling
        if not (running := self.sequences(sampling)):
            return []
        guessed = dict(self._guessed_frontiers(batch, running))
        cursors = [*(self._cursor(sequence) for _, sequence in running), *guessed.values()]
        vocabulary, size = cursors[0].grammar.vocabulary, _padded(len(cursors))
        if len(self._masks) < size:
            self._masks = np.zeros((size, vocabulary.words), np.uint32)
        masks = self._masks[:size]  # The last step has been read, so the device is done with them.
        fill_masks([cursor.matcher for cursor in cursors], masks)

        corrections = []
        word, bit = divmod(vocabulary.end, 32)
        for row in np.flatnonzero(masks[: len(cursors), word] >> bit & 1).tolist():
            masks[row, word] ^= np.uint32(1 << bit)
            if row >= len(running):
                # A guess that allows no token is not followed. Its error shows if it is reached.
                with contextlib.suppress(ValueError):
                    cursors[row].allow_ending(masks[row])
            elif correction := self._allow_ending(running[row][1], masks[row]):
                corrections.append(correction)

        spare = [first_spare_mask(self.runner.config) + index for index in range(len(guessed))]
        self.runner.write_allowed([own_mask(slot) for slot, _ in running] + spare, masks)
        if guessed:
            self._assign_masks(list(guessed), spare)
        self._corrected_share *= 0.9
        self._num_sampling = int(sampling.sum())
        return corrections

    def next_pass_waits(self, reports: list[PendingReport]) -> bool:
        on_cpu = self.runner.config.placement.device.platform == "cpu"
        return self._corrected_share >= WORTH_WAITING["cpu" if on_cpu else "gpu"]

    def read(self, report: Report) -> Iterator[Correction]:
        """Has each grammar read its sequence's step, so that no invalid token is ever final."""
        own, fields = report.select(self.slots[report.slots]), self.table.fields
        written = own.tokens[..., STEP] != 0
        offsets = written.argmax(axis=1)
        frontiers = (fields.block_length - fields.num_masks)[own.slots]
        only_frontier = (written.sum(axis=1) == 1) & (offsets == frontiers)
        first_tokens = own.token_fields[np.arange(len(offsets)), offsets].tolist()
        for member, sequence in enumerate(self.table.sequences[own.slots].tolist()):
            if only_frontier[member] and not sequence.request.config.speculation:
                write = self._follow_frontier(sequence, Token(*first_tokens[member][:STEP]))
            else:
                reported = Progress._make(own.progress[member].tolist())
                write = self._follow_steps(sequence, own.token_fields[member].tolist(), reported)
            if write:
                if not write.device_agrees:
                    self._corrected_share += 0.1 / self._num_sampling
                yield Correction(sequence, write, _ending_of(self._cursor(sequence)))

    def warm_up(self, request: ProcessedRequest) -> None:
        if not request.grammar:
            return
        config = self.runner.config
        guesses = config.speculation_tokens if request.config.speculation else 0
        guesses = MAX_LOGIT_ROWS if request.cache_mode.self_draft else guesses
        most_cursors = config.replicas * (config.max_sequences + guesses)
        for size in set(map(_padded, range(1, most_cursors + 1))):
            masks = np.zeros((size, request.grammar.vocabulary.words), np.uint32)
            self.runner.write_allowed([], masks)
        if guesses:
            self._assign_masks([], [])

    def _cursor(self, sequence: Sequence) -> Cursor:
        state: _State = self.state(sequence)
        return state.cursor

    def _follow_frontier(self, sequence: Sequence, token: Token) -> HostWrite | None:
        """Follows a step that revealed the frontier alone, which is what most steps do.

        That token was sampled under the grammar's mask. So unless the grammar forces tokens or
        ends, the device's report is right as it is, and this returns None.
        """
        cursor = self._cursor(sequence)
        kept = cursor.take([token], sequence.request.most_forced)
        if kept == [token] and not cursor.finish_reason:
            return None
        progress = _after_step(sequence, cursor, self.table.progress(sequence), kept)
        first = sequence.prompt_length + cursor.length - len(kept)
        records = _records_of(kept, progress.total_steps)
        agrees = [each.id for each in kept] == [token.id]
        return HostWrite(_after_pass(cursor, progress), first, records, agrees)

    def _follow_steps(self, sequence: Sequence, block: list[Any], reported: Progress) -> HostWrite:
        """Keeps what the grammar allows of the steps in a reported block, with forced tokens."""
        state: _State = self.state(sequence)
        cursor, progress = state.cursor, self.table.progress(sequence)
        start, first = progress.block_start, sequence.prompt_length + cursor.length
        device_ids = [token for token, *_ in block]
        host_ids = self.table.token_ids(sequence)[start : start + len(block)].tolist()
        written = [offset for offset, record in enumerate(block) if record[STEP]]
        # A token past a gap is never kept.
        contiguous = [
            offset for count, offset in enumerate(written) if offset == written[0] + count
        ]

        records: list[tuple[Any, ...]] = []
        frontier, overtaken = first - start, False
        for _, group in itertools.groupby(contiguous, lambda offset: block[offset][STEP]):
            offsets = list(group)
            if cursor.finish_reason or host_ids[: offsets[0]] != device_ids[: offsets[0]]:
                break
            if offsets[0] == frontier:
                revealed = (Token(*block[offset][:STEP]) for offset in offsets)
                kept = cursor.take(revealed, sequence.request.most_forced)
                progress = _after_step(sequence, cursor, progress, kept)
                records += _records_of(kept, progress.total_steps)
                host_ids[frontier : frontier + len(kept)] = [token.id for token in kept]
                frontier += len(kept)
            elif not sequence.cache_mode.causal:
                # The host has already forced tokens at this offset, so the device's later steps saw
                # the wrong block. A causal model's still stand if the forced tokens are the same.
                overtaken = True
                break

        if not written:  # The pass made a draft, which may count as a step.
            progress = progress._replace(
                block_step=reported.block_step, total_steps=reported.total_steps
            )
        if not sequence.request.config.speculation and len(contiguous) > 1:
            refused = len(records) < 2 or records[1][0] != device_ids[written[1]]
            state.doubt = min(max(state.doubt + (1 if refused else -1), 0), 3)
            written = written[:1] if reported.frontier_only else written
        agrees = not written or (
            not overtaken
            and frontier == written[-1] + 1
            and host_ids[:frontier] == device_ids[:frontier]
        )
        progress = progress._replace(
            num_speculative=reported.num_speculative * agrees,
            verifying=reported.verifying * agrees,
            frontier_only=reported.frontier_only if agrees else state.doubt >= 2,
        )
        return HostWrite(_after_pass(cursor, progress), first, records, agrees)

    def _allow_ending(
        self, sequence: Sequence, mask: UInt32[np.ndarray, "words"]
    ) -> Correction | None:
        cursor = self._cursor(sequence)
        try:
            cursor.allow_ending(mask)
        except ValueError as error:
            failure = PromptError.for_prompt(sequence.request.prompt_index, str(error))
            return Correction(sequence, error=failure)
        return Correction(sequence, ending=ending) if (ending := _ending_of(cursor)) else None

    def _guessed_frontiers(
        self, batch: Batch, running: list[tuple[int, Sequence]]
    ) -> Iterator[tuple[int, Cursor]]:
        """Yields each row of logits that is a frontier if a guess is right, with its cursor."""
        has_guesses = (batch.num_speculative > 0) & ~self.table.fields.drafting
        if not (running := [pair for pair in running if has_guesses[pair[0]]]):
            return
        speculative_tokens = np.array(self.runner.state.slots.speculative_tokens)
        for slot, sequence in running:
            cursor, length = self._cursor(sequence), sequence.block_length
            progress = self.table.progress(sequence)
            tokens = speculative_tokens[slot, : batch.num_speculative[slot]].tolist()
            filled = length - progress.num_masks
            first_row = sequence.replica * self.runner.config.step_capacity + batch.first_row[slot]
            first_row += progress.num_masks
            if sequence.cache_mode.causal:  # Each draft follows the one before.
                for index, token in enumerate(tokens):
                    if not (ahead := cursor.after([token])):
                        break
                    cursor = ahead
                    yield first_row + index, cursor
            elif progress.verifying:  # Later verified tokens are checked as parallel reveals are.
                yield first_row + length + filled, cursor.fork()
            else:
                for index, branch in enumerate(itertools.batched(tokens, length)):
                    frontier = branch.index(MASKED) if MASKED in branch else None
                    if frontier and (ahead := cursor.after(branch[filled:frontier])):
                        yield first_row + index * length + frontier, ahead

    def _assign_masks(self, rows: list[int], masks: list[int]) -> None:
        runner = self.runner
        pairs = np.full((2, runner.config.replicas * MAX_LOGIT_ROWS), -1, np.int32)
        pairs[:, : len(rows)] = rows, masks
        runner.state.rows = runner.run(assign_masks, runner.state.rows, pairs)


def _after_step(
    sequence: Sequence, cursor: Cursor, progress: Progress, kept: list[Token]
) -> Progress:
    """Counts a step, of which the cursor has just kept these tokens."""
    progress = progress._replace(
        block_step=progress.block_step + 1, total_steps=progress.total_steps + 1
    )
    return _caught_up(sequence, cursor, progress) if kept else progress


def _after_pass(cursor: Cursor, progress: Progress) -> Progress:
    return progress._replace(
        forward_passes=progress.forward_passes + 1, done=cursor.finish_reason is not None
    )


def _caught_up(sequence: Sequence, cursor: Cursor, progress: Progress) -> Progress:
    """Moves on to the block of the cursor's frontier. An output that has ended stays as it is."""
    if cursor.finish_reason:
        return progress
    frontier, length = sequence.prompt_length + cursor.length, sequence.block_length
    start = frontier - (frontier - progress.block_start) % length
    return progress._replace(
        block_start=start,
        block_step=progress.block_step if start == progress.block_start else 0,
        num_masks=start + length - frontier,
    )


def _records_of(tokens: list[Token], step: int) -> list[tuple[Any, ...]]:
    """A `TOKEN_RECORD` for each token. A forced token shares the step before it."""
    return [(*sampled, step, forced) for *sampled, forced in tokens]


def _ending_of(cursor: Cursor) -> Ending | None:
    if not cursor.finish_reason:
        return None
    return Ending(cursor.finish_reason, cursor.length, cursor.by_stop_token)


def _padded(num_masks: int) -> int:
    return max(next_power_of_two(num_masks), MIN_MASK_ROWS)
