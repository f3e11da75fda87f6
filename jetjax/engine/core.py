"""`EngineCore`: every change to an engine's state, kept sound under threads and Ctrl-C."""

import contextvars
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Concatenate

import jax

from jetjax.engine.buckets import EngineBuckets
from jetjax.engine.loop import Loop
from jetjax.engine.model_runner import ModelRunner
from jetjax.engine.outputs import OutputQueue
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.sampling_runner import SamplerError
from jetjax.engine.warm_up import WarmUp
from jetjax.model.params import Params
from jetjax.model.weights import Weights
from jetjax.outputs import EngineStats
from jetjax.runtime import memory
from jetjax.runtime.jax_settings import own_settings
from jetjax.sampling.tracing import unusable_sampler

CLOSED = "the engine is closed"
_ASLEEP = "the engine is asleep: call wake() first"

# The engines that this thread is inside. A flag would not do, since Ctrl-C could leave it set.
_inside: contextvars.ContextVar[tuple["EngineCore", ...]] = contextvars.ContextVar("_", default=())


def _exclusive[**P, R](
    method: Callable[Concatenate["EngineCore", P], R],
) -> Callable[Concatenate["EngineCore", P], R]:
    """Runs a method alone, once any damage from a change that was cut short has been repaired."""

    def inside(core: "EngineCore", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if core in _inside.get():
            raise ValueError("a drafter cannot use the engine that it drafts for")
        _inside.set((*_inside.get(), core))
        config, eager = core.config, jax.config.jax_disable_jit
        with (
            core._lock,
            own_settings(config.placement.device),
            memory.advising(config.memory_advice),
        ):
            core._loop.sampling_runner.eager = eager and config.placement.mesh is None
            core._tidy_up()
            result = method(core, *args, **kwargs)
            core._changing = False
            return result

    @functools.wraps(method)
    def run(core: "EngineCore", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return contextvars.copy_context().run(inside, core, *args, **kwargs)

    return run


class EngineCore:
    """Lets one thread at a time work on the loop, and repairs it after Ctrl-C or a failure.

    A method checks all that it can, then sets `_changing`, and only then touches any state. If the
    flag is still set when the next call begins, the last call was cut short.
    """

    def __init__(self, params: Params, config: ResolvedConfig) -> None:
        self.config = config
        self.closed = False
        with own_settings(config.placement.device):
            self._runner = ModelRunner(params, config)
        self._loop = Loop(self._runner, EngineBuckets.of(config))
        self._outputs = self._loop.outputs
        self._warm_up = WarmUp(self._loop)
        self._abandoned: deque[OutputQueue] = deque()
        self._lock = threading.RLock()
        self._changing = False
        self._asleep = False

    def abandon(self, queue: OutputQueue) -> None:
        """Has the queue's requests dropped at the start of the next call.

        They cannot be dropped now, since the garbage collector may close a stream during a step.
        """
        self._abandoned.append(queue)

    @_exclusive
    def add(self, requests: Sequence[ProcessedRequest], queue: OutputQueue) -> None:
        self._require_awake()
        self._changing = True
        if not self._outputs.live:
            self._loop.reset_estimates()
        for request in requests:
            self._loop.add(request, queue)
        self._warm_up.prepare_for(requests)

    @_exclusive
    def warm_up(self, requests: Sequence[ProcessedRequest], *, first_only: bool = False) -> None:
        """Compiles all buckets for such requests, or only the first that the first one needs."""
        self._require_awake()
        self._changing = True
        self._loop.restart()  # The dummy runs overwrite the slots and the cache.
        try:
            if first_only:
                self._warm_up.compile_first(requests[0])
            else:
                self._warm_up.compile_all(requests)
        except SamplerError as error:
            raise unusable_sampler(error.__cause__) from error.__cause__

    @_exclusive
    def compile_next(self, requests: Sequence[ProcessedRequest]) -> bool:
        """Starts on another bucket for such requests. Returns False once all are ready."""
        self._require_awake()
        return self._warm_up.compile_next(requests)

    @_exclusive
    def plan_for(self, calls: Sequence[Sequence[ProcessedRequest]], *, have_run: bool) -> None:
        """Compiles a few buckets that can run these calls, or all that their steps wanted."""
        self._require_awake()
        self._changing = True
        self._loop.restart()  # The calls must not find their prompts in the cache.
        (self._warm_up.plan_wanted if have_run else self._warm_up.plan_few)(calls)

    @_exclusive
    def abort(self, queue: OutputQueue, prompt_index: int) -> bool:
        sequences = self._outputs.sequences_of(queue, prompt_index)
        self._changing = True
        for sequence in sequences:
            self._loop.abort(sequence)
        return bool(sequences)

    @_exclusive
    def step(self, queue: OutputQueue | None) -> bool:
        """Takes a step if `queue` still waits for results, and returns whether it did.

        With None, it takes a step if any queue waits.
        """
        if not (self._outputs.has_pending(queue) if queue else self._outputs.live):
            return False
        self._require_awake()
        self._changing = True
        self._warm_up.before_step()
        try:
            self._loop.step()
        except SamplerError as error:
            for sequence in filter(self._outputs.live.__contains__, error.sequences):
                index = sequence.request.prompt_index
                self._loop.fail(sequence, unusable_sampler(error.__cause__, index))
            self._rebuild()
        self._warm_up.after_step()
        return True

    @_exclusive
    def update_weights(self, weights: Weights | None, *, new_version: bool = False) -> None:
        """Takes new weights. None drops the old ones, and keeps the empty cache."""
        self._require_open()
        weights = weights and self._runner.weights.conform(weights)
        self._changing = True
        self._loop.restart()
        self._runner.weights.replace(weights)
        if new_version:
            self._outputs.start_weight_version()
        if self._asleep:
            self._runner.weights.copy_numpy_leaves()
        elif weights:
            self._runner.allocate()

    @_exclusive
    def sleep(self, keep_weights: bool) -> None:
        self._require_open()
        if keep_weights:
            self._runner.weights.require_alive()
        self._changing = self._asleep = True
        self._rebuild()
        if keep_weights:
            self._runner.weights.move_to_host()
        else:
            self._runner.weights.replace(None)
        memory.hand_back(self.config.placement.device)

    @_exclusive
    def wake(self) -> None:
        self._require_open()
        if self._runner.weights.dropped:
            raise ValueError("the engine dropped its weights when it slept: call wake(params)")
        self._runner.weights.require_alive()
        self._runner.allocate()  # If it is cut short, the engine is still asleep.
        self._asleep = False

    @_exclusive
    def is_pending(self, queue: OutputQueue) -> bool:
        unread = queue.updates or queue.failures
        return not self.closed and bool(unread or self._outputs.has_pending(queue))

    @_exclusive
    def generated(self, queue: OutputQueue) -> int:
        """The final tokens of the queue's running and finished sequences."""
        table = self._loop.table
        running = map(self._outputs.live.__getitem__, table.sequences[table.occupied])
        return queue.finished_tokens + sum(
            output.num_generated for output in running if output.queue is queue
        )

    @_exclusive
    def stats(self) -> EngineStats:
        scheduler, counts = self._loop.scheduler, self._loop.counts
        replicas = scheduler.replicas
        layers = counts.replica_passes * len(self._runner.model.sparse_layers)
        acceptance = (each.acceptance().items() for each in self._loop.speculators)
        return EngineStats(
            backend=self.config.backends.attention,
            backends=self.config.backends._asdict(),
            backend_reason=self.config.backend_reason,
            total_pages=sum(each.allocator.pool.num_pages for each in replicas),
            free_pages=sum(each.allocator.pool.num_free for each in replicas),
            running=sum(len(each.running) for each in replicas),
            waiting=sum(len(each.waiting) for each in replicas) + len(scheduler.unrouted),
            forward_passes=counts.forward_passes,
            forward_tokens=counts.forward_tokens,
            preemptions=sum(each.preemptions for each in replicas),
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            experts_hit=counts.experts_hit / layers if layers else None,
            asleep=self._asleep,
            acceptance=dict(itertools.chain.from_iterable(acceptance)),
        )

    def close(self) -> None:
        """Frees the cache and drops the weights. Callers that still wait get an error."""
        with self._lock:
            self.closed = True
            error = ValueError(CLOSED)
            for sequence in self._outputs.live:
                self._outputs.fail(sequence, error)
            self._outputs.live.clear()
            self._loop.restart()
            self._loop.sampling_runner.reset()
            self._warm_up.rest()
            self._runner.weights.replace(None)
            self._runner.free()

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError(CLOSED)

    def _require_awake(self) -> None:
        self._require_open()
        if self._asleep:
            raise ValueError(_ASLEEP)
        self._runner.weights.require_alive()

    def _rebuild(self) -> None:
        """Restarts with new buffers on the device, or with none if the engine is asleep."""
        self._loop.restart()
        self._loop.sampling_runner.reset()
        self._runner.free()
        if not self._asleep:
            self._runner.cache.allocate()

    def _tidy_up(self) -> None:
        """Repairs what an interrupted call has left, and drops abandoned requests."""
        if self._changing and not self.closed:
            self._rebuild()
        self._changing = True
        while self._abandoned:
            queue = self._abandoned[0]
            for index in list(queue.requests):
                for sequence in self._outputs.sequences_of(queue, index):
                    self._loop.remove(sequence)
            self._abandoned.popleft()
            if not self._outputs.live:
                self._warm_up.rest()
        self._changing = False
