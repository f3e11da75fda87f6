"""Steps of dummy requests, which reach every program that a real request of their kind would run.

A *dummy run* executes those programs. A *dry run* only starts to compile them, and uses none of
the engine's buffers, so another thread can take it while the engine runs.
"""

import copy
import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import jax

from jetjax.engine.buckets import BucketChooser, EngineBuckets
from jetjax.engine.loop import Loop
from jetjax.engine.model_runner import ModelRunner
from jetjax.engine.outputs import OutputQueue
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.runtime.background import BackgroundCompiler, Work, shapes_of, start_compiling
from jetjax.runtime.program import Program
from jetjax.sampling.speculation import Drafter, Lookahead, NGram

_DUMMY_STEPS = 3  # Enough for a draft and its verification.


def dummy_run(loop: Loop, request: ProcessedRequest, rows: int) -> None:
    """Takes a few steps with `rows` rows of logits, in separate loops whose counts are dropped."""
    config = loop.runner.config
    buckets = _with_rows(loop.buckets, config, rows)
    for dummy, samples in _dummy_requests(config, request, rows):
        _take_steps(Loop(loop.runner, buckets), dummy, samples, rows, _DUMMY_STEPS)


def dry_run(runner: ModelRunner, requests: list[ProcessedRequest], rows: int) -> Work:
    """The work of compiling a first step with `rows` rows of logits, without the model's pass."""
    dry, config = _DryRunner(runner), runner.config

    def work() -> list[Future[Any]]:
        buckets = _with_rows(EngineBuckets.of(config), config, rows)
        buckets.passes.plan_all([config.buckets.size(config.max_step_tokens)])
        for request in requests:
            short = request._replace(prompt=request.prompt[: request.block_length])
            for dummy, samples in _dummy_requests(config, short, rows):
                _take_steps(_DryLoop(dry, buckets), dummy, samples, rows, 1)
        return dry.compiling

    return work


def _dummy_requests(
    config: ResolvedConfig, request: ProcessedRequest, rows: int
) -> Iterator[tuple[ProcessedRequest, int]]:
    """Yields requests that run the same programs whatever the model predicts, with sample counts.

    They have no grammar and no stops, and can sample only one token.
    """
    token, method = request.prompt[0] if request.prompt else 0, request.config.speculation
    settings = dataclasses.replace(
        request.config, n=1, grammar=None, speculation=None, stop=(), allowed_token_ids=[token]
    )
    plain = request._replace(config=settings, grammar=None, stop_ids=frozenset())
    if not request.cache_mode.self_draft:  # That mode has no step without speculation.
        yield plain, 1
    if isinstance(method, NGram | Drafter):
        method = Drafter(lambda _, count: [token] * count, num_tokens=method.num_tokens)
    if method:
        speculating = plain._replace(config=dataclasses.replace(settings, speculation=method))
        yield speculating, 1
        fewest, most = config.lookahead_batches(request.block_length)
        if isinstance(method, Lookahead) and fewest < min(most, config.max_sequences, rows):
            yield speculating, fewest + 1


def _with_rows(buckets: EngineBuckets, config: ResolvedConfig, rows: int) -> EngineBuckets:
    """`buckets`, with this one bucket for rows of logits."""
    return EngineBuckets(
        buckets.passes,
        *(BucketChooser(each.program, config.buckets, [rows]) for each in buckets[1:]),
    )


def _take_steps(loop: Loop, request: ProcessedRequest, samples: int, rows: int, steps: int) -> None:
    loop.sampling_runner.max_rows = rows
    queue = OutputQueue(streaming=False)
    for _ in range(samples * loop.runner.config.replicas):
        loop.add(request, queue)
    for _ in range(steps):
        loop.step()


class _Result(jax.ShapeDtypeStruct):
    """What a program returns in a dry run."""

    def copy_to_host_async(self) -> None:
        """There is nothing to copy."""


class _DryRunner(ModelRunner):
    """A runner that holds the shapes of another's arrays, and compiles in place of launching."""

    def __init__(self, runner: ModelRunner) -> None:
        self.model, self.config = runner.model, runner.config
        self.compiling: list[Future[Any]] = []
        self.compiler = BackgroundCompiler(runner.config.placement.device)  # It has no jobs.
        self._uploads = {}
        self.state = copy.copy(runner.state)
        vars(self.state).update(shapes_of(vars(runner.state)))
        weights = shapes_of(runner.weights.on_device())
        self.weights: Any = SimpleNamespace(on_device=lambda: weights)

    def forward(self, size: int) -> None:
        """The pass changes no shape, and compiles as a job of its own."""

    def run(self, program: Program, *arguments: Any) -> Any:
        placement = self.config.placement
        lowered = program.jitted(placement, arguments).lower(*arguments)
        self.compiling.append(start_compiling(lowered))

        def results(name: str, shapes: Any) -> Any:
            sharding = placement.sharding(name)
            return jax.tree.map(lambda a: _Result(a.shape, a.dtype, sharding=sharding), shapes)

        return jax.tree.map(results, program.gives, lowered.out_info)


class _DryLoop(Loop):
    def _read(self, *_: Any) -> None:
        """A dry run has no reports."""
