"""Checks on what users pass in. Each returns the plain Python value or raises a ValueError."""

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r:.80}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {limits}, not {_shown(value)}")
    return int(value)


def real_number(
    name: str, value: Any, low: float, high: float = math.inf, *, above_low: bool = False
) -> float:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _is_finite(value):
        raise ValueError(f"{name} must be a finite number, not {_shown(value)}")
    if not low <= float(value) <= high or (above_low and value == low):
        limits = f"above {low}" if above_low else f"at least {low}"
        limits += "" if high == math.inf else f" and at most {high}"
        raise ValueError(f"{name} must be {limits}, not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value := _scalar(value), bool):
        raise ValueError(f"{name} must be True or False, not {value!r:.80}")
    return value


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r:.80}: choose from {', '.join(choices)}")
    return value


def several(value: Any) -> tuple[Any, ...]:
    """Makes a tuple of None, one value or many."""
    if value is None:
        return ()
    single = isinstance(value, str) or getattr(value, "shape", None) == ()
    return (value,) if single or not isinstance(value, Iterable) else tuple(value)


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = several(value)
    if {*map(type, ids)} == {int} and min(ids) >= 0:  # Checking a long list one by one is slow.
        return ids
    return tuple(whole_number(f"each of {name}", token, 0) for token in ids)


def _is_finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # An integer or a fraction that no float can hold.
        return False


def _shown(value: Any) -> str:
    """A value as an error message shows it.

    Python refuses to print an integer of thousands of digits.
    """
    if (
        isinstance(value, numbers.Rational)
        and abs(whole := int(value.numerator) // int(value.denominator)) > 10**30
    ):
        return f"about {'-' * (whole < 0)}1e{round(math.log10(abs(whole)))}"
    return f"{value!r:.80}"


def _scalar(value: Any) -> Any:
    """Sweeps hand over NumPy and JAX scalars."""
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value
