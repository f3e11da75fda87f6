"""One sample of one prompt, from its first block to its `Completion`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jetjax.config import GenerationConfig
from jetjax.decoding.policies import Policy, Window, first_block_start
from jetjax.decoding.reveal import SplitSampler
from jetjax.decoding.speculation import Method, SelfVerify
from jetjax.decoding.text import TextStream
from jetjax.engine.facts import facts_of
from jetjax.engine.sequence import Sequence
from jetjax.model.tokenizer import Tokenizer
from jetjax.outputs import Completion, FinishReason, Update

if TYPE_CHECKING:
    from jetjax.decoding.grammar.compiled import Compiled
    from jetjax.engine.speculation.speculator import Speculator


class Task(NamedTuple):
    """A checked prompt with its settings resolved, shared by all of its samples."""

    prompt_index: int
    prompt: list[int]
    config: GenerationConfig
    block_length: int
    num_steps: int
    confidence: int  # An index into CONFIDENCES.
    sampler: SplitSampler
    max_tokens: int  # The config's, or less where `max_length` comes first.
    stop_ids: frozenset[int]
    mask_id: int | None  # None for a causal model.
    tokenizer: Tokenizer | None
    policy: Policy
    speculation: Method | None = None
    grammar: "Compiled | None" = None

    @property
    def canvas_end(self) -> int:
        """Where its last block ends."""
        first = first_block_start(len(self.prompt), self.block_length, grid=self.policy.on_grid)
        end = len(self.prompt) + self.max_tokens
        return end + (first - end) % self.block_length

    @property
    def cache_slots(self) -> int:
        """The most positions that it will have in the cache."""
        needed_side = 2 * self.block_length * isinstance(self.speculation, SelfVerify)
        return self.canvas_end - (self.mask_id is None) + needed_side


class Ending(NamedTuple):
    reason: FinishReason
    kept: int
    by_stop_token: bool = False


class Request(Sequence):
    """A block becomes final by one assignment, to `block_start` or to `ending`.

    All other state can be rebuilt from the final tokens, which is how `rewind` survives Ctrl-C.
    """

    masked: list[int]  # Its open positions, kept apart from the ids: a prompt may hold the mask id.
    _steps_before: int

    def __init__(self, task: Task, sample_index: int, stream: int, *, streaming: bool) -> None:
        super().__init__(task.prompt, task.block_length, task.canvas_end, task.policy)
        self.task = task
        self.facts = facts_of(task)
        self.sample_index = sample_index
        self.stream = stream  # Of noise.
        self.streaming = streaming
        self.ending: Ending | None = None
        self.speculator: Speculator | None = None
        self.speculates = task.speculation is not None
        # One entry for each position after the prompt.
        self._logprobs: list[float] = []
        self._entropies: list[float] = []
        self._steps: list[int] = []
        self.counted = 0  # Of its tokens, those that the caller's progress includes.
        self._reported = (0, 0, False)  # Tokens, characters, and the end.
        self.rewind()

    @property
    def num_generated(self) -> int:
        """Tokens that are final."""
        if self.ending:
            return self.ending.kept
        return max(self.block_start - len(self.task.prompt), 0)

    @property
    def block(self) -> list[int]:
        return self.tokens[self.block_start :]

    @property
    def untouched(self) -> bool:
        """Whether its block is as it was opened."""
        return self.step == 0

    @property
    def upcoming(self) -> Window | None:
        """While a draw is under way, nobody knows yet whether it ends the block.

        On a grid, the next block's window holds this one's, so the device can choose between them.
        Elsewhere this guesses that only a last step ends it, and a wrong guess voids the span.
        """
        if not self.drawing:
            return self.window
        following, last = self.block_start + self.block_length, self.on_last_step
        if following < self.canvas_end and (last or self.policy.on_grid):
            return self.policy.window(self, following, 0)
        return None if last else self.policy.window(self, self.block_start, self.step + 1)

    @property
    def on_last_step(self) -> bool:
        return self.step + 1 >= self.task.num_steps

    def propose(self, most: int) -> int:
        return self.speculator.propose(most) if self.speculator else 0

    def rewind(self) -> None:
        """Goes back to the start of the current block. The noise is fixed, so nothing is lost."""
        self.forget_cache()
        self.drawing = False  # True from the start of a draw until its result is applied.
        if self.speculator:
            self.speculator.reset()
        if self.ending:
            return
        self._seen: bytearray | None = None
        self._text = self._text_stream()
        self._open_block()

    def reveal(self, rows: list[list[float]]) -> bool:
        """Applies a step's result, and says whether that finished the block.

        Each masked position has a row: its token or ~token, log-probability and entropy.
        """
        self.drawing = False
        self.step += 1
        still_masked = []
        for position, (token, logprob, entropy) in zip(self.masked, rows, strict=True):
            if token < 0:
                still_masked.append(position)
            else:
                self._fill(position, int(token), logprob, entropy)
        self.masked = still_masked
        if not still_masked:
            self._close_block()
        return not still_masked

    def abort(self) -> None:
        self.ending = self.ending or Ending("abort", self.num_generated)

    def seen_tokens(self, vocab_size: int) -> bytearray:
        """A bit for each id in the prompt or revealed since, for the repetition penalty."""
        if self._seen is None:
            self._seen, masked = bytearray(-(-vocab_size // 8)), set(self.masked)
            set_bits(self._seen, (t for p, t in enumerate(self.tokens) if p not in masked))
        return self._seen

    def report(self, updates: dict[object, Update]) -> None:
        """Adds what is new since the last report. If cut short, it can safely be called again."""
        tokens, characters, ended = self._reported
        if ended or (tokens == self.num_generated and not self.ending):
            return
        completion = self._completion() if self.ending else None
        text = completion.text if completion else self._safe_text()
        start = len(self.task.prompt)
        updates[self, tokens] = Update(
            prompt_index=self.task.prompt_index,
            sample_index=self.sample_index,
            text=text[characters:],
            token_ids=self.tokens[start + tokens : start + self.num_generated],
            completion=completion,
        )
        self._reported = (self.num_generated, len(text), completion is not None)

    def report_block(self, updates: dict[object, Update]) -> None:
        """Adds the state of the unfinished block."""
        first, masked = len(self.task.prompt) + self.num_generated, set(self.masked)
        updates[self, first, self.step] = Update(
            prompt_index=self.task.prompt_index,
            sample_index=self.sample_index,
            text="",
            token_ids=[],
            block=[None if p in masked else t for p, t in enumerate(self.tokens[first:], first)],
        )

    def _fill(self, position: int, token: int, logprob: float, entropy: float) -> None:
        index = position - self.prompt_length
        self.tokens[position] = token
        self._logprobs[index], self._entropies[index] = logprob, entropy
        self._steps[index] = self._steps_before + self.step
        if self._seen is not None:
            set_bits(self._seen, [token])

    def _open_block(self) -> None:
        generated = self.num_generated
        first = self.prompt_length + generated
        self.step = 0
        self.masked = list(range(first, self.block_start + self.block_length))
        zeros = [0] * len(self.masked)
        self.tokens[first:] = [self.task.mask_id or 0] * len(zeros)
        last_block = self._steps[max(generated - self.block_length, 0) : generated]
        self._steps_before = max(last_block) if last_block else 0
        self._logprobs[generated:] = self._entropies[generated:] = self._steps[generated:] = zeros

    def _close_block(self) -> None:
        task = self.task
        for index in range(self.num_generated, min(len(self._steps), task.max_tokens)):
            token, kept = self.tokens[self.prompt_length + index], index + 1
            by_token = token in task.stop_ids
            # The stream sees a stop token too, since a stop string may end with it.
            by_text = self._text and self._text.push(token, may_stop=kept >= task.config.min_tokens)
            if by_token or by_text:
                self.ending = Ending("stop", kept, by_stop_token=by_token)
            elif kept == task.max_tokens:
                self.ending = Ending("length", kept)
            if self.ending:
                return
        self.block_start += self.block_length
        self._open_block()

    def _text_stream(self) -> TextStream | None:
        """Over the final tokens, if a stream or a stop string needs the text as it grows."""
        if self.task.tokenizer is None or not (self.streaming or self.task.config.stop):
            return None
        stream = TextStream(self.task.tokenizer, self.task.config.stop)
        for token in self.tokens[self.prompt_length : self.block_start]:
            stream.push(token, may_stop=False)
        return stream

    def _text_of(self, token_ids: list[int]) -> str:
        assert self.task.tokenizer is not None
        return self.task.tokenizer.text(token_ids)

    def _safe_text(self) -> str:
        return self._text.safe_text() if self._text else ""

    def _completion(self) -> Completion:
        assert self.ending
        task, (reason, kept, by_stop_token) = self.task, self.ending
        generated = self.tokens[len(task.prompt) :]
        cut = slice(kept, kept if reason == "abort" else None)  # Its last block still has masks.
        text, token_texts, steps = "", [], self._steps_before + self.step
        if task.tokenizer is not None:
            text = self._text_of(generated[: kept - by_stop_token])
            token_texts = task.tokenizer.token_texts(generated[:kept])
        return Completion(
            prompt_index=task.prompt_index,
            sample_index=self.sample_index,
            text=text[: self._text.stop_index] if self._text else text,
            finish_reason=reason,
            forward_passes=self.speculator.passes if self.speculator else steps,
            prompt_token_ids=list(task.prompt),
            token_ids=generated[:kept],
            logprobs=self._logprobs[:kept],
            entropies=self._entropies[:kept],
            steps=self._steps[:kept],
            cut_token_ids=generated[cut],
            cut_steps=self._steps[cut],
            config=task.config,
            token_texts=token_texts,
            forced=[False] * kept,
        )


def set_bits(bits: bytearray, indices: Iterable[int]) -> None:
    for index in indices:
        bits[index >> 3] |= 1 << (index & 7)
