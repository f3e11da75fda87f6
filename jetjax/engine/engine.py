"""`Engine`, as synchronous callers see it.

A `Call` hands one caller's requests to the engine's core, takes steps and collects the results.
`OneOffCall` runs `jetjax.generate` and `jetjax.stream` on an engine that is kept between calls.
"""

import dataclasses
import functools
import itertools
import sys
import threading
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Literal, NamedTuple, Self, overload

import jax

from jetjax import checks
from jetjax.config import EngineConfig, GenerationConfig
from jetjax.engine.core import CLOSED, EngineCore
from jetjax.engine.default_speculation import DefaultSpeculation
from jetjax.engine.intake import Configs, Intake, LazyConfigs
from jetjax.engine.outputs import Failure, OutputQueue
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.sizing import Demand, resolve
from jetjax.model.checkpoint.named import NamedTensors, weights_of
from jetjax.model.params import DTYPES, Params, check_weights, require_concrete, require_same_model
from jetjax.model.placed import placement_of
from jetjax.model.weights import Weights, draft_factors
from jetjax.outputs import Completion, EngineStats, Update
from jetjax.progress import lower_total, progress_bar
from jetjax.runtime import memory
from jetjax.runtime.background import compiler_for
from jetjax.runtime.compilations import release_programs
from jetjax.runtime.jax_settings import own_settings
from jetjax.text.prompts import Prompt, Prompts


def _require_config(config: EngineConfig | None, name: str) -> EngineConfig:
    if not isinstance(config, EngineConfig | None):
        raise ValueError(f"{name} must be an EngineConfig, not {config!r:.80}")
    return config or EngineConfig()


