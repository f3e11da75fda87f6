"""Text as tokens arrive: whole characters only, and cut at a stop string."""

from collections.abc import Sequence

from jetjax.model.tokenizer import BROKEN, Tokenizer


class TextStream:
    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stop_strings
        self._longest_stop = max(map(len, stop_strings), default=0)
        self._settled = ""  # Text that no later token can change.
        # Tokens decode differently at the start of a text, so the last settled ones go in front.
        self._context: list[int] = []
        self._context_length = 0
        self._pending: list[int] = []
        self._searched = 0
        self.stop_index: int | None = None  # Where in the text the stop string begins.

    def push(self, token: int, *, may_stop: bool) -> bool:
        """Adds a token, and says whether it completes a stop string."""
        self._pending.append(token)
        fresh = self._tokenizer.text(self._context + self._pending)[self._context_length :]
        if self._stops:
            text = self._settled + fresh.rstrip(BROKEN)
            starts = [text.find(s, max(self._searched - len(s) + 1, 0)) for s in self._stops]
            self._searched = len(text)
            if may_stop and max(starts) >= 0:
                self.stop_index = min(start for start in starts if start >= 0)
                return True
        if self._settles(token, fresh):
            self._settled += fresh
            self._context, self._pending = self._pending, []
            self._context_length = len(self._tokenizer.text(self._context))
        return False

    def safe_text(self) -> str:
        """The text so far, less an ending that may yet grow into a stop string."""
        for length in range(min(self._longest_stop - 1, len(self._settled)), 0, -1):
            if any(stop.startswith(self._settled[-length:]) for stop in self._stops):
                return self._settled[:-length]
        return self._settled

    def _settles(self, token: int, fresh: str) -> bool:
        if not fresh or fresh.endswith(BROKEN) or self._tokenizer.is_raw_byte(token):
            return False
        return token not in self._tokenizer.special_ids.values()  # Skipped, so it ends no run.
