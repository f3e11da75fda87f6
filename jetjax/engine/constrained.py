"""A request under a grammar. Its blocks fill from the left, and forced tokens cost no step.

The first masked position, the *frontier*, is drawn under the grammar's mask and always revealed.
The device also reveals those of the sampler's picks that follow it without a gap. The host keeps as
many of them as the grammar allows, since a token past a hole could leave no valid way on.
"""

import dataclasses
import itertools

from jetjax.decoding.policies import Window
from jetjax.engine.request import Ending, Request, Task
from jetjax.outputs import Completion


class ConstrainedRequest(Request):
    def __init__(self, task: Task, sample_index: int, stream: int, *, streaming: bool) -> None:
        assert task.grammar is not None
        self.grammar = task.grammar
        self._forced: list[bool] = []
        self._closing = _closing_token(task)
        self.diverged = False  # Its last step ended otherwise than the device took it to.
        super().__init__(task, sample_index, stream, streaming=streaming)

    @property
    def untouched(self) -> bool:
        first = max(self.block_start, self.prompt_length)
        return len(self.masked) == self.block_start + self.block_length - first

    @property
    def window(self) -> Window:
        """The approximate caches open a block beside its masks, even if forced tokens lead it."""
        return self.policy.window(self, self.block_start, int(not self.untouched))

    @property
    def on_last_step(self) -> bool:
        return len(self.masked) == 1

    @property
    def may_stop(self) -> bool:
        """Whether `min_tokens` allows a stop token at the frontier."""
        return self.masked[0] - self.prompt_length >= self.task.config.min_tokens

    def rewind(self) -> None:
        """With a new matcher, since not every grammar can be rolled back."""
        super().rewind()
        if not self.ending:
            self.matcher = self.grammar.matcher()
            for token in self.tokens[self.prompt_length : self.block_start]:
                self.matcher.advance(token)
            self._jump()

    def reveal(self, rows: list[list[float]]) -> bool:
        self.drawing = False
        self.step += 1
        start, jumps = self.block_start, self.task.config.jump_forward
        revealed, kept = [row for row in rows if row[0] >= 0], 0
        for drawn, logprob, entropy in revealed:
            token, forced = int(drawn), self._next_forced() if jumps else None
            if self.ending or (kept and not self._admits(token, forced)):
                break
            self._write(token, (logprob, entropy) if forced is None else None)
            kept += 1
        self.diverged = self._jump() or kept < len(revealed)
        if self.diverged:
            self.void_pass()
        return bool(self.ending) or self.block_start > start

    def stop(self) -> None:
        """Ends at the frontier, without a stop token."""
        self.ending = Ending("stop", self.masked[0] - self.prompt_length)

    def _admits(self, token: int, forced: int | None) -> bool:
        if forced is not None:
            return token == forced
        return self._is_stop(token) or self.matcher.admits(token)

    def _is_stop(self, token: int) -> bool:
        """Where the grammar cannot end, a stop id is text like any other."""
        return token in self.task.stop_ids and self.matcher.can_end

    def _next_forced(self) -> int | None:
        if self.matcher.ahead:
            return self.matcher.ahead[0]
        return self._closing if self.matcher.must_end else None

    def _jump(self) -> bool:
        """Writes the forced tokens, across blocks, and says whether there were any."""
        jumped = False
        while self.task.config.jump_forward and not self.ending:
            if (token := self._next_forced()) is None:
                break
            self._write(token, None)
            jumped = True
        return jumped

    def _write(self, token: int, figures: tuple[float, float] | None) -> None:
        """Fills the frontier. A forced token has no `figures`, and shares the step before it."""
        position = self.masked.pop(0)
        index = position - self.prompt_length
        self._fill(position, token, *(figures or (0.0, 0.0)))
        self._forced[index:] = [figures is None]
        if self._is_stop(token):
            self.ending = Ending("stop", index + 1, by_stop_token=True)
            return
        self.matcher.advance(token)
        full = index + 1 == self.task.max_tokens
        if (full or self._closing is None) and self.matcher.must_end:
            self.ending = Ending("stop", index + 1)
        elif full:
            self.ending = Ending("length", index + 1)
        elif not self.masked:
            if self._text:
                for final in self.tokens[max(self.block_start, self.prompt_length) :]:
                    self._text.push(final, may_stop=False)
            self.block_start += self.block_length
            self._open_block()

    def _text_of(self, token_ids: list[int]) -> str:
        return self.grammar.vocabulary.text(token_ids)

    def _completion(self) -> Completion:
        """Nothing is cut off: the rest of its last block was still masked."""
        whole = super()._completion()
        forced = self._forced[: len(whole.token_ids)]
        return dataclasses.replace(whole, forced=forced, cut_token_ids=[], cut_steps=[])


def _closing_token(task: Task) -> int | None:
    """The stop id that follows a finished grammar: for a chat, the one that ends its turns."""
    assert task.tokenizer is not None
    fallbacks = (task.tokenizer.eos_token_id, *sorted(task.stop_ids))
    likely = itertools.chain(reversed(task.prompt), fallbacks)
    return next(filter(task.stop_ids.__contains__, likely), None)
