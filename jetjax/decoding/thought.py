"""The reasoning in `<think>` tags with which some models start an answer."""

from typing import Literal

THINK, END_THINK = "<think>", "</think>"

# Whether a completion starts within a thought, may open one itself, or is all answer.
type Thought = Literal["open", "possible", "none"]


def thought_after(prompt: str) -> Thought:
    """A chat template may open the model's thought, or close it to turn thinking off."""
    end = prompt.rstrip()
    return "open" if end.endswith(THINK) else "none" if end.endswith(END_THINK) else "possible"


class ThoughtSplitter:
    """Parts a text into thought and answer as it arrives. Where it is cut changes nothing.

    The tags belong to neither, and nor does the whitespace around a thought.
    """

    def __init__(self, thought: Thought) -> None:
        self._state, self._held = thought, ""
        self._skips_space = thought == "open"

    @property
    def undecided(self) -> bool:
        """Whether the text so far may yet open a thought."""
        return self._state == "possible"

    def feed(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """What is now sure to be thought, and to be answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._state == "possible":
            if (start := text.lstrip()).startswith(THINK):
                text, self._state, self._skips_space = start.removeprefix(THINK), "open", True
            elif THINK.startswith(start) and not final:
                self._held = text
                return "", ""
            else:
                self._state = "none"
        if self._state == "open":
            thought, closed, text = self._after_space(text).partition(END_THINK)
            if closed:
                thought, self._state, self._skips_space = thought.rstrip(), "none", True
            elif not final:
                thought, self._held = split_before_tag(thought, END_THINK)
        return thought, self._after_space(text)

    def _after_space(self, text: str) -> str:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        return text


def split_before_tag(text: str, tag: str) -> tuple[str, str]:
    """Splits off an ending that may be the start of `tag`, with the whitespace before that."""
    begun = next(size for size in range(len(tag) - 1, -1, -1) if text.endswith(tag[:size]))
    sure = text[: len(text) - begun].rstrip()
    return sure, text[len(sure) :]
