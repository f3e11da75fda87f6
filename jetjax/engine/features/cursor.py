"""A request's place in its grammar. Its blocks fill from the left, and forced tokens cost no step.

The first masked position, the *frontier*, is drawn under the grammar's mask and always revealed.
The device also reveals those of the sampler's picks that follow it without a gap. The host keeps as
many of them as the grammar allows, since a token past a hole could leave no valid way on.
"""

import itertools

from jetjax.engine.request import Ending, Request, Task

type Drawn = tuple[int, float, float]  # A token, its log-probability and its entropy.


class Cursor:
    def __init__(self, request: Request) -> None:
        """Reads the final tokens with a new matcher, since not every grammar can be rolled back."""
        task = self.task = request.task
        assert task.grammar is not None
        self.grammar, self.matcher = task.grammar, task.grammar.matcher()
        self._closing = _closing_token(task)
        if not request.ending:
            for token in request.final_ids():
                self.matcher.advance(token)
            self._jump(request)

    def take_step(self, request: Request, revealed: list[Drawn]) -> bool:
        """Keeps the valid part of a step, then jumps. Says whether the device did otherwise."""
        request.step, request.steps = request.step + 1, request.steps + 1
        jumps, kept = self.task.config.jump_forward, 0
        for token, logprob, entropy in revealed:
            forced = self._next_forced() if jumps else None
            if request.ending or (kept and not self._admits(token, forced)):
                break
            self._write(request, token, (logprob, entropy) if forced is None else None)
            kept += 1
        return self._jump(request) or kept < len(revealed)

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

    def _jump(self, request: Request) -> bool:
        """Writes the forced tokens, across blocks, and says whether there were any."""
        jumped = False
        while self.task.config.jump_forward and not request.ending:
            if (token := self._next_forced()) is None:
                break
            self._write(request, token, None)
            jumped = True
        return jumped

    def _write(self, request: Request, token: int, figures: tuple[float, float] | None) -> None:
        """Fills the frontier. A forced token has no `figures`, and shares the step before it."""
        length = written(request) + 1
        entry = (token, *(figures or (0.0, 0.0)), request.steps, figures is None)
        request.storage.tokens[request.prompt_length + length - 1] = entry
        request.masks -= 1
        if self._is_stop(token):
            request.ending = Ending("stop", length, by_stop_token=True)
            return
        self.matcher.advance(token)
        full = length == self.task.max_tokens
        if (full or self._closing is None) and self.matcher.must_end:
            request.ending = Ending("stop", length)
        elif full:
            request.ending = Ending("length", length)
        elif not request.masks:
            request.block_start += request.block_length
            request.step, request.masks = 0, request.block_length


def written(request: Request) -> int:
    """How many tokens of a constrained completion come before the frontier."""
    return request.block_start + request.block_length - request.masks - request.prompt_length


def _closing_token(task: Task) -> int | None:
    """The stop id that follows a finished grammar: for a chat, the one that ends its turns."""
    assert task.tokenizer is not None
    fallbacks = (task.tokenizer.eos_token_id, *sorted(task.stop_ids))
    likely = itertools.chain(reversed(task.prompt), fallbacks)
    return next(filter(task.stop_ids.__contains__, likely), None)
