"""`Template`: a prompt with holes, for infilling."""

import dataclasses
from collections.abc import Iterable, Sequence

from jetjax import checks


@dataclasses.dataclass(frozen=True)
class Hole:
    """A run of `length` tokens in a `Template`, for the model to fill."""

    length: int

    def __post_init__(self) -> None:
        length = checks.whole_number("a hole's length", self.length, 1, 2**24)
        object.__setattr__(self, "length", length)


@dataclasses.dataclass(frozen=True, init=False)
class Template:
    """A prompt with holes to fill, as in `Template("def f(", Hole(8), "):")`.

    Its other parts are text or token ids. The completion runs from the first hole to the end,
    whatever `max_tokens` and the stops say.
    """

    parts: tuple[str | tuple[int, ...] | Hole, ...]

    def __init__(self, *parts: str | Sequence[int] | Hole) -> None:
        own: list[str | tuple[int, ...] | Hole] = []
        for part in parts:
            if isinstance(part, bytes) or not isinstance(part, Iterable | Hole):
                raise ValueError(f"a template takes text, token ids and holes, not {part!r:.80}")
            if isinstance(part, str) and own and isinstance(own[-1], str):
                own[-1] += part  # So that they are tokenised as one text.
            elif isinstance(part, str | Hole):
                own.append(part)
            else:
                own.append(checks.token_ids("a template's token ids", part))
        if not any(isinstance(part, Hole) for part in own):
            raise ValueError("a template needs at least one Hole")
        object.__setattr__(self, "parts", tuple(filter(None, own)))
