"""Grammars compiled for a model's tokens, and the caches that keep them."""

import functools
import itertools
import os
from typing import TYPE_CHECKING

import llguidance

from jetjax.decoding.grammar.lark import Rules
from jetjax.decoding.grammar.matcher import Matcher
from jetjax.decoding.grammar.vocabulary import Vocabulary
from jetjax.model.params import Params
from jetjax.text.codec import Codec
from jetjax.text.reply_formats import hidden_tokens

if TYPE_CHECKING:
    from jetjax.decoding.grammar.grammar import Grammar

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_COPIES_EACH = 256  # A lexer keeps every state that it meets, up to a limit, so it is renewed.
_CHECKED_AHEAD = 256  # Forced tokens that the first check walks. A very long run takes too long.
_LARGE = 50_000  # Characters of a grammar that takes too long to compile once for each core.


class Compiled:
    """Hands out matchers, as copies of a few originals.

    Copies share their original's lexer and its lock, so masks can only be computed in parallel
    across originals.
    """

    def __init__(self, grammar: "Grammar", vocabulary: Vocabulary) -> None:
        self.vocabulary, self._source = vocabulary, grammar.source
        self._width = 1 if len(grammar.source) > _LARGE else min(2 * (os.cpu_count() or 1), 32)
        self._copies = itertools.count()
        self.renew()
        # Only a mask shows that a language is empty.
        first = self.matcher()
        first.consume(list(first.ahead)[:_CHECKED_AHEAD])
        first.allowed()
        if grammar.kind == "lark":
            Rules(grammar.text).require_live_terminals()

    def matcher(self) -> Matcher:
        turn, place = divmod(next(self._copies), self._width)
        original = self._originals.get(place)
        if original is None or turn % _COPIES_EACH == 0:
            tokens = self.vocabulary.native
            original = llguidance.LLMatcher(tokens, self._source, log_level=0, limits=_LIMITS)
            self._originals[place] = original
        return Matcher(original.deep_copy(), self.vocabulary)

    def renew(self) -> None:
        """A matcher that failed may have left its lexer unfit for the next."""
        self._originals: dict[int, llguidance.LLMatcher] = {}


def compile_for(grammar: "Grammar", params: Params) -> Compiled:
    if not isinstance(params, Params):
        raise ValueError(f"expected params from jetjax.load, not {params!r:.80}")
    if params.tokenizer is None:
        raise ValueError("a grammar needs a tokenizer, and this model has none")
    model = params.config
    mask_id = None if model.causal else model.mask_token_id
    codec = params.tokenizer.codec
    named = _named_tokens(grammar, codec) if grammar.kind == "lark" else frozenset()
    return _compiled(grammar, _vocabulary(codec, model.vocab_size, mask_id, named))


@functools.lru_cache(maxsize=64)
def _named_tokens(grammar: "Grammar", codec: Codec) -> frozenset[int]:
    """The ordinary added tokens, such as `<tool_call>`, that a Lark grammar names as tokens."""
    names = Rules(grammar.text).special_tokens.difference(hidden_tokens(codec).values())
    return frozenset(index for index, token in codec.added.items() if token.content in names)


_vocabulary = functools.lru_cache(maxsize=8)(Vocabulary)
_compiled = functools.lru_cache(maxsize=64)(Compiled)
