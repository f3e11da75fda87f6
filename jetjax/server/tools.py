"""Tool calls: the grammar that enforces them, and reading them out of an answer."""

import contextlib
import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jetjax.decoding.grammar.grammar import Grammar
from jetjax.decoding.thought import split_before_tag

CALL, END_CALL = "<tool_call>", "</tool_call>"
# Up to the first closing tag that is not within a JSON string. A line break ends a broken string.
_BODY = re.compile(rf'(?:"(?:[^"\\\n]|\\.)*+["\n]|(?!{END_CALL})[^"])*+{END_CALL}')
_MOST_TOOLS = 128
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON.


def functions_of(tools: Any) -> dict[str, dict[str, Any]]:
    """Checks a request's tools, and returns their functions by name."""
    if not isinstance(tools, list) or len(tools) > _MOST_TOOLS:
        raise ValueError(f"tools must be a list of up to {_MOST_TOOLS}")
    functions = {}
    for tool in tools:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise ValueError(
                'each of tools must be {"type": "function", "function": {"name": ...}}'
            )
        if name in functions:
            raise ValueError(f"tools has two functions named {name!r:.80}")
        functions[name] = function
    return functions


def calls_grammar(functions: Sequence[dict[str, Any]], *, several: bool, optional: bool) -> Grammar:
    """Calls as SDAR's template shows them. If `optional`, text may precede or replace them."""
    opening, closing, rules = json.dumps(CALL), json.dumps(f"}}\n{END_CALL}"), []
    for index, function in enumerate(functions):
        start = f'\n{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        schema = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
        rules.append(f"call_{index}: {json.dumps(start, ensure_ascii=False)} arguments_{index}")
        rules.append(f"arguments_{index}: %json {json.dumps(schema)}")
    choices = " | ".join(f"call_{index}" for index in range(len(functions)))
    rules.append(f"call: ({choices}) {closing}")
    calls = "call" + f' ("\\n" {opening} call)*' * several
    if not optional:
        return Grammar.lark("\n".join([f"start: {opening} {calls}", *rules]))
    text = f"TEXT: /(?s:.*)/ & ~/(?s:.*){CALL}(?s:.*)/"
    return Grammar.lark(
        "\n".join([f"start: TEXT | LEAD {calls}", text, f"LEAD: TEXT {opening}", *rules])
    )


class CallSplitter:
    """Parts an answer into content and calls as it arrives. Where it is cut changes nothing.

    A call comes out whole. One that is not valid, or that names no known tool, stays content.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held, self._after_call = names, "", False

    def feed(self, text: str, *, finish_reason: str | None = None) -> tuple[str, list[ToolCall]]:
        if not self._names:
            return text, []
        text, content, calls = self._held + text, "", list[ToolCall]()
        while True:
            if self._after_call:
                self._after_call = not (text := text.lstrip())
            before, opened, rest = text.partition(CALL)
            if not opened:
                sure, self._held = (text, "") if finish_reason else split_before_tag(text, CALL)
                return content + sure, calls
            content += before.rstrip()
            call, end = self._read(rest, unclosed_will_do=finish_reason == "stop")
            if call:
                calls.append(call)
                text, self._after_call = rest[end:], True
            elif end or finish_reason:  # It is no call after all.
                end = len(before) + len(CALL) + (end or len(rest))
                content, text = content + text[len(before.rstrip()) : end], text[end:]
            else:
                self._held = text[len(before.rstrip()) :]
                return content, calls

    def _read(self, text: str, *, unclosed_will_do: bool) -> tuple[ToolCall | None, int]:
        """The call that `text` starts with, and where it ends. That is 0 while it may go on."""
        match = _BODY.match(text)
        if not match and not unclosed_will_do:
            return None, 0
        end = match.end() if match else len(text)
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text[:end].removesuffix(END_CALL))
            if isinstance(value, dict) and isinstance(name := value.get("name"), str):
                arguments = value.get("arguments", value.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if name in self._names and isinstance(arguments, dict):
                    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    return ToolCall(f"call_{secrets.token_hex(12)}", name, written), end
        return None, end
