"""Reads JSON Lines, or the items of one JSON array, without holding the file whole."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import ijson

from jetjax.jobs.strict_json import STRING, strict_json

# A table with gaps writes them as NaN.
DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
# Up to the last closed string or bracket, where text can be cut without splitting a value.
_WHOLE_VALUES = re.compile(rf'(?:[^"\]}}]*+(?:{STRING}|[\]}}]))*+', re.DOTALL)
_MOST_DEPTH = 200


def from_lines(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    for number, line in lines:
        try:
            yield f"line {number}", DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
            raise ValueError(
                f"line {number}: this is not one whole JSON value ({reason}): {line.strip():.60}"
            ) from None


def from_array(chunks: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each item, with the line that it starts on."""
    depth, start, builder = 0, 0, ijson.ObjectBuilder()
    for line, event, value in _events(chunks):
        if depth == 1:
            start, builder = line, ijson.ObjectBuilder()
        inside = depth > 0
        depth += event.startswith("start_") - event.startswith("end_")
        if depth > _MOST_DEPTH:
            raise ValueError(f"line {line}: this JSON is nested more than {_MOST_DEPTH} deep")
        if inside and depth:
            builder.event(event, float(value) if isinstance(value, Decimal) else value)
            if depth == 1:
                yield f"line {start}", builder.value


def _events(chunks: Iterable[str]) -> Iterator[tuple[int, str, Any]]:
    """Yields the parser's events, each with its line.

    The parser is fed a line at a time, since it does not count lines itself.
    """
    events, line = ijson.sendable_list(), 1
    # The C backend would turn half of a character into a question mark.
    parser = ijson.get_backend("python").basic_parse_coro(events)
    try:
        for text in _cut_between_values(chunks):
            for part in filter(None, re.split("(?<=\n)", strict_json(text))):
                parser.send(part.encode())
                yield from ((line, event, value) for event, value in events)
                events.clear()
                line += part.endswith("\n")
        parser.close()
    except (ijson.JSONError, json.JSONDecodeError) as error:
        reason = re.sub(r" at \d+$", "", getattr(error, "msg", str(error))).removesuffix(" at")
        if "Additional data" in reason:
            raise ValueError(
                f"line {line}: there is more after the end of the array. In JSON Lines each line "
                'is an object, such as {"messages": [...]}'
            ) from None
        raise ValueError(f"line {line}: this is not valid JSON ({reason:.80})") from None
    finally:
        with contextlib.suppress(ijson.JSONError):  # Left unfinished, it would complain when freed.
            parser.close()


def _cut_between_values(chunks: Iterable[str]) -> Iterator[str]:
    rest, unread = "", 0
    for chunk in chunks:
        rest, unread = rest + chunk, unread + len(chunk)
        if 2 * unread >= len(rest):  # So that a long string costs linear time.
            end = next(_WHOLE_VALUES.finditer(rest)).end()
            yield rest[:end]
            rest, unread = rest[end:], 0
    yield rest
