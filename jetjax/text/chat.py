"""Chat messages to token ids. Every message reaches the model whole, or the chat is refused.

A chat template is the checkpoint's own program, and many skip what they do not know without a word.
So each chat is first rendered with a label in place of each text, to see which labels come out.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jetjax.text.codec import Codec, escape_first, unescape

type Message = Mapping[str, Any]
type Render = Callable[[list[dict[str, Any]], list[Any] | None], str]  # Of messages and tools.

# Other names of the usual roles, from OpenAI's API, ShareGPT, LangChain and Gemini.
_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython"), "tool"),
}
_NOT_TEXT = ("audio", "images")
_THINK, _END_THINK = "<think>", "</think>"
_LABEL = str(10**20 + secrets.randbelow(10**20))


def check_messages(messages: Iterable[Any]) -> list[dict[str, Any]]:
    """Copies in the form that templates expect. It needs no model."""
    checked = []
    for index, given in enumerate(messages):
        items = given.items() if isinstance(given, Mapping) else ()
        # OpenAI's clients write a null for each unused key, and templates take that for a use.
        message = {key: value for key, value in items if value is not None}
        if "function_call" in message:  # OpenAI's older form.
            message.setdefault("tool_calls", [{"function": message["function_call"]}])
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        elif not isinstance(message["tool_calls"], list | tuple):
            raise ValueError(f"the tool_calls of message {index} must be a list")
        else:
            message.setdefault("content", "")
        if not isinstance(message.get("role"), str) or "content" not in message:
            raise ValueError(f"a message needs a role and content: {given!r:.80}")
        for key in filter(message.get, _NOT_TEXT):
            raise ValueError(f"the model reads only text, and message {index} has {key}")
        content = message["content"]
        if isinstance(content, list | tuple):  # Parts, as in OpenAI's API.
            message["content"] = "\n".join(map(_text_of, content))
        elif _usual_role(message) != "tool" or not isinstance(content, Mapping | int | float):
            message["content"] = _require_text(content, content)
        checked.append(message)
    return checked


def chat_ids(
    codec: Codec, render: Render, messages: Iterable[Any], tools: Sequence[Any] | None = None
) -> list[int]:
    """Renders and encodes a chat. Special tokens' strings in its messages and tools stay text."""
    chat = [escaped(codec, message) for message in check_messages(messages)]
    escaped_tools = escaped(codec, tools) if tools else None
    chat, labelled = _in_known_roles(render, chat, escaped_tools)
    # Some templates open the model's thought themselves, and then its answers only close it.
    opens_thought = labelled.rstrip().endswith(_THINK)
    required = {}
    for index, message in enumerate(chat):
        if isinstance(content := message["content"], str):
            if _usual_role(message) == "assistant":
                thought, answer = _split_thought(content, opens_thought)
                content = answer.replace(_END_THINK, escape_first(_END_THINK))
                message["content"] = thought + content
            required[index] = content.strip()  # Many templates trim.
    text, position = render(chat, escaped_tools), 0
    for index, content in required.items():
        if (found := text.find(content, position)) >= 0:
            position = found
        elif content not in text and json.dumps(content, ensure_ascii=False)[1:-1] not in text:
            raise ValueError(f"the chat template leaves out or rewrites part of message {index}")
        if not codec.can_spell(content):
            word = unescape(next((w for w in content.split() if not codec.can_spell(w)), content))
            raise ValueError(f"the tokenizer cannot spell {word!r:.40} in message {index}")
    return codec.encode_escaped(text)


def _text_of(part: Any) -> str:
    return _require_text(part.get("text") if isinstance(part, Mapping) else part, part)


def _require_text(text: Any, shown: Any) -> str:
    if not isinstance(text, str):
        advice = ": decode it first" if isinstance(text, bytes | bytearray) else ""
        raise ValueError(f"the model reads only text, not {shown!r:.80}{advice}")
    return text


def _usual_role(message: Message) -> str:
    role = message["role"].strip().lower()
    return _ROLES.get(role, role)


def escaped(codec: Codec, value: Any) -> Any:
    """A copy with every string escaped, however deep it lies."""
    if isinstance(value, str):
        return codec.escape(value)
    if hasattr(value, "model_dump"):  # A tool call from OpenAI's client.
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {escaped(codec, key): escaped(codec, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(codec, item) for item in value]
    if isinstance(value, bytes | bytearray) or codec.escape(str(value)) != str(value):
        _require_text(value, value)
    return value


def _split_thought(content: str, opened: bool) -> tuple[str, str]:
    """The reasoning that leads an assistant's message, which templates may drop, and the rest."""
    thought, end, answer = content.partition(_END_THINK)
    if end and (opened or thought.lstrip().startswith(_THINK)):
        return thought + end, answer
    return "", content


def _in_known_roles(
    render: Render, chat: list[dict[str, Any]], tools: list[Any] | None
) -> tuple[list[dict[str, Any]], str]:
    """The chat and its labelled text. Roles get their usual names if the template needs that."""
    usual = [message | {"role": _usual_role(message)} for message in chat]
    try:
        return chat, _render_labelled(render, chat, tools)
    except ValueError:
        if usual == chat:
            raise
    return usual, _render_labelled(render, usual, tools)


def _render_labelled(render: Render, chat: list[dict[str, Any]], tools: list[Any] | None) -> str:
    """Renders with a label for each content and each tool's name, and requires all in the text."""
    parts: list[str] = []

    def label(part: str) -> str:
        parts.append(part)
        return f"{_LABEL}{len(parts) - 1:09}"

    labelled = []
    for index, message in enumerate(chat):
        name, message = f"message {index}", dict(message)
        if message["content"] != "" or "tool_calls" not in message:
            message["content"] = label(f"{name}, whose role is {unescape(message['role'])!r:.40}")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_named(c, label(f"the tool_calls of {name}")) for c in calls]
        labelled.append(message)
    text = render(labelled, tools and [_named(tool, label("the tools")) for tool in tools])
    shown = set(map(int, re.findall(rf"{_LABEL}([0-9]{{9}})", text)))
    for index, part in enumerate(parts):
        if index not in shown:
            raise ValueError(f"the chat template leaves out {part}")
    return text


def _named(tool: Any, name: str) -> dict[str, Any]:
    """A tool or a call of one, under another name."""
    if not isinstance(tool, dict):
        raise ValueError(f"a tool or a tool call must be a dict, not {tool!r:.80}")
    if isinstance(tool.get("function"), dict):
        return tool | {"function": tool["function"] | {"name": name}}
    return tool | {"name": name}
