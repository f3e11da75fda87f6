"""`FrozenDict`: a dict that can sit in a frozen, hashable config."""

from typing import Any, NoReturn


class FrozenDict(dict[Any, Any]):
    """A real dict, unlike a mapping proxy, so JSON, pickle and `dataclasses.asdict` take it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a config cannot be changed: make another with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
