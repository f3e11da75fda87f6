"""An output's position in its grammar. Blocks fill from the left, and forced tokens cost no step.

The first masked position, the *frontier*, is sampled under the grammar's mask and always revealed.
The device also reveals the sampler's choices that follow the frontier without a gap, since a token
past a gap could leave no valid continuation. The cursor keeps as many as the grammar allows.
"""

import copy
import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import UInt32

from jetjax.config import GenerationConfig
from jetjax.outputs import FinishReason

if TYPE_CHECKING:  # Importing llguidance takes time, and most calls need none of it.
    from jetjax.grammar.compiled import Compiled


class Token(NamedTuple):
    """A revealed token with its statistics, which are 0 for a forced token."""

    id: int
    logprob: float = 0.0
    entropy: float = 0.0
    forced: bool = False


class Cursor:
    """One sample's matcher, with the rules for stop tokens, length and jump-forward."""

    def __init__(
        self,
        grammar: "Compiled",
        config: GenerationConfig,
        max_tokens: int,
        stop_ids: Collection[int],
        closing: int | None,
        output: Iterable[int],
    ) -> None:
        """Reads `output` with a new matcher, since not every grammar can be rolled back."""
        self.grammar = grammar
        self.matcher = grammar.matcher()
        self._config = config
        self._max_tokens = max_tokens
        self._stop_ids = stop_ids
        self._closing = closing  # The stop id to write once the grammar is complete.
        self.finish_reason: FinishReason | None = None
        self.by_stop_token = False
        for token in output:
            self.matcher.advance(token)

    @property
    def length(self) -> int:
        """The number of tokens before the frontier."""
        return len(self.matcher.token_ids) + self.by_stop_token

    def take(self, revealed: Iterable[Token], most_forced: int = sys.maxsize) -> list[Token]:
        """Consumes and returns a step's valid tokens, and the forced tokens that follow them.

        A run of more than `most_forced` forced tokens goes on in the next step.
        """
        kept: list[Token] = []
        for token in revealed:
            forced = self._next_forced()
            if self.finish_reason or (kept and not self._admits(token.id, forced)):
                break
            kept.append(token if forced is None else Token(token.id, forced=True))
            self._advance(token.id)
        for _ in range(most_forced):
            if self.finish_reason or (forced := self._next_forced()) is None:
                break
            kept.append(Token(forced, forced=True))
            self._advance(forced)
        return kept

    def fork(self) -> "Cursor":
        """A copy that can read on without changing this cursor."""
        other = copy.copy(self)
        other.matcher = self.matcher.fork()
        return other

    def after(self, token_ids: Iterable[int]) -> "Cursor | None":
        """A copy that has read these guessed tokens. None if they are invalid or end the output."""
        other = self.fork()
        for token in token_ids:
            if not other._admits(token, other._next_forced()):
                return None
            other._advance(token)
            if other.finish_reason:
                return None
        return other

    def allow_ending(self, bits: UInt32[np.ndarray, "words"]) -> None:
        """Sets the stop ids in the mask of a matcher that can end. Raises if it has failed."""
        try:
            self.matcher.raise_if_failed()
        except ValueError:
            self.grammar.renew()
            raise
        stops = np.zeros_like(bits)
        for token in self._stop_ids:
            stops[token // 32] |= 1 << token % 32
        bits &= ~stops
        # The grammar outranks `min_tokens`.
        if self.length >= self._config.min_tokens or not bits.any():
            bits |= stops
        if not bits.any():
            self.finish_reason = "stop"

    def _admits(self, token: int, forced: int | None) -> bool:
        if forced is not None:
            return token == forced
        return self._is_stop(token) or self.matcher.admits(token)

    def _is_stop(self, token: int) -> bool:
        """Whether `token` ends the output. Where the grammar cannot end, a stop id is text."""
        return token in self._stop_ids and self.matcher.can_end

    def _next_forced(self) -> int | None:
        if not self._config.jump_forward:
            return None
        if self.matcher.ahead:
            return self.matcher.ahead[0]
        return self._closing if self.matcher.must_end else None

    def _advance(self, token: int) -> None:
        if self._is_stop(token):
            self.finish_reason = "stop"
            self.by_stop_token = True
            return
        self.matcher.advance(token)
        full = self.length == self._max_tokens
        if (full or self._closing is None) and self.matcher.must_end:
            self.finish_reason = "stop"
        elif full:
            self.finish_reason = "length"


def closing_token(prompt: Sequence[int], eos: int | None, stop_ids: Collection[int]) -> int | None:
    """The stop id that follows a finished grammar: for a chat, the one that ends its turns."""
    likely = itertools.chain(reversed(prompt), [eos], sorted(stop_ids))
    return next(filter(stop_ids.__contains__, likely), None)
