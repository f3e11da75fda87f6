"""Which part of an item is its prompt: as the user says, or as a known kind of data set has it."""

import copy
import dataclasses
import functools
import json
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jetjax import checks
from jetjax.config import GenerationConfig
from jetjax.model.params import Params
from jetjax.text.chat import check_messages

SETTINGS = [field.name for field in dataclasses.fields(GenerationConfig)]
CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("prompt", *CHAT_FIELDS, "question", "problem", "instruction", "turns")
# With one of these beside it, a question is only a part of the prompt.
_OTHER_PARTS = {"choices", "options", "context", "passage", "article", "a", "option_a", "input"}
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_OPENAI_NAMES = {
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "max_tokens"),
    "response_format": "grammar",
}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")

type Fields = Mapping[str, Any]

_NOTHING: Fields = types.MappingProxyType({})


class Reading(NamedTuple):
    """What an item asks for."""

    prompt: Any  # Text, token ids or messages.
    settings: Fields = _NOTHING
    raw: bool = False  # Text that must not go through the chat template.
    notes: Sequence[str] = ()  # What the user should know of how it was read.


class Layout:
    """Reads the items of one data set. With no `field` or `template`, the first item decides.

    `flags` is what the caller's users call those two.
    """

    def __init__(
        self,
        field: str | None = None,
        template: str | None = None,
        flags: tuple[str, str] = ("--prompt-field", "--prompt-template"),
    ) -> None:
        self._flags = flags
        self._read: Callable[[Fields], Reading] | None = None
        self.names: list[str] = []  # Of the fields that the user asked for.
        if field is not None and template is not None:
            raise ValueError(f"give {flags[0]} or {flags[1]}, not both")
        if field is not None:
            self.names, self._read = [field], functools.partial(self._from_field, field)
        elif template is not None:
            self.names = [name for name in _PLACEHOLDER.findall(template) if name]
            self._read = functools.partial(self._from_template, template)
            if not self.names:
                raise ValueError(f"{flags[1]} names no field. Write one in braces: {{question}}")

    def for_columns(self, columns: Sequence[str]) -> "Layout":
        """A copy for a table's rows, which refuses a table that lacks the prompt's columns."""
        layout, fields = copy.copy(self), dict.fromkeys(columns, _NOTHING)
        layout._read = self._read or self._choose(fields)
        for name in self.names:
            self._get(name if name in fields else re.split(r"[.\[]", name)[0], fields)
        return layout

    def read(self, fields: Fields) -> Reading:
        self._read = self._read or self._choose(fields)
        reading = self._read(fields)
        try:
            json.dumps(reading.prompt, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise ValueError("prompt holds half of a character (a lone surrogate)") from None
        given = {name: fields.get(name) for name in SETTINGS if name not in self.names}
        if not isinstance(
            given.get("trace"), bool
        ):  # Data sets also call a model's reasoning that.
            given["trace"] = None
        given |= reading.settings
        # A table with gaps writes the whole numbers beside them as floats.
        settings = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value is not None
        }
        return reading._replace(settings=settings)

    def _choose(self, fields: Fields) -> Callable[[Fields], Reading]:
        if any(fields.get(key) is not None for key in ("prompt", "messages")):
            return self._from_prompt_or_messages
        if isinstance(fields.get("body"), Mapping) and {"custom_id", "url"} & fields.keys():
            return _from_openai_request
        keys = {key.lower(): key for key in fields}
        found = [key for key in fields if key.lower() in PROMPT_FIELDS]
        if len(found) == 1 and found[0].lower() == "instruction":
            extra = keys.get("input", keys.get("context", "input"))
            return functools.partial(self._from_instruction, found[0], extra)
        if len(found) == 1 and _OTHER_PARTS.isdisjoint(keys):
            return functools.partial(self._from_field, found[0])
        raise ValueError(f"it is not clear which field is the prompt. {self._advice(fields)}")

    def _advice(self, fields: Fields) -> str:
        return (
            f"The fields are {', '.join(fields) or 'none':.300}. Name one with {self._flags[0]}, "
            f"or join several with {self._flags[1]}"
        )

    def _get(self, path: str, fields: Fields) -> Any:
        """A field, or a part of one such as `choices.0` or `choices[0]`."""
        value: Any = fields
        for key in [path] if path in fields else re.findall(r"[^.\[\]]+", path) or [path]:
            if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
            elif isinstance(value, Mapping) and key in value:
                value = value[key]
            else:
                raise ValueError(f"it has no field {path!r}. {self._advice(fields)}")
        if value is None:
            raise ValueError(f"{path} is empty")
        return value

    def _from_prompt_or_messages(self, fields: Fields) -> Reading:
        given = [key for key in ("prompt", "messages") if fields.get(key) is not None]
        if not given:
            raise ValueError(f'it needs a "prompt" or "messages". {self._advice(fields)}')
        if len(given) > 1:
            raise ValueError(f'it has both "prompt" and "messages": choose with {self._flags[0]}')
        [key], prompt = given, fields[given[0]]
        if key == "prompt" and _are_turns(prompt):
            raise ValueError(
                "each of prompt must be a whole number or a message. To run the first of these "
                f"strings, set {self._flags[0]} to prompt.0"
            )
        return _checked(key, prompt)

    def _from_field(self, path: str, fields: Fields) -> Reading:
        if not _are_turns(value := self._get(path, fields)):
            return _checked(path, value)
        notes = [f"only the first of the user's turns in {path!r} is run"] * (len(value) > 1)
        return _checked(path, value[0])._replace(notes=notes)

    def _from_instruction(self, key: str, extra: str, fields: Fields) -> Reading:
        """Alpaca's: an instruction, and the input that it applies to, if any."""
        parts = (self._get(key, fields), fields.get(extra))
        return _checked(key, "\n\n".join(_as_text(p) for p in parts if p not in (None, "")))

    def _from_template(self, template: str, fields: Fields) -> Reading:
        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            try:
                return _as_text(self._get(match[1], fields)) if match[1] else match[0]
            except ValueError as error:
                raise ValueError(f"{error}. A brace that is text is written twice") from None

        return _checked("the filled template", _PLACEHOLDER.sub(fill, template))