class Engine:
    """A model with its own KV cache and scheduler, for long-lived use.

    The cache lasts between calls, so a prompt shares its prefix with earlier prompts. Calls from
    several threads are batched together. The engine uses the buffers of `params` and does not copy
    them.
    """

    def __init__(
        self, params: Params, config: EngineConfig | None = None, *, demand: Demand | None = None
    ) -> None:
        """With `demand`, the sizes that `config` leaves open are chosen for known requests."""
        self.config = _require_config(config, "config")
        check_weights(params)
        # The model without its weights, so that `sleep` can free those.
        self._model: Params | None = dataclasses.replace(params, weights={})
        self._core = EngineCore(params, resolve(params, self.config, demand))
        self._dtype = params.dtype
        self._keep_draft_factors(params)
        self._is_sized = demand is not None
        self._default_speculation = DefaultSpeculation(params, self._core.config)
        self._submitted = OutputQueue(streaming=True)
        self._ids = itertools.count()

    @classmethod
    def for_prompts(
        cls,
        params: Params,
        prompts: Prompts,
        cfg: LazyConfigs = None,
        *,
        engine_config: EngineConfig | None = None,
        indices: Iterable[int] | None = None,
    ) -> Self:
        """Checks every prompt, and returns a new engine whose cache and batch are sized for them.

        `prompts`, `cfg` and `indices` are as for `as_completed`. The prompts are read once, and are
        neither kept nor run.
        """
        config = _require_config(engine_config, "engine_config")
        intake = _intake_without_engine(params, config)
        lengths = array("q")
        # Among requests that use the cache alike, all fit the engine if the longest does.
        longest: dict[Any, ProcessedRequest] = {}
        for request in intake.process_lazily(prompts, cfg, indices):
            if isinstance(request, Failure):
                raise request.error
            lengths.extend(_sample_lengths([request]))
            kind = _cache_use(request)
            longest[kind] = max(longest.get(kind, request), request, key=_fixed_length)
        demand = Demand.of(params, config, lengths) if lengths else Demand()
        engine = cls(params, config, demand=demand)
        try:
            engine._fit(longest.values(), intake)
        except BaseException:
            engine.close()
            raise
        return engine

    def generate(
        self,
        prompts: Prompts,
        cfg: Configs = None,
        *,
        progress: bool | None = None,
        max_active: int | None = None,
    ) -> list[Completion]:
        """As `jetjax.generate`. At most `max_active` of the prompts are under way at once."""
        max_active = _check_max_active(max_active)
        return self.run(self.process_requests(prompts, cfg), max_active).generate(progress)

    def stream(
        self, prompts: Prompts, cfg: Configs = None, *, every_step: bool = False
    ) -> Iterator[Update]:
        """As `jetjax.stream`."""
        every_step = checks.flag("every_step", every_step)
        requests = self.process_requests(prompts, cfg)
        return Call(self._core, requests, streaming=True, every_step=every_step).stream()

    @overload
    def as_completed(
        self,
        prompts: Prompts,
        cfg: LazyConfigs = None,
        *,
        max_active: int | None = None,
        indices: Iterable[int] | None = None,
        return_failures: Literal[False] = False,
        warn: bool = True,
    ) -> Generator[Completion]: ...

    @overload
    def as_completed(
        self,
        prompts: Prompts,
        cfg: LazyConfigs = None,
        *,
        max_active: int | None = None,
        indices: Iterable[int] | None = None,
        return_failures: bool,
        warn: bool = True,
    ) -> Generator[Completion | Failure]: ...

    def as_completed(
        self,
        prompts: Prompts,
        cfg: LazyConfigs = None,
        *,
        max_active: int | None = None,
        indices: Iterable[int] | None = None,
        return_failures: bool = False,
        warn: bool = True,
    ) -> Generator[Completion | Failure]:
        """Yields each completion as it ends. Closing the iterator drops the unfinished prompts.

        Args:
            prompts: Any iterable of prompts, even an endless one. It is read in the calling thread
                between steps, and only as capacity frees up.
            cfg: One config, or an iterable with one for each prompt. A config that has
                `chat_template_kwargs` refuses any prompt that is not a chat.
            max_active: The most prompts that have been read and have not ended. The default is
                twice `max_sequences`.
            indices: Each prompt's `prompt_index`, from which a shared seed is derived. Use it to
                run part of a list, such as the prompts that an earlier run did not finish.
            return_failures: If true, a refused prompt or a failed sample yields a `Failure`, and
                the other prompts continue. Otherwise the error is raised and ends the call.
            warn: Whether to warn about mask tokens and padding in prompts, and about prompts that
                are longer than the model was trained for.
        """
        # By default twice what can run, so that the scheduler never finds its queue empty.
        max_active = _check_max_active(max_active) or 2 * self.max_sequences
        return_failures = checks.flag("return_failures", return_failures)
        requests = self._intake(checks.flag("warn", warn)).process_lazily(prompts, cfg, indices)
        return Call(self._core, requests, max_active).as_completed(return_failures=return_failures)

    def submit(self, prompt: Prompt, cfg: GenerationConfig | None = None) -> int:
        """Queues one prompt for `step`. Returns its id, the `prompt_index` of its updates."""
        configs = None if cfg is None else [cfg]
        [request] = self._intake().process_all([prompt], configs, next(self._ids))
        self._core.add([request], self._submitted)
        return request.prompt_index

    def step(self) -> list[Update]:
        """Runs one forward pass, and returns the new updates of the submitted prompts.

        If one of those prompts failed, this raises its error. The next call then returns the
        updates of the others.
        """
        self._require_open()
        self._core.step(self._submitted)
        if self._submitted.failures:
            raise self._submitted.failures.popleft().error
        return self._submitted.take()

    def abort(self, request_id: int) -> bool:
        """Ends a submitted prompt, and returns False if it had already ended.

        The next `step` returns its completion, which holds the finished blocks.
        """
        return self._core.abort(self._submitted, checks.whole_number("request_id", request_id, 0))

    def warm_up(self, cfg: Configs = None) -> None:
        """Compiles every program that requests with `cfg` can need. `cfg` may be a list.

        Cached prefixes are dropped, and unfinished requests repeat their current block.
        """
        if requests := self.dummy_requests(cfg):
            self._core.warm_up(requests)

    def update_params(self, params: Params | NamedTensors) -> None:
        """Replaces the weights with new ones of the same model, without compiling again.

        Cached prefixes are dropped. Unfinished requests keep their finished blocks and continue
        under the new weights. A sleeping engine keeps the new weights until it wakes. If they have
        no draft-only LoRA, the engine keeps its own.

        Args:
            params: `Params` with the same config and tokenizer, whose arrays may have any float
                dtype and any sharding. It may also be a mapping or an iterable of `(name, tensor)`
                pairs with the checkpoint's names, or a model with a `state_dict()`.
        """
        model = self._require_open()
        if not isinstance(params, Params):
            device = self._core.config.placement.device
            with own_settings(device), memory.advising("Call sleep(keep_weights=False) first"):
                weights = weights_of(params, model.config, self._dtype, device)
            params = dataclasses.replace(model, weights=weights)
        if (kept := self._draft_factors) and not draft_factors(params.weights):
            layers = {name: params.weights.get(name, {}) | own for name, own in kept.items()}
            config = dataclasses.replace(params.config, draft_rank=model.config.draft_rank)
            params = dataclasses.replace(params, weights=params.weights | layers, config=config)
        check_weights(params, (*DTYPES, "float64"))
        require_concrete(params, "update_params")
        require_same_model(params, model)
        self._core.update_weights(params.weights, new_version=True)
        self._keep_draft_factors(params)

    def sleep(self, *, keep_weights: bool = True) -> None:
        """Frees the KV cache, and moves the weights to host memory.

        `keep_weights=False` drops the weights instead. Their device memory is freed only once the
        caller has dropped `params` too. Submitted prompts wait for `wake`.
        """
        self._core.sleep(checks.flag("keep_weights", keep_weights))

    def wake(self, params: Params | NamedTensors | None = None) -> None:
        """Restores the KV cache and the weights. `params` gives new weights, as `update_params`.

        If they do not fit in memory, this raises an error and the engine stays asleep.
        """
        if params is not None:
            self.update_params(params)
        self._core.wake()

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything left to run or to return."""
        return self._core.is_pending(self._submitted)

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its completion can have, given config and cache."""
        return min(self._core.config.max_length, self._core.config.cache_positions)

    @property
    def max_sequences(self) -> int:
        """How many sequences can run at once, over all replicas."""
        return self._core.config.max_sequences * self._core.config.replicas

    @property
    def stats(self) -> EngineStats:
        """The backend, the current use of pages and queues, and counts of the work so far."""
        return self._core.stats()

    def close(self) -> None:
        """Frees the cache and lets go of the weights."""
        self._model = None
        self._draft_factors.clear()
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def process_requests(
        self, prompts: Prompts, cfg: Configs, *, warn: bool = True
    ) -> list[ProcessedRequest]:
        """Checks and tokenises the prompts, for `run`. It changes nothing in the engine."""
        return self._intake(warn).process_all(prompts, cfg)

    def with_lookahead(
        self, request: ProcessedRequest, *, on_cpu_too: bool = False
    ) -> ProcessedRequest:
        """Adds `Lookahead` to a request without speculation, if that changes only its speed."""
        return self._default_speculation.add_to(request, on_cpu_too=on_cpu_too)

    def run(self, requests: Sequence[ProcessedRequest], max_active: int | None = None) -> "Call":
        """Prepares to run requests from `process_requests`. Nothing starts until the first step."""
        return Call(self._core, requests, max_active)

    def warm_up_for(self, calls: Sequence[Sequence[ProcessedRequest]]) -> None:
        """Compiles only the buckets that these calls use, for a benchmark that repeats their like.

        Each call is from `process_requests`. It runs twice: to find its buckets, and in them.
        """
        for have_run in (False, True):
            self._core.plan_for(calls, have_run=have_run)
            for requests in calls:
                self.run(requests).generate(progress=False)

    def start_warm_up(self, cfg: Configs) -> Callable[[], bool] | None:
        """Compiles one bucket that can serve the first config, and leaves the others for later.

        Each call of the returned function starts to compile another bucket, and returns False once
        all are ready. If one bucket cannot serve every pass, this is `warm_up`, and returns None.
        """
        if not self._core.config.any_bucket_serves:
            self.warm_up(cfg)
        elif requests := self.dummy_requests(cfg):
            self._core.warm_up(requests, first_only=True)
            return functools.partial(self._core.compile_next, requests)
        return None

    def dummy_requests(self, cfg: Configs) -> list[ProcessedRequest]:
        """A short request for each config, to compile with."""
        token = int(self._require_open().config.drawable_ids().argmax())
        count = len(cfg) if isinstance(cfg, list | tuple) else 1
        requests = self.process_requests([[token]] * count, cfg, warn=False)
        for index, request in enumerate(requests):
            # After a prompt of one whole block, the next block holds only masks.
            aligned = request._replace(prompt=[token] * request.block_length)
            if request.cache_mode.from_zero and aligned.cache_positions <= self.max_length:
                requests[index] = aligned
        return requests

    def _keep_draft_factors(self, params: Params) -> None:
        """Copies any draft-only LoRA, which a trainer's tensors lack and `sleep` may drop."""
        self._draft_factors: Weights = jax.tree.map(
            lambda a: a.copy(), draft_factors(params.weights)
        )

    def _intake(self, warn: bool = True) -> Intake:
        config = self._core.config
        return Intake(
            self._require_open(),
            config.max_length,
            engine=config,
            engine_is_sized=self._is_sized,
            across_hosts=config.placement.spans_hosts,
            warn=warn,
        )

    def _fit(self, requests: Iterable[ProcessedRequest], intake: Intake) -> list[ProcessedRequest]:
        """Fits requests that were processed before this engine was sized to them."""
        return [intake.fit(request, self._core.config, is_sized=True) for request in requests]

    def _require_open(self) -> Params:
        if self._model is None:
            raise ValueError(CLOSED)
        return self._model


