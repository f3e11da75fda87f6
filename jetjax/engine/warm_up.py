"""Compiles programs before they are needed: the coming ones in the background, or all at once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jetjax.engine.buckets import BucketChooser
from jetjax.engine.dummy_runs import dry_run, dummy_run
from jetjax.engine.loop import Loop
from jetjax.engine.request import ProcessedRequest
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.slots import SlotTable
from jetjax.runtime.background import Job, wait_until_quiet
from jetjax.runtime.buckets import coarse_buckets
from jetjax.sampling.speculation import SelfVerify


class WarmUp:
    """Starts the compilation of an engine's buckets, and tells its choosers which are ready."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._runner, self._buckets = loop, loop.runner, loop.buckets
        self._config, self._compiler = loop.runner.config, loop.runner.compiler
        self._follows_plan = False  # Whether a running request's result depends on the buckets.

    def prepare_for(self, requests: Sequence[ProcessedRequest]) -> None:
        """Makes room in a pass for requests that have just been added, and compiles for them."""
        config = self._config
        if not requests or not config.compiles_slowly:
            return
        # This method changes the text, and backs off according to the room in a pass.
        self._follows_plan |= any(isinstance(r.config.speculation, SelfVerify) for r in requests)
        running = min(-(-len(self._loop.outputs.live) // config.replicas), config.max_sequences)
        self._expect(requests, running, running)
        self._compile_coming(requests)

    def before_step(self) -> None:
        """Puts the buckets in use that have been compiled. Within a step they do not change."""
        for chooser in self._buckets:
            if self._config.any_bucket_serves and not self._follows_plan:
                chooser.use_ready(self._compiler.ready_sizes(chooser.program))
            else:
                chooser.follow_plan()

    def after_step(self) -> None:
        if not (live := self._loop.outputs.live):
            self.rest()
        elif self._config.compiles_while_running:
            self._compile_coming(sequence.request for sequence in live)

    def rest(self) -> None:
        """Drops the compilations that have not started, since no request is left."""
        self._compiler.cancel()
        self._follows_plan = False

    def compile_all(self, requests: Sequence[ProcessedRequest]) -> None:
        """Runs every bucket that such requests can meet, and plans it. All slots must be free."""
        loop, config = self._loop, self._config
        if config.compiles_ahead:
            self._compile(self._all_jobs(requests), requests)
            wait_until_quiet()
        self._plan_all(requests)
        for request in requests:
            for hook in loop.hooks:
                hook.warm_up(request)
            for rows in _row_buckets(config, request):
                dummy_run(loop, request, rows)
        # With empty slots, these passes are all padding.
        self._runner.edit(SlotTable(config).take_edits())
        for size in reversed(_pass_buckets(config, requests)):
            self._runner.forward(size)

    def compile_first(self, request: ProcessedRequest) -> None:
        """Runs one bucket, from which any number of such requests can be served."""
        self._expect([request], 1, self._config.max_sequences)
        passes, rows = self._buckets.passes, self._buckets.rows_for(request.filters)
        del passes.coming[1:], rows.coming[1:]
        [size] = rows.coming
        self._compile_coming([request])
        self.before_step()
        dummy_run(self._loop, request, size)

    def compile_next(self, requests: Sequence[ProcessedRequest]) -> bool:
        """Starts one more of `compile_all`'s buckets. Returns False once all are ready."""
        jobs = [job for job in self._all_jobs(requests) if not self._compiler.is_ready(job)]
        if not jobs:
            self._plan_all(requests)
        elif not self._compiler.is_lowering:
            new = filter(self._compiler.is_new, jobs)
            self._compile(itertools.islice(new, 1), requests)
        return bool(jobs)

    def plan_few(self, calls: Sequence[Sequence[ProcessedRequest]]) -> None:
        """Plans only the largest and the usual bucket of each call, and compiles those."""
        config, size = self._config, self._config.buckets.size
        sizes: dict[BucketChooser, set[int]] = {chooser: set() for chooser in self._buckets}
        for requests in calls:
            running = min(sum(request.config.n for request in requests), config.max_sequences)
            step_tokens = running * max(request.step_tokens for request in requests)
            largest = step_tokens + sum(len(request.prompt) for request in requests)
            usual = step_tokens * 5 // 8  # Every block, and a quarter of them again to commit them.
            sizes[self._buckets.passes] |= {
                size(min(tokens, config.max_step_tokens)) for tokens in (largest, usual)
            }
            rows = min(running * max(map(_rows_of_a_step, requests)), config.max_logit_rows)
            sizes[self._buckets.rows_for(requests[0].filters)].add(size(rows))
        self._plan_and_compile(sizes, calls)

    def plan_wanted(self, calls: Sequence[Sequence[ProcessedRequest]]) -> None:
        """Plans only the fine buckets of the steps so far, and compiles those."""
        self._plan_and_compile({chooser: chooser.wanted for chooser in self._buckets}, calls)

    def _plan_and_compile(
        self, sizes: Mapping[BucketChooser, set[int]], calls: Sequence[Sequence[ProcessedRequest]]
    ) -> None:
        if not self._config.compiles_slowly:
            return
        for chooser, own in sizes.items():
            chooser.plan_only(own)
        if self._config.compiles_ahead:
            jobs = ([Job(c.program, size) for size in sorted(own)] for c, own in sizes.items())
            self._compile(_in_turn(*jobs), [requests[0] for requests in calls])
            wait_until_quiet()

    def _expect(self, requests: Sequence[ProcessedRequest], in_pass: int, sampling: int) -> None:
        """Plans for passes with `in_pass` such sequences, and for the logits of `sampling`."""
        config = self._config
        speculative = max(_speculative_tokens(config, request) for request in requests)
        step_tokens = max(in_pass * max(request.step_tokens for request in requests), speculative)
        prompt_tokens = sum(len(request.prompt) for request in requests) // config.replicas
        self._buckets.passes.make_room(step_tokens, prompt_tokens)
        rows = sampling * max(map(_rows_of_a_step, requests)) + speculative
        filters = any(request.filters for request in requests)
        self._buckets.rows_for(filters).expect(min(rows, config.max_logit_rows))

    def _plan_all(self, requests: Sequence[ProcessedRequest]) -> None:
        self._buckets.passes.plan_all(_pass_buckets(self._config, requests))
        for request in requests:
            self._buckets.rows_for(request.filters).plan(_row_buckets(self._config, request))
        for chooser in self._buckets:
            chooser.follow_plan()

    def _all_jobs(self, requests: Sequence[ProcessedRequest]) -> Iterator[Job]:
        """Every bucket that such requests can meet. Those that serve most work come first."""
        config = self._config
        passes, coarse = _pass_buckets(config, requests), coarse_buckets(config.step_capacity)
        passes.sort(key=lambda size: (size not in coarse, size))
        rows = [
            Job(self._buckets.rows_for(request.filters).program, size)
            for request in requests
            for size in _row_buckets(config, request)
        ]
        rows = sorted(dict.fromkeys(rows), key=lambda job: -job.size)
        return _in_turn([Job("forward", size) for size in passes], rows)

    def _compile_coming(self, requests: Iterable[ProcessedRequest]) -> None:
        passes, rows, filtered = self._buckets
        jobs = [[Job(c.program, size) for size in c.coming] for c in (passes, filtered, rows)]
        passes.coming, rows.coming, filtered.coming = [], [], []
        if not self._config.compiles_ahead:
            return
        if new := [*filter(self._compiler.is_new, _in_turn(*jobs))]:
            # Requests of one kind differ only in small programs, so one stands for them all.
            some = itertools.islice(requests, self._config.num_slots)
            by_kind = {request.filters: request for request in some}
            self._compile(new, [*by_kind.values()])
            # Loading a program while another thread launches collectives can deadlock CUDA.
            if not self._config.compiles_while_running:
                wait_until_quiet()

    def _compile(self, jobs: Iterable[Job], requests: Sequence[ProcessedRequest]) -> None:
        """Starts the new ones of these jobs. Rows of logits are compiled for `requests`."""
        for job in filter(self._compiler.is_new, jobs):
            if job.program == "forward":
                self._runner.compile_forward(job.size)
            elif own := [
                request
                for request in requests
                if self._buckets.rows_for(request.filters).program == job.program
            ]:
                work = dry_run(self._runner, own, job.size)
                self._compiler.compile(job, work)


def _in_turn(*lists: list[Job]) -> Iterator[Job]:
    """The first job of each list, then the second of each, and so on."""
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))


