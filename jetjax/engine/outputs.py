"""From final tokens to callers: finding where an output ends, and queueing its updates."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from jetjax.engine.completion import Ending, make_completion, top_logprobs_of
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import DEVICE_STOP_IDS, SlotMask, SlotTable
from jetjax.outputs import Completion, Metrics, Update
from jetjax.text.detokenizer import TextStream


class Failure(NamedTuple):
    """What `Engine.as_completed` yields in place of a completion that failed.

    Attributes:
        prompt_index: The prompt that was refused, or whose sample failed.
        error: The exception.
    """

    prompt_index: int
    error: Exception


class OutputQueue:
    """One caller's results. Whichever thread takes a step delivers to every queue."""

    def __init__(self, *, streaming: bool, every_step: bool = False) -> None:
        self.streaming = streaming
        self.every_step = every_step
        self.requests: dict[int, list[Sequence]] = {}  # The unfinished ones, by prompt index.
        # An update that is queued again after Ctrl-C has the same key, and so is not doubled.
        self.updates: dict[object, Update] = {}
        self.failures: deque[Failure] = deque()
        self.finished_tokens = 0  # The tokens of all sequences that have ended.

    def take(self) -> list[Update]:
        # This is one call into C, which neither another thread nor Ctrl-C can split.
        return list(map(self.updates.pop, list(self.updates)))


class _Sent(NamedTuple):
    """How much of an output its caller has been sent."""

    tokens: int = 0
    characters: int = 0
    completion: bool = False


class SequenceOutput:
    """The caller's view of one sequence: where its output ends, and what has been sent so far."""

    def __init__(
        self, sequence: Sequence, queue: OutputQueue, table: SlotTable, weight_version: int
    ) -> None:
        request = sequence.request
        self.queue = queue
        self.ending: Ending | None = None
        # For each version of the weights, the first of the output's tokens that it wrote.
        self.version_starts = {weight_version: 0}
        self._sequence = sequence
        self._table = table
        # A grammar finds special tokens by their ids.
        by_id = request.tokenizer.special_ids if request.grammar and request.tokenizer else ()
        self._stop_strings = [stop for stop in request.config.stop if stop not in by_id]
        self._stop_ids, self._max_tokens = sequence.stop_ids, request.max_tokens
        if request.only_first_hole:  # The device runs a template to its end, so the host stops it.
            self._stop_ids, self._max_tokens = request.stop_ids, request.holes[0].stop
        self._arrived_at = time.perf_counter()
        self.admitted_at = 0.0
        self._first_block_at = 0.0
        self._sent = _Sent()
        self._sent_steps = 0  # Steps that `every_step` has shown, and that are being repeated.
        self._restart_search()

    @property
    def num_generated(self) -> int:
        """How many of the output's tokens are final."""
        return self.ending.num_tokens if self.ending else self._table.num_final(self._sequence)

    @property
    def needs_each_block(self) -> bool:
        """Whether the host must look at each finished block. If not, the device finds the end."""
        host_stops = self._stop_strings or len(self._sequence.stop_ids) > DEVICE_STOP_IDS
        host_stops = host_stops or self._sequence.request.only_first_hole
        return self.queue.streaming or bool(host_stops) or not self._first_block_at

    def rewind(self, *, same_steps: bool) -> None:
        """Call before the sequence repeats its block. With `same_steps`, none is shown twice."""
        taken = self._table.progress(self._sequence).total_steps if same_steps else 0
        self._sent_steps = max(self._sent_steps, taken) if same_steps else 0
        self._restart_search()

    def send(self) -> None:
        """Queues what has become final. If this is interrupted, `rewind` and call it again."""
        self._find_ending()
        sent, count = self._sent, self.num_generated
        has_news = self.ending or (self.queue.streaming and count > sent.tokens)
        if sent.completion or not has_news:
            return
        sequence = self._sequence
        completion = self._completion() if self.ending else None
        text = completion.text if completion else self._text.safe_text() if self._text else ""
        first = sequence.prompt_length + sent.tokens
        new = self._table.records(sequence)[first : sequence.prompt_length + count]
        wants_top = sequence.request.config.top_logprobs
        self.queue.updates[sequence, sent.tokens] = Update(
            prompt_index=sequence.request.prompt_index,
            sample_index=sequence.sample_index,
            text=text[sent.characters :],
            token_ids=new["id"].tolist(),
            completion=completion,
            steps=new["step"].tolist(),
            logprobs=new["logprob"].tolist(),
            top_logprobs=top_logprobs_of(sequence, first, new) if wants_top else (),
        )
        self._sent = _Sent(count, len(text), completion is not None)

    def send_partial_blocks(self, block_start: int, steps_before: int) -> None:
        """Queues each unfinished state that a block has had since step `steps_before`."""
        if self.ending:
            return
        sequence, progress = self._sequence, self._table.progress(self._sequence)
        first = max(block_start, sequence.prompt_length)
        block = self._table.records(sequence)[first : block_start + sequence.block_length].tolist()
        for step in range(max(steps_before, self._sent_steps) + 1, progress.total_steps + 1):
            state = [token if token >= 0 and at <= step else None for token, _, _, at, _ in block]
            if None in state or progress.block_start == block_start:
                self.queue.updates[sequence, block_start, step] = Update(
                    prompt_index=sequence.request.prompt_index,
                    sample_index=sequence.sample_index,
                    text="",
                    token_ids=[],
                    block=state,
                )

    def _restart_search(self) -> None:
        request = self._sequence.request
        self._searched = 0  # Final tokens that have been searched for an ending.
        self._text: TextStream | None = None
        if request.tokenizer is not None and (self.queue.streaming or self._stop_strings):
            self._text = TextStream(
                request.tokenizer,
                self._stop_strings,
                special_tokens=not request.config.skip_special_tokens,
                reply=request.reply,
                grammar=request.grammar,
            )

    def _find_ending(self) -> None:
        """Searches the newly final tokens for a stop token, a stop string or the limit."""
        sequence, request = self._sequence, self._sequence.request
        if not (final := min(self.num_generated, self._max_tokens)):
            return
        if self.ending and not self._stop_strings:
            return
        self._first_block_at = self._first_block_at or time.perf_counter()
        output = self._table.token_ids(sequence)[sequence.prompt_length :]
        last = self.ending.num_tokens if self.ending else self._max_tokens
        stop_ids, min_tokens = self._stop_ids, request.config.min_tokens
        for count, token in enumerate(output[self._searched : final].tolist(), self._searched + 1):
            is_stop = token in stop_ids
            # The text gets a stop token too, since a stop string may end with it.
            if self._text and self._text.push(
                token, may_stop=count >= min_tokens, last=is_stop or count == last
            ):
                self.ending = Ending("stop", count, is_stop, self._text.stop_index)
            elif is_stop:
                self.ending = Ending("stop", count, by_stop_token=True)
            elif count == self._max_tokens:
                self.ending = self.ending or Ending("length", count)  # A grammar's ending stands.
            else:
                continue
            break
        self._searched = min(self.num_generated, final)

    def _completion(self) -> Completion:
        assert self.ending
        now = time.perf_counter()
        metrics = Metrics(
            first_block_seconds=(self._first_block_at or now) - self._arrived_at,
            seconds=now - self._arrived_at,
            cached_tokens=self._sequence.prefix_hit_tokens or 0,
            forward_tokens=self._table.forward_tokens(self._sequence),
            queue_seconds=(self.admitted_at or now) - self._arrived_at,
        )
        count, versions = self.ending.num_tokens, list[int]()
        for version, start in self.version_starts.items():
            versions[start:] = [version] * (count - start)
        return make_completion(self._sequence, self._table, self.ending, metrics, versions)


