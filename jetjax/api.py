"""`generate` and `stream`: generation with no engine to look after."""

import heapq
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from jetjax import checks
from jetjax.config import EngineConfig
from jetjax.engine import calls
from jetjax.engine.ahead import ahead_for
from jetjax.engine.cache import KVCache
from jetjax.engine.intake import Configs, make_tasks, require_fit
from jetjax.engine.limits import (
    Limits,
    default_max_sequences,
    next_power_of_two,
    placement_of,
    resolve_limits,
)
from jetjax.engine.loop import Loop
from jetjax.engine.request import Task
from jetjax.engine.runner import Runner
from jetjax.model.params import Params, check_weights
from jetjax.outputs import Completion, Update
from jetjax.text.prompts import Prompts


class _Size(NamedTuple):
    """What a call needs of each replica. Rounded well up, since each new size is compiled anew."""

    sequences: int
    length: int
    pages: int


class _Kept(NamedTuple):
    model: Any  # The config, dtype and placement.
    size: _Size
    limits: Limits
    cache: KVCache


_SMALLEST = _Size(sequences=32, length=4096, pages=64)
_kept: list[_Kept] = []  # The last call's cache, unless a call is using it.
_lock = threading.RLock()


def generate(
    params: Params, prompts: Prompts, cfg: Configs = None, *, progress: bool | None = None
) -> list[Completion]:
    """Completes the prompts, and returns `cfg.n` completions for each, in order.

    A prompt is a string, token ids or a list of chat messages. `cfg` is one config, or one for each
    prompt. `progress=None` shows a bar in a terminal or a notebook.

    Compiled programs and a cache sized to the work are kept for the next call, but the weights are
    not. `release` frees them.
    """
    if not (tasks := _tasks(params, prompts, cfg)):
        return []
    with _lock, _loop_for(params, tasks) as loop:
        return calls.generate(loop, tasks, progress)


def stream(
    params: Params, prompts: Prompts, cfg: Configs = None, *, every_step: bool = False
) -> Iterator[Update]:
    """Yields an update as each block ends. A sample's pieces join to what `generate` returns.

    With `every_step`, a step that leaves its block unfinished yields one too, with that `block`.
    """
    every_step = checks.flag("every_step", every_step)
    tasks = _tasks(params, prompts, cfg)  # Out here, so that mistakes do not wait for `next`.

    def updates() -> Iterator[Update]:
        if tasks:
            with _loop_for(params, tasks) as loop:
                yield from calls.stream(loop, tasks, every_step)

    return updates()


def release() -> None:
    """Frees the cache that `generate` keeps, and JAX's compiled programs."""
    with _lock:
        while _kept:
            _kept.pop().cache.free()
        jax.clear_caches()
        ahead_for.cache_clear()


def _tasks(params: Params, prompts: Prompts, cfg: Configs) -> list[Task]:
    check_weights(params)
    return make_tasks(params, prompts, cfg, across_hosts=placement_of(params).spans_hosts)


@contextmanager
def _loop_for(params: Params, tasks: Sequence[Task]) -> Iterator[Loop]:
    """A new loop over the kept cache. It shares no prefix with earlier calls' weights."""
    with _lock:
        kept = _take_cache(params, tasks)
    loop = None
    try:
        require_fit(tasks, kept.limits.num_pages * kept.limits.page_size)
        kept.cache.allocate()
        loop = Loop(Runner(params, kept.limits, kept.cache), kept.limits)
        yield loop
    except BaseException as error:
        if not isinstance(error, GeneratorExit | ValueError):
            kept.cache.free()  # The step may have failed on the device.
        raise
    finally:
        if loop is not None:
            loop.close()
        _kept[:] = [kept]


def _take_cache(params: Params, tasks: Sequence[Task]) -> _Kept:
    placement = placement_of(params)
    model, page_size = (params.config, params.dtype, placement), EngineConfig.page_size
    pages = [-(-task.cache_slots // page_size) for task in tasks for _ in range(task.config.n)]
    most = min(-(-len(pages) // placement.shards.data), default_max_sequences(placement.device))
    needed = (most, max(pages) * page_size + 1, sum(heapq.nlargest(most, pages)))
    size = _Size(*map(max, map(next_power_of_two, needed), _SMALLEST))
    if _kept:
        kept = _kept.pop()
        if kept.model == model:
            size = _Size(*map(max, size, kept.size))
            if size == kept.size and max(pages) <= kept.limits.num_pages:
                return kept
        kept.cache.free()
    max_length = min(size.length, params.config.max_position_embeddings)
    config = EngineConfig(max_sequences=size.sequences, max_length=max_length)
    limits = resolve_limits(params, config, size.pages)
    return _Kept(model, size, limits, KVCache(params, limits))
