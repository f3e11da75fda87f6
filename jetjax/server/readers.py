"""`Readers`: the threads that parse and tokenise requests, in a pool for each kind of work."""

import asyncio
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jetjax.server.guards import parse_body

_LARGE_BODY = 256 << 10  # Bytes.
_THREADS = {"plain": 8, "large": 2, "grammar": 32}  # The last mostly wait for a worker process.
_GRAMMAR_FIELDS = ("grammar", "guided_", "response_format", "structured_outputs", "tools")
_malloc_trim = sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None)


class Readers:
    """Keeps large bodies and grammars, which can take a second each, from delaying the rest."""

    def __init__(self) -> None:
        self._pools = {
            kind: ThreadPoolExecutor(count, f"jetjax-read-{kind}")
            for kind, count in _THREADS.items()
        }
        self._plain_since: dict[Future[Any], float] = {}  # When each unfinished job was submitted.
        self._freed_much = threading.Event()

    async def read[T](self, body: bytes, use: Callable[[dict[str, Any]], T]) -> T:
        """Calls `use` with the body's JSON, in a thread. Cancelling drops a job that waits."""
        if len(body) > _LARGE_BODY:
            job = self._pools["large"].submit(lambda: use(parse_body(body)))
            job.add_done_callback(lambda _: self._freed_much.set())
        elif _may_have_grammar(content := parse_body(body)):
            job = self._pools["grammar"].submit(use, content)
        else:
            job = self._pools["plain"].submit(use, content)
            self._plain_since[job] = time.monotonic()
            job.add_done_callback(self._plain_since.pop)
        try:
            return await asyncio.wrap_future(job)
        finally:
            del job  # Its error refers to this frame, and that cycle would keep the body alive.

    def are_stuck(self, seconds: float) -> bool:
        """Whether plain requests that are older than `seconds` occupy all of their threads."""
        old = [since < time.monotonic() - seconds for since in list(self._plain_since.values())]
        return sum(old) >= _THREADS["plain"]

    def return_memory(self) -> None:
        """Gives the memory that large bodies have left in the C heap back to the system.

        glibc would keep hundreds of megabytes, in a separate arena for each thread.
        """
        if self._freed_much.is_set() and _malloc_trim:
            self._freed_much.clear()
            self._pools["plain"].submit(_malloc_trim, 0)

    async def aclose(self) -> None:
        """Drops the jobs that wait, and waits for those that run."""
        for pool in self._pools.values():
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)


def _may_have_grammar(content: dict[str, Any]) -> bool:
    return any(name.startswith(_GRAMMAR_FIELDS) for name in content)