class OutputProcessor:
    """Knows which sequences are unfinished, and takes their results to their callers."""

    def __init__(self, table: SlotTable) -> None:
        self._table = table
        self._weight_version = 0
        # After Ctrl-C or a failure, the engine is rebuilt from these and their final tokens.
        self.live: dict[Sequence, SequenceOutput] = {}
        self._needs_each_block = np.zeros_like(table.occupied)  # By slot, as is the next.
        self._every_step = np.zeros_like(table.occupied)

    def add(self, sequence: Sequence, queue: OutputQueue) -> None:
        queue.requests.setdefault(sequence.request.prompt_index, []).append(sequence)
        self.live[sequence] = SequenceOutput(sequence, queue, self._table, self._weight_version)

    def start_weight_version(self) -> None:
        """Notes that new weights write all tokens that are not final yet."""
        self._weight_version += 1
        for output in self.live.values():
            output.version_starts[self._weight_version] = output.num_generated

    def admit(self, sequence: Sequence) -> None:
        """Notes what a sequence that has just got a slot wants to be told."""
        slot, output = self._table.slot_of(sequence), self.live[sequence]
        output.admitted_at = output.admitted_at or time.perf_counter()
        self._needs_each_block[slot] = output.needs_each_block
        self._every_step[slot] = output.queue.every_step

    def has_pending(self, queue: OutputQueue) -> bool:
        groups = queue.requests.values()
        return any(sequence in self.live for group in groups for sequence in reversed(group))

    def sequences_of(self, queue: OutputQueue, prompt_index: int) -> list[Sequence]:
        return [each for each in queue.requests.get(prompt_index, ()) if each in self.live]

    def end(self, sequence: Sequence, ending: Ending) -> None:
        """Ends an output, unless it has ended already. `send` then delivers the completion."""
        output = self.live[sequence]
        output.ending = output.ending or ending

    def send(self, sequence: Sequence) -> bool:
        """Queues the sequence's new tokens, and returns whether its output has ended."""
        output = self.live[sequence]
        output.send()
        if output.ending:
            output.queue.finished_tokens += output.ending.num_tokens
        return output.ending is not None

    def send_updates(self, block_start: np.ndarray, total_steps: np.ndarray) -> list[Sequence]:
        """Queues a step's news, given each slot's progress before it. Returns those that ended.

        Array operations find the slots with news, so most sequences cost no Python in most steps.
        """
        fields, sequences = self._table.fields, self._table.sequences
        for slot in np.flatnonzero(self._every_step & (fields.total_steps > total_steps)).tolist():
            self.live[sequences[slot]].send_partial_blocks(
                block_start.item(slot), total_steps.item(slot)
            )
        ended = []
        has_news: SlotMask = self._needs_each_block & (fields.block_start > block_start)
        for slot in np.flatnonzero(has_news | (fields.done != 0)).tolist():
            sequence = sequences[slot]
            if self.send(sequence):
                ended.append(sequence)
            self._needs_each_block[slot] = self.live[sequence].needs_each_block
            if self._every_step[slot] and (taken := fields.block_step.item(slot)):
                # Speculation has ended a block and started the next in one pass.
                steps_before = fields.total_steps.item(slot) - taken
                self.live[sequence].send_partial_blocks(fields.block_start.item(slot), steps_before)
        return ended

    def fail(self, sequence: Sequence, error: Exception) -> None:
        self.live[sequence].queue.failures.append(Failure(sequence.request.prompt_index, error))

    def remove(self, sequence: Sequence) -> None:
        requests, index = self.live.pop(sequence).queue.requests, sequence.request.prompt_index
        if not any(sibling in self.live for sibling in reversed(requests[index])):
            del requests[index]
