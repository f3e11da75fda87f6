"""Corrections for strings in a schema: formats that llguidance reads loosely, and decimals."""

import re
from typing import Any

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_FOURS}|{_FOURS}00)"
_REAL_DAY = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"

# What each format needs beside llguidance's own rule. No library's clock takes a 60th second.
_FORMATS: dict[str, list[dict[str, Any]]] = {
    "date": [{"pattern": _REAL_DAY}],
    "date-time": [{"pattern": _REAL_DAY}, {"pattern": "^.{17}[0-5]"}],
    "time": [{"pattern": "^.{6}[0-5]"}],
    "hostname": [{"maxLength": 253}],
}

# Pydantic 2.12 and 2.13 start a Decimal's pattern with a look-ahead that demands a digit, and may
# count its digits with another.
_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
_DIGIT_COUNT = re.compile(r"\(\?=(\[\\d\.\]\{1,\d+\}0\*\$)\)")


def correct_string(node: dict[str, Any]) -> None:
    """Edits a subschema so that llguidance enforces what it means."""
    name, pattern = node.get("format"), node.get("pattern")
    more = [*_FORMATS.get(name, ())] if isinstance(name, str) else []
    if isinstance(pattern, str) and pattern.startswith(_DECIMAL):
        start, rest = "^[+-]?0*", pattern.removeprefix(_DECIMAL)
        node["pattern"] = f"{start}{_DIGIT_COUNT.sub('', rest).replace('$', '')}$"
        more.append({"pattern": "[0-9]"})
        more += [{"pattern": start + count} for count in _DIGIT_COUNT.findall(rest)]
    if more and isinstance(parts := node.get("allOf", []), list):
        node["allOf"] = [*parts, *more]
