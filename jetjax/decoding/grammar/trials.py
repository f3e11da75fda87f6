"""Asks llguidance about small grammars, over single bytes and so without a model."""

import functools
import json
from typing import Any

import llguidance


def problem_with(body: dict[str, Any]) -> str:
    """Why llguidance refuses a grammar. Empty if it does not."""
    return llguidance.LLMatcher.validate_grammar(json.dumps({"grammars": [body]}))


class Trial:
    def __init__(self, body: dict[str, Any]) -> None:
        source = json.dumps({"grammars": [body]})
        self._start = llguidance.LLMatcher(_bytes(), source, log_level=0)

    def dead_ends_after(self, text: str) -> bool:
        """Whether the grammar leads into `text`, and can then neither go on nor end."""
        if self._start.is_error():
            return False
        matcher = self._start.deep_copy()
        matcher.consume_tokens(list(text.encode()))
        matcher.compute_bitmask()
        return matcher.is_error() and "NoExtension" in matcher.get_error()


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
