"""Counts what JAX compiles."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax


@dataclasses.dataclass
class Compilations:
    count: int = 0
    seconds: float = 0.0


@contextlib.contextmanager
def watch_compilations() -> Iterator[Compilations]:
    seen = Compilations()

    def record(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("/backend_compile_duration"):
            seen.count, seen.seconds = seen.count + 1, seen.seconds + duration_secs

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
