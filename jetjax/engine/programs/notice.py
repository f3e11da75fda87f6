"""Says what is being compiled once a caller has waited long: in its progress bar, or the log."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Iterator
from typing import Any

PATIENCE = 2.0  # Seconds.

logger = logging.getLogger("jetjax.compile")
_bar: contextvars.ContextVar[Any] = contextvars.ContextVar("bar", default=None)
_exit: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "exit", default=None
)


@contextlib.contextmanager
def shown_in(bar: Any) -> Iterator[None]:
    token = _bar.set(None if bar.disable else bar)
    try:
        yield
    finally:
        _bar.reset(token)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Surrounds a call that may have to wait for the compiler."""
    with contextlib.ExitStack() as stack:
        stack.callback(_exit.reset, _exit.set(stack))
        yield


def compiling(what: str) -> None:
    """Starts the clock, which runs until the end of `waiting`. Outside one, nobody waits."""
    if (stack := _exit.get()) is None:
        return
    bar = _bar.get()

    def say() -> None:
        if bar is None:
            logger.info("compiling %s", what)
        else:
            bar.set_description_str(f"Compiling {what}")

    def stop() -> None:
        timer.cancel()
        if timer.is_alive():
            timer.join()

    timer = threading.Timer(PATIENCE, say)
    if bar is not None:
        stack.callback(bar.set_description_str, bar.desc)
    stack.callback(stop)
    with contextlib.suppress(RuntimeError):  # Python is shutting down.
        timer.start()


def describe(program: str, size: int | None = None) -> str:
    if program == "forward":
        return f"the model for {size:,} tokens a pass"
    return f"the {program} program"
