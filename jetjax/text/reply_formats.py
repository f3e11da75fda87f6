"""How each family of models marks the reasoning and the tool calls in its replies."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jetjax.text import xml_calls
from jetjax.text.codec import Codec


class ReplyFormat(NamedTuple):
    """The markers of a reply, and the syntax of a tool call between its two markers."""

    reasoning_start: str
    reasoning_end: str
    call_start: str
    call_end: str
    # A pattern for a string within a call, or for its unfinished start. It may hold any marker.
    call_string: str
    # Takes a call and each function's schema, and returns the function's name and its arguments.
    # It raises ValueError for a malformed call.
    read_call: Callable[[str, Mapping[str, Any]], tuple[Any, Any]]
    # For a call in JSON: the text before the name, before the arguments, and after them.
    json_layout: tuple[str, str, str] | None = None
    reasoning_label: str = ""  # It follows `reasoning_start`, and is not part of the reasoning.
    reasons_anywhere: bool = False  # If not, reasoning can only lead the reply.
    other_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        reasoning = (self.reasoning_start, self.reasoning_end)
        return (*reasoning, self.call_start, self.call_end, *self.other_markers)


_JSON_STRING = r'"(?:[^"\\\n]|\\.?)*+(?:["\n]|\Z)'  # A line break ends a broken string.
_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING = rf"{re.escape(_GEMMA_QUOTE)}(?P<string>(?s:.*?))(?:{re.escape(_GEMMA_QUOTE)}|\Z)"
_GEMMA_TEXT = re.compile(rf'{_GEMMA_STRING}|{_JSON_STRING}|(?<=[{{,])(?P<key>[^{{}}[\],:"]++)(?=:)')


def _read_json_call(body: str, _: Mapping[str, Any]) -> tuple[Any, Any]:
    """Reads `{"name": "f", "arguments": {"city": "Oslo"}}`."""
    if not isinstance(call := json.loads(body), dict):
        raise ValueError("a call must be a JSON object")
    arguments = call.get("arguments", call.get("parameters", {}))
    return call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments


def _read_gemma_call(body: str, _: Mapping[str, Any]) -> tuple[Any, Any]:
    """Reads `call:f{city:<|"|>Oslo<|"|>}`: JSON with bare keys, and strings without escapes."""

    def as_json(match: re.Match[str]) -> str:
        text = match["key"].strip() if match["key"] else match["string"]
        return match[0] if text is None else json.dumps(text)

    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    return name.strip(), json.loads(_GEMMA_TEXT.sub(as_json, brace + rest))


QWEN = ReplyFormat(
    reasoning_start="<think>",
    reasoning_end="</think>",
    call_start="<tool_call>",
    call_end="</tool_call>",
    call_string=_JSON_STRING,
    read_call=_read_json_call,
    json_layout=('\n{"name": "', '", "arguments": ', "}\n"),
)
XML = QWEN._replace(
    call_string=xml_calls.PARAMETER, read_call=xml_calls.read_call, json_layout=None
)
GEMMA = ReplyFormat(
    reasoning_start="<|channel>",
    reasoning_label="thought",
    reasoning_end="<channel|>",
    reasons_anywhere=True,
    call_start="<|tool_call>",
    call_end="<tool_call|>",
    call_string=_GEMMA_STRING,
    read_call=_read_gemma_call,
    other_markers=(_GEMMA_QUOTE,),
)


def reply_format(codec: Codec, chat_template: Any = None) -> ReplyFormat:
    """The format of the models that have this tokenizer.

    `XML` has Qwen's markers, so only the chat template tells those two apart.
    """
    if codec.backend.token_to_id(GEMMA.reasoning_start) is not None:
        return GEMMA
    in_xml = all(tag in str(chat_template) for tag in ("<function=", "<parameter="))
    return XML if in_xml else QWEN


@functools.lru_cache(maxsize=8)  # Every completion asks for them.
def hidden_tokens(codec: Codec) -> dict[int, str]:
    """The special tokens that a completion's text leaves out: all but the format's markers."""
    markers = reply_format(codec).markers
    return {token: name for token, name in codec.special_names.items() if name not in markers}