def _rows_of_a_step(request: ProcessedRequest) -> int:
    return request.block_length + request.required_speculative * request.cache_mode.self_draft


def _speculative_tokens(config: ResolvedConfig, request: ProcessedRequest) -> int:
    """The optional speculative tokens of a pass."""
    optional = request.config.speculation and not request.cache_mode.self_draft
    return config.speculation_tokens if optional else 0


def _row_buckets(config: ResolvedConfig, request: ProcessedRequest) -> list[int]:
    rows = config.max_sequences * (request.sampler.traced.width + request.required_speculative)
    rows += _speculative_tokens(config, request)
    return config.buckets.up_to(min(rows, config.max_logit_rows))


def _pass_buckets(config: ResolvedConfig, requests: Sequence[ProcessedRequest]) -> list[int]:
    return config.buckets.up_to(max(_largest_pass(config, request) for request in requests))


def _largest_pass(config: ResolvedConfig, request: ProcessedRequest) -> int:
    """The most tokens of any pass. A window that cannot be split may exceed `max_step_tokens`."""
    canvas = (config.max_length + 2 * request.block_length) * (1 + request.guided)
    canvas += request.required_speculative
    window = request.step_tokens if request.cache_mode.exact else canvas
    everything = config.max_sequences * canvas + _speculative_tokens(config, request)
    most = min(everything, max(config.max_step_tokens, window))
    return min(most, max(config.max_step_tokens, config.longest_span))
