"""What Python writes and people type as JSON, made into what the standard allows."""

import re

STRING = r'"(?:[^"\\]++|\\.)*+"'
_LOOSE = re.compile(rf"{STRING}|NaN|Infinity|,(?=\s*\])", re.DOTALL)
_STRICT = {"NaN": "null", "Infinity": "1e999", ",": ""}


def strict_json(text: str) -> str:
    """Rewrites loose JSON as strict JSON.

    NaN becomes null, infinity a number that overflows, and a list loses a trailing comma.
    """
    return _LOOSE.sub(lambda match: _STRICT.get(match[0], match[0]), text)