class Call:
    """One caller's requests on their way through an engine. Use one of its methods, once.

    A `Failure` among `requests` stands for a prompt that was refused.
    """

    def __init__(
        self,
        core: EngineCore,
        requests: Iterable[ProcessedRequest | Failure],
        max_active: int | None = None,
        *,
        streaming: bool = False,
        every_step: bool = False,
    ) -> None:
        self._core = core
        self._requests = requests
        self._max_active = max_active
        self._outputs = OutputQueue(streaming=streaming, every_step=every_step)

    def generate(self, progress: bool | None) -> list[Completion]:
        """Runs the requests to their end, and returns the completions in the prompts' order."""
        self._requests = list(self._requests)
        requests = [request for request in self._requests if not isinstance(request, Failure)]
        samples = sum(request.config.n for request in requests)
        total_tokens = sum(request.config.n * request.max_tokens for request in requests)
        max_tokens = {request.prompt_index: request.max_tokens for request in requests}
        completions = []
        with (
            progress_bar(progress, desc="Generating", total=total_tokens, unit=" tok") as bar,
            closing(self.steps()) as steps,
        ):
            for updates in steps:
                for completion in _completions_in(updates):
                    completions.append(completion)
                    unused = max_tokens[completion.prompt_index] - len(completion.token_ids)
                    lower_total(bar, unused)
                    bar.set_postfix_str(f"{len(completions)}/{samples} done", refresh=False)
                if not bar.disable:  # The count falls while a request is preempted.
                    bar.update(max(self.generated_tokens - bar.n, 0))
        return in_prompt_order(completions)

    def stream(self) -> Generator[Update]:
        with closing(self.steps()) as steps:
            for updates in steps:
                yield from updates

    def as_completed(self, *, return_failures: bool) -> Generator[Completion | Failure]:
        with closing(self.steps(raise_failures=not return_failures)) as steps:
            for updates in steps:
                yield from _completions_in(updates)
                while return_failures and self._outputs.failures:
                    yield self._outputs.failures.popleft()

    def steps(self, *, raise_failures: bool = True) -> Generator[list[Update]]:
        """Yields the new updates after each step. Closing it drops the unfinished requests."""
        pending = iter(self._requests)
        outputs = self._outputs
        try:
            self._admit(pending, self._max_active)
            while True:
                refused = raise_failures and bool(outputs.failures)
                stepped = not refused and self._core.step(outputs)
                if raise_failures and outputs.failures:
                    raise outputs.failures[0].error
                yield outputs.take()
                admitted = False
                if self._max_active is not None:
                    active = len(outputs.requests) if stepped else 0
                    admitted = self._admit(pending, self._max_active - active)
                if not stepped and not admitted:
                    return
        finally:
            self._core.abandon(outputs)

    @property
    def generated_tokens(self) -> int:
        """The final tokens of the call's running and finished samples."""
        return self._core.generated(self._outputs)

    def _admit(self, pending: Iterator[ProcessedRequest | Failure], count: int | None) -> bool:
        """Adds the next `count` requests, or all with None. Returns whether there were any."""
        items = list(itertools.islice(pending, count))
        self._outputs.failures.extend(item for item in items if isinstance(item, Failure))
        requests = [item for item in items if isinstance(item, ProcessedRequest)]
        if requests:
            self._core.add(requests, self._outputs)
        return bool(items)