def as_prompt(params: Params, prompt: Any, *, raw: bool) -> Any:
    """Text becomes a user's message, if the model has a chat template."""
    chats = not raw and params.tokenizer is not None and params.tokenizer.chat_template
    return [{"role": "user", "content": prompt}] if chats and isinstance(prompt, str) else prompt


def _from_openai_request(fields: Fields) -> Reading:
    """A line of OpenAI's batch files, whose body has the settings too."""
    body, url = fields.get("body"), str(fields.get("url", ""))
    keys = ("messages", "prompt", *["input"] * url.endswith("responses"))
    if not isinstance(body, Mapping) or not (key := next(filter(body.__contains__, keys), None)):
        raise ValueError('it needs a "body" with "messages" or a "prompt", as a batch request has')
    reading = _checked(f"body.{key}", body[key])
    given = {_OPENAI_NAMES.get(name, name): v for name, v in body.items() if v is not None}
    if given.get("grammar") == {"type": "text"}:
        del given["grammar"]
    unused = [name for name in given if name not in (*SETTINGS, key, "model")]
    notes = [*reading.notes, *(f"{name!r} in the body has no effect" for name in unused)]
    settings = {name: value for name, value in given.items() if name in SETTINGS}
    return Reading(reading.prompt, settings, raw=key == "prompt", notes=notes)


def _checked(name: str, prompt: Any) -> Reading:
    if prompt in ("", []):
        raise ValueError(f"{name} is empty")
    is_chat = name.rpartition(".")[2] == "messages"
    if isinstance(prompt, list) and (is_chat or isinstance(prompt[0], Mapping)):
        try:
            return _from_chat(prompt, has_answer=name in CHAT_FIELDS[1:])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if is_chat:
        raise ValueError(f"{name} must be a list, not {prompt!r:.60}")
    if isinstance(prompt, list):
        checks.token_ids(name, prompt)
    elif not isinstance(prompt, str):
        raise ValueError(f"{name} must be a string, token ids or messages, not {prompt!r:.60}")
    return Reading(prompt)


def _from_chat(turns: list[Any], *, has_answer: bool) -> Reading:
    """A data set's conversation ends with its own answer, which the model is to write anew."""
    if all(isinstance(turn, Mapping) and {"from", "value"} <= turn.keys() for turn in turns):
        roles = (_SHAREGPT_ROLES.get(str(turn["from"]).lower(), turn["from"]) for turn in turns)
        turns = [{"role": r, "content": t["value"]} for r, t in zip(roles, turns, strict=True)]
        has_answer = True
    check_messages(turns)
    if turns[-1]["role"] != "assistant":
        return Reading(turns)
    if not has_answer or len(turns) == 1:
        return Reading(turns, notes=["the model sees the last message, its own, and answers anew"])
    return Reading(turns[:-1], notes=["a conversation's last answer is left for the model to give"])


def _are_turns(value: Any) -> bool:
    """MT-Bench's: what the user says in each turn."""
    return isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
