"""Compiles the programs that a call will soon need, while the first ones compile or run."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jetjax.runtime.jax_settings import own_settings
from jetjax.runtime.process import share_the_interpreter

# Lowers some programs, and returns what `start_compiling` gave for each.
type Work = Callable[[], list[Future[Any]]]

# Lowering holds the interpreter's lock, so one thread does it in order. Compiling does not.
_lowering = ThreadPoolExecutor(1, "jetjax-lower")
_compiling = ThreadPoolExecutor(8, "jetjax-compile")
_under_way: set[Future[Any]] = set()


class Job(NamedTuple):
    program: str
    size: int


class BackgroundCompiler:
    """Compiles programs in other threads.

    JAX keeps what these threads compile. A compiler error shows only if the program is then used.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._jobs: dict[Job, Future[list[Future[Any]]]] = {}
        self._ready: set[Job] = set()

    @property
    def is_lowering(self) -> bool:
        return not all(job.done() for job in list(self._jobs.values()))

    def is_new(self, key: Job) -> bool:
        """Whether `key` has yet to be started or waited for. A job that fails gets no other try."""
        return key not in self._ready and key not in self._jobs

    def is_ready(self, key: Job) -> bool:
        """Whether a caller can run this program without waiting for another thread."""
        self._collect()
        return key in self._ready

    def ready_sizes(self, program: str) -> list[int]:
        """The sizes for which `is_ready` holds, in ascending order."""
        self._collect()
        return sorted(size for name, size in list(self._ready) if name == program)

    def compile(self, key: Job, work: Work) -> None:
        """Starts `work` in the background. It should hold shapes, and no arrays."""
        with contextlib.suppress(RuntimeError):  # Python is shutting down.
            self._jobs[key] = _lowering.submit(_start, work, self._device)

    def wait_for(self, key: Job) -> None:
        """Waits for this compilation, unless it has yet to start: the caller is then quicker."""
        if (job := self._jobs.get(key)) and not job.cancel() and not job.exception():
            wait(job.result())
        self._finish(key)

    def cancel(self) -> None:
        """Drops the jobs that have yet to start, so that they are new again."""
        for key, job in list(self._jobs.items()):
            if job.cancel():
                self._jobs.pop(key, None)

    def _collect(self) -> None:
        for key, job in list(self._jobs.items()):
            lowered = job.done() and not job.cancelled()
            if lowered and (job.exception() or all(each.done() for each in job.result())):
                self._finish(key)

    def _finish(self, key: Job) -> None:
        self._ready.add(key)
        self._jobs.pop(key, None)


@functools.lru_cache(maxsize=16)
def compiler_for(device: Any, *_shapes: Hashable) -> BackgroundCompiler:
    """One compiler for all engines that run the same programs."""
    return BackgroundCompiler(device)


def start_compiling(lowered: jax.stages.Lowered) -> Future[Any]:
    """Compiles in another thread. Call it from the thread that has just lowered the program."""
    # JAX lowers several programs in one MLIR context. Lowering and compiling both add dialects to
    # it, which can crash the process if they happen at once. So the context is used up first.
    while mlir.make_ir_context() is lowered.compiler_ir().context:  # type: ignore[union-attr]
        pass
    job = _compiling.submit(lowered.compile)
    _under_way.add(job)
    job.add_done_callback(_under_way.discard)
    return job


def wait_until_quiet() -> None:
    """Waits until no thread is compiling, which would disturb a timing."""
    _lowering.submit(int).result()
    wait(list(_under_way))


def shapes_of(tree: Any) -> Any:
    """`tree`, with a shape in place of each array on a device."""

    def shape_of(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        return leaf

    return jax.tree.map(shape_of, tree)


def _start(work: Work, device: Any) -> list[Future[Any]]:
    with own_settings(device), share_the_interpreter():
        return work()