def in_prompt_order(completions: Iterable[Completion]) -> list[Completion]:
    return sorted(completions, key=lambda each: (each.prompt_index, each.sample_index))


def _completions_in(updates: Iterable[Update]) -> Iterator[Completion]:
    return (update.completion for update in updates if update.completion is not None)


def _check_max_active(max_active: Any) -> int | None:
    if max_active is None:
        return None
    return checks.whole_number("max_active", max_active, 1, sys.maxsize)


def _intake_without_engine(params: Params, config: EngineConfig) -> Intake:
    """The intake for prompts that an engine will be sized to."""
    check_weights(params)
    return Intake(params, config.max_length, across_hosts=placement_of(params).spans_hosts)


def _sample_lengths(requests: Iterable[ProcessedRequest]) -> list[int]:
    """The cache positions that each sample needs, from which an engine is sized."""
    return [request.cache_positions for request in requests for _ in range(request.config.n)]


def _cache_use(request: ProcessedRequest) -> tuple[Any, ...]:
    """All but a request's length that decides whether it fits an engine."""
    return (
        request.unlimited_config is None,
        request.guided,
        request.block_length,
        request.config.cache,
        request.required_speculative,
    )


def _fixed_length(request: ProcessedRequest) -> int:
    """The part of a request's length that cannot be shortened to fit the cache."""
    return request.canvas_end if request.unlimited_config is None else len(request.prompt)


