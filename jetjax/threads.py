"""Lets a thread that steps an engine keep up beside one that runs much Python."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def share_the_interpreter() -> Iterator[None]:
    """Has threads take shorter turns at the interpreter's lock.

    A step takes the lock several times, and would wait 5 ms for each.
    """
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, 0.0005))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
