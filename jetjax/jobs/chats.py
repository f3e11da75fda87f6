"""Converts the conversations of ShareGPT, Alpaca and LLaMA-Factory data sets to chat messages."""

from collections.abc import Mapping
from typing import Any

from jetjax.jobs.cells import parsed

_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_TOOL_ROLES = {"function_call": "assistant", "observation": "tool"}

type Message = dict[str, Any]


def is_training_format(turns: list[Any]) -> bool:
    """Whether the turns are in a format of training data, whose last turn is the reference."""
    return any(
        "from" in turn or _role(turn) in _TOOL_ROLES or _parts(turn)
        for turn in turns
        if isinstance(turn, Mapping)
    )


def as_message(turn: Any) -> Any:
    """Returns the turn in OpenAI's format. A malformed turn is left for `check_messages`."""
    if not isinstance(turn, Mapping):
        return turn
    message, role = dict(turn), _role(turn)
    if {"from", "value"} <= turn.keys():
        message = {"role": _SHAREGPT_ROLES.get(role, turn["from"]), "content": turn["value"]}
    if role in _TOOL_ROLES:
        message["role"] = _TOOL_ROLES[role]
    if parts := _parts(message):
        return message | _from_parts(parts)
    if role == "function_call":
        return message | {"content": "", "tool_calls": _tool_calls(message.get("content"))}
    return message


def from_history(history: Any) -> list[Message]:
    """Converts Alpaca's `history`, which has a question and its answer for each earlier round."""
    rounds = parsed(history)
    if isinstance(rounds, list) and all(isinstance(turn, Mapping) for turn in rounds):
        return list(map(as_message, rounds))
    if not isinstance(rounds, list) or any(not isinstance(r, list) or len(r) != 2 for r in rounds):
        raise ValueError(f"history must be pairs of a question and its answer, not {history!r:.60}")
    return [
        {"role": role, "content": text}
        for pair in rounds
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def as_tools(tools: Any) -> list[Any]:
    """Returns tools in OpenAI's format. LLaMA-Factory stores bare functions, as a JSON string."""
    listed = parsed(tools)
    listed = [listed] if isinstance(listed, Mapping) else listed
    if not isinstance(listed, list) or not all(isinstance(tool, Mapping) for tool in listed):
        raise ValueError(f"tools must be a list of functions' descriptions, not {tools!r:.60}")
    return [tool if "function" in tool else _as_function(tool) for tool in listed]


def _role(turn: Mapping[str, Any]) -> str:
    return str(turn.get("from", turn.get("role"))).lower()


def _parts(turn: Mapping[str, Any]) -> list[Any]:
    """Returns the turn's content if that is a list of parts with a `type` and a `value`."""
    parts = turn.get("content")
    if isinstance(parts, list) and all(isinstance(p, Mapping) and "value" in p for p in parts):
        return parts
    return []


def _from_parts(parts: list[Mapping[str, Any]]) -> Message:
    values: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in parts:
        if (kind := str(part.get("type", "text"))) not in values or type(part["value"]) is not str:
            raise ValueError(f"the model reads only text, not {part!r:.80}")
        values[kind].append(part["value"])
    optional = {
        "reasoning_content": "\n".join(values["reasoning"]),
        "tool_calls": [call for text in values["tool_call"] for call in _tool_calls(text)],
    }
    return {"content": "\n".join(values["text"])} | {k: v for k, v in optional.items() if v}


def _tool_calls(text: Any) -> list[Message]:
    calls = parsed(text)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, Mapping) and "name" in call for call in calls):
        raise ValueError(f'a function call must be JSON with a "name", not {text!r:.60}')
    return [
        _as_function({"name": call["name"], "arguments": parsed(call.get("arguments") or {})})
        for call in calls
    ]


def _as_function(function: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {k: v for k, v in function.items() if k != "type"}}
