"""A job's prompts: checked as far as can be without the model, and then kept on disk."""

import contextlib
import dataclasses
import difflib
import hashlib
import json
import logging
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jetjax import checks
from jetjax.config import GenerationConfig
from jetjax.jobs.formats import BadLine
from jetjax.text.chat import check_messages

_SETTINGS = [field.name for field in dataclasses.fields(GenerationConfig)]
# What other engines' files say, and what does that here. A dataset's columns have such names too.
_FOREIGN_KEYS = {
    key: advice
    for advice, keys in {
        "Put it in 'messages'": ("system", "system_prompt", "tools"),
        "The setting is 'grammar'": ("regex", "json_schema", "response_format", "guided_json"),
        "The setting is 'max_tokens'": ("max_completion_tokens", "max_output_tokens", "gen_length"),
        "The setting is 'stop_token_ids'": ("stop_words",),
        "The setting is 'sampler'": ("remasking_strategy", "remasking"),
        "Each setting is a key of its own": ("sampling_params", "generation_config"),
    }.items()
    for key in keys
}
_MOST_NAMES_JUDGED = 1000

logger = logging.getLogger("jetjax")


class Entry(NamedTuple):
    """One item of the input."""

    index: int  # type: ignore[assignment]
    line: int
    fields: dict[str, Any]

    @property
    def prompt(self) -> Any:
        messages = self.fields.get("messages")
        return self.fields["prompt"] if messages is None else messages

    @property
    def settings(self) -> dict[str, Any]:
        """A table with gaps writes the whole numbers beside them as floats."""
        given = ((name, self.fields.get(name)) for name in _SETTINGS)
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given
            if value is not None
        }


class PromptFile:
    """Reads its input once, so that may be a pipe, or be edited while the job runs."""

    def __init__(self, name: str, items: Iterable[tuple[int, Any]], base: GenerationConfig) -> None:
        self.name = name
        self.samples = array("Q")  # The `n` of each entry.
        self._copy = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115
        self._judged = {"prompt", "messages", *_SETTINGS}
        digest = hashlib.sha256()  # Of the values, so that saving the file again changes nothing.
        try:
            for line, item in items:
                entry = self._checked(line, item, base)
                with self._copying():
                    self._copy.write(json.dumps(entry) + "\n")
                digest.update(json.dumps(entry.fields, sort_keys=True).encode())
            if not self.samples:
                raise ValueError("holds no prompts")
            with self._copying():
                self._copy.flush()
        except ValueError as error:
            self.close()
            raise ValueError(f"{name} {error}") from None
        self.digest = digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Entry]:
        self._copy.seek(0)
        return (Entry(*json.loads(line)) for line in self._copy)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Of writing the rest, which nobody will read.
            self._copy.close()

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.close()
            raise OSError(
                f"cannot keep a copy of the prompts in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder"
            ) from None

    def _checked(self, line: int, item: Any, base: GenerationConfig) -> Entry:
        fields = {"prompt": item} if isinstance(item, str | list) else item
        entry = Entry(len(self.samples), line, fields)
        try:
            _check_prompt(entry)
            settings = entry.settings
            config = dataclasses.replace(base, **settings) if settings else base
            self.samples.append(checks.whole_number("n", config.n, 1, 2**20))
        except ValueError as error:
            raise BadLine(line, error) from None
        self._warn_of_near_misses(entry)
        return entry

    def _warn_of_near_misses(self, entry: Entry) -> None:
        """Warns of what runs, but is unlikely to be meant, such as a misspelt setting."""
        place = (self.name, entry.line)
        for key in filter(self._is_new, entry.fields):
            near = difflib.get_close_matches(key.lower(), _SETTINGS, 1, 0.82)
            if advice := _FOREIGN_KEYS.get(key.lower(), near and f"The setting is {near[0]!r}"):
                message = "%s line %d: %r is only copied to the output. %s"
                logger.warning(message, *place, key, advice)
        last = entry.prompt[-1]
        if (
            isinstance(last, dict)
            and last["role"] == "assistant"
            and self._is_new("answered already")
        ):
            message = "%s line %d: the model sees the last message, its own, and answers anew"
            logger.warning(message, *place)

    def _is_new(self, name: str) -> bool:
        if new := name not in self._judged and len(self._judged) < _MOST_NAMES_JUDGED:
            self._judged.add(name)
        return new


def _check_prompt(entry: Entry) -> None:
    if not isinstance(entry.fields, dict):
        raise ValueError(f"expected an object or a string, not {json.dumps(entry.fields):.60}")
    given = [key for key in ("prompt", "messages") if entry.fields.get(key) is not None]
    if not given:
        keys = ", ".join(key for key, value in entry.fields.items() if value is not None) or "none"
        raise ValueError(
            f'it needs a "prompt" or "messages", and the keys with a value are {keys:.80}'
        )
    if len(given) > 1:
        raise ValueError('it has both "prompt" and "messages": rename the one that is not to run')
    [key], prompt = given, entry.prompt
    if prompt in ("", []):
        raise ValueError(f"{key} is empty")
    if isinstance(prompt, list) and (key == "messages" or isinstance(prompt[0], dict)):
        try:
            check_messages(prompt)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    elif key == "messages":
        raise ValueError(f"messages must be a list, not {prompt!r:.60}")
    elif isinstance(prompt, list):
        checks.token_ids("prompt", prompt)
    elif not isinstance(prompt, str):
        raise ValueError(f"prompt must be a string, token ids or messages, not {prompt!r:.60}")
    try:
        json.dumps(prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{key} holds half of a character (a lone surrogate)") from None