class _KeptEngine(NamedTuple):
    key: Any  # The model's config, dtypes and placement, and the engine's config.
    demand: Demand
    engine: Engine  # It has its cache, but no weights.


_kept: list[_KeptEngine] = []  # The last call's engine. The list is empty while a call uses it.
_kept_lock = threading.RLock()


class OneOffCall:
    """A call of `jetjax.generate` or `jetjax.stream`. Making it checks the prompts."""

    def __init__(
        self, params: Params, prompts: Prompts, cfg: Configs, engine_config: EngineConfig | None
    ) -> None:
        self._params = params
        self._config = _require_config(engine_config, "engine_config")
        self._intake = _intake_without_engine(params, self._config)
        self._requests = self._intake.process_all(prompts, cfg)

    def generate(self, progress: bool | None) -> list[Completion]:
        if not self._requests:
            return []
        with _kept_lock, self._borrow_engine() as engine:
            return engine.run(engine._fit(self._requests, self._intake)).generate(progress)

    def stream(self, *, every_step: bool) -> Iterator[Update]:
        if self._requests:
            with self._borrow_engine() as engine:
                requests = engine._fit(self._requests, self._intake)
                call = Call(engine._core, requests, streaming=True, every_step=every_step)
                yield from call.stream()

    @contextmanager
    def _borrow_engine(self) -> Iterator[Engine]:
        """Gives an engine the weights for one call, and then keeps that engine without them."""
        with _kept_lock:
            kept = self._take_engine()
        try:
            yield kept.engine
        except BaseException as error:
            if not isinstance(error, GeneratorExit | ValueError):  # The device may have failed.
                kept.engine.close()
            raise
        finally:
            if not kept.engine._core.closed:
                kept.engine._core.update_weights(None)
            _kept[:] = [kept]

    def _take_engine(self) -> _KeptEngine:
        """The kept engine if it suits this call, or else a new one that also covers its demand."""
        params = self._params
        dtypes = [weight.dtype for weight in jax.tree.leaves(params)]
        key = (params.config, dtypes, placement_of(params), self._config)
        lengths = _sample_lengths(self._requests)
        demand = Demand.of(params, self._config, lengths).coarse(params)
        if _kept:
            kept = _kept.pop()
            if kept.key == key:
                core = kept.engine._core
                demand = demand.covering(kept.demand)
                fits = demand == kept.demand and max(lengths) <= core.config.cache_positions
                if fits and not core.closed:
                    core.update_weights(params.weights)
                    return kept
            kept.engine.close()
        return _KeptEngine(key, demand, Engine(params, self._config, demand=demand))


def release() -> None:
    """Frees the cache that `generate` keeps, and jetjax's compiled programs."""
    with _kept_lock:
        while _kept:
            _kept.pop().engine.close()
        release_programs()
        compiler_for.cache_clear()
