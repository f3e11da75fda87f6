"""Text as tokens arrive: whole characters only, and cut at a stop string."""

from collections.abc import Iterable, Sequence

from jetjax.decoding.thought import Thought, ThoughtSplitter
from jetjax.model.tokenizer import Tokenizer
from jetjax.text.codec import utf8_decoder


class TextStream:
    """The work for each token does not depend on how many came before."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: Sequence[str],
        *,
        special_tokens: bool = False,
        thought: Thought = "none",
    ) -> None:
        self._codec = codec = tokenizer.codec
        self._skipped = {} if special_tokens else codec.special_names
        self._decoder, self._splitter = utf8_decoder(), ThoughtSplitter(thought)
        self._pieces: list[str] = []
        self._length = 0
        # The text may lack special tokens, so a stop string that names one needs its own search.
        special = [s for s in stop_strings if any(name in s for name in codec.special_ids)]
        self._in_text = _StopSearch(stop_strings)
        self._with_special_tokens = _StopSearch(special)
        self.stop_index: int | None = None  # Where in the text the stop string begins.

    def push(self, token: int, *, may_stop: bool) -> bool:
        """Adds a token, and says whether it completes a stop string."""
        if (name := self._skipped.get(token)) is not None:
            starts = self._with_special_tokens.feed(name, [self._length] * len(name))
        else:
            fresh = self._decoder.decode(self._codec.piece(token))
            self._pieces.append(fresh)
            self._length += len(fresh)
            # Stop strings are looked for in the answer alone, which is the end of the text.
            _, fresh = self._splitter.feed(fresh)
            places = range(self._length - len(fresh), self._length)
            starts = self._in_text.feed(fresh, places)
            starts += self._with_special_tokens.feed(fresh, places)
        if may_stop and starts:
            self.stop_index = min(starts)
            return True
        return False

    def safe_text(self) -> str:
        """The text so far, less an ending that may yet grow into a stop string."""
        self._pieces = ["".join(self._pieces)]
        starts = self._in_text.unfinished() + self._with_special_tokens.unfinished()
        if self._splitter.undecided:
            return ""
        return self._pieces[0][: min(starts, default=None)]


class _StopSearch:
    """Looks for stop strings at the end of a growing string, and keeps only that end.

    Each character comes with its place, an index into the stream's text. Results are such places.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._tail = ""
        self._places: list[int] = []

    def feed(self, fresh: str, places: Iterable[int]) -> list[int]:
        """Appends `fresh`, and returns where the stop strings that it completes begin."""
        if not self._stops:
            return []
        old, tail, known = len(self._tail), self._tail + fresh, [*self._places, *places]
        self._tail, self._places = tail[-self._longest :], known[-self._longest :]
        starts = (tail.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stops)
        return [known[start] for start in starts if start >= 0]

    def unfinished(self) -> list[int]:
        """Where each ending begins that is the start of a stop string."""
        endings = ((place, self._tail[index:]) for index, place in enumerate(self._places))
        return [
            place
            for place, ending in endings
            if any(stop.startswith(ending) and stop != ending for stop in self._stops)
        ]
