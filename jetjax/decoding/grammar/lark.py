"""Reads enough of a Lark grammar to refuse what llguidance would accept and then get wrong.

Mistakes of syntax pass through here, since llguidance reports them better.
"""

import itertools
import json
import re
from collections.abc import Container, Iterator

from jetjax.decoding.grammar.limits import DEEPEST_NESTING, reachable, too_deep
from jetjax.decoding.grammar.schemas import Schema

_WHAT = "Lark grammar"
_TOKEN = re.compile(
    r"""(?P<skip> (?:\#|//)[^\n]* | [ \t]+ | ->[ \t]*[\w-]+ )
    | (?P<json> %(?:json|regex|llguidance)\b\s* )
    | (?P<optional> [?*] | \{[ \t]*+0*[ \t]*+(?:,[ \t\d]*)?\} | ~[ \t]*0+\b )
    | "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\])+/[a-z]* | <[^<>\s]+> | %?[\w-]+ | :: | (?s:.)""",
    re.VERBOSE,
)
_NAME = re.compile(r"_?[A-Za-z][\w-]*")
_OPTIONAL, _LITERAL = "?", '""'
_UNENFORCED = ("stop", "max_tokens", "temperature")

# Any one of several runs. A run needs each of its items: a name, or alternatives in brackets.
type _Options = list[list[str | _Options]]


class Rules:
    """Which rules each rule needs. Building it checks all that must precede llguidance."""

    def __init__(self, text: str) -> None:
        self._schemas: list[Schema] = []
        self._bodies: dict[str, _Options] = {}
        self._mentions: dict[str, list[str]] = {}
        for statement in _statements(list(self._tokens(text))):
            self._add(statement)
        # llguidance compiles some that `start` does not use, such as those that %ignore names.
        reachable(_WHAT, "", lambda name: self._mentions.get(name, ()) if name else self._bodies)

    def require_finite(self) -> None:
        """Refuses a recursion with no way out."""
        for schema in self._schemas:
            schema.require_finite()
        used = reachable(_WHAT, "start", lambda name: self._mentions.get(name, ()))
        endless = dict.fromkeys(name for name in used if name in self._bodies)
        count = len(endless) + 1
        while len(endless) < count:
            count = len(endless)
            for name in list(endless):
                if _can_end(self._bodies[name], endless):
                    del endless[name]
        for name in endless:
            raise ValueError(f"the {_WHAT} is unsatisfiable: the rule {name!r} can never end")

    def _tokens(self, text: str) -> Iterator[str]:
        position = 0
        while match := _TOKEN.match(text, position):
            position = match.end()
            if match["json"]:
                try:
                    value, position = json.JSONDecoder().raw_decode(text, position)
                except RecursionError:
                    raise too_deep(_WHAT) from None
                except ValueError:
                    return
                if match["json"].startswith("%json"):
                    self._schemas.append(Schema(value))
                yield _LITERAL
            elif match[0] == "%lark":
                raise ValueError(f"%lark is not supported: move its rules into the {_WHAT} itself")
            elif not match["skip"]:
                yield _OPTIONAL if match["optional"] else match[0]

    def _add(self, statement: list[str]) -> None:
        if ":" not in statement:
            return
        colon = statement.index(":")
        head, body = statement[:colon], statement[colon + 1 :]
        for option, sign in itertools.pairwise(head):
            if sign == "=" and option in _UNENFORCED:
                raise ValueError(f"the option {option}= of a Lark rule is not supported")
        if name := next(filter(_NAME.fullmatch, head), None):
            self._bodies[name] = _options(iter(body), 0)
            self._mentions[name] = list(filter(_NAME.fullmatch, body))


def _statements(tokens: list[str]) -> Iterator[list[str]]:
    """A new line starts a statement, unless it starts with a bar."""
    statement: list[str] = []
    for before, token in itertools.pairwise(["", *tokens]):
        if before == "\n" and token not in ("|", "\n"):
            yield statement
            statement = []
        if token != "\n":
            statement.append(token)
    yield statement


def _options(tokens: Iterator[str], depth: int) -> _Options:
    if depth > DEEPEST_NESTING:
        raise too_deep(_WHAT)
    options: _Options = [[]]
    for token in tokens:
        if token in (")", "]"):
            break
        if token == "|":
            options.append([])
        elif token == _OPTIONAL:
            del options[-1][-1:]
        elif token in ("(", "["):
            inner = _options(tokens, depth + 1)
            options[-1].append(inner if token == "(" else _LITERAL)
        elif token == "::":  # A rule with a parameter, whose end depends on its value.
            options[-1][-1:] = [_LITERAL]
        else:
            options[-1].append(token)
    return options


def _can_end(options: _Options, endless: Container[str]) -> bool:
    return any(
        all(
            item not in endless if isinstance(item, str) else _can_end(item, endless)
            for item in run
        )
        for run in options
    )
