"""The plan of buckets, serving from those that are ready, and `warm_up`."""

import asyncio
import dataclasses
from concurrent.futures import Future

import jax
import pytest

import jetjax
from jetjax.bench.workloads import SDAR_4B, SDAR_30B
from jetjax.engine import async_engine, buckets, sizing
from jetjax.engine.buckets import BucketChooser, PassBuckets
from jetjax.engine.sizing import Demand
from jetjax.model.weights import count_weights, idle_weights
from jetjax.runtime import background
from jetjax.runtime.background import BackgroundCompiler, Job, wait_until_quiet
from jetjax.runtime.buckets import Buckets
from jetjax.runtime.compilations import watch_compilations
from jetjax.speculation import NGram
from tests.helpers import (
    GOLDEN,
    assert_same,
    config,
    cpu_mesh,
    golden_model,
    ids,
    internals,
    record_programs,
    small_engine,
)

FINE = Buckets(16, free_tokens=128, tiny_model=False)
slow = pytest.mark.slow


def act_as_a_gpu(monkeypatch, **changes):
    """Engines have a GPU's buckets. A finer one is compiled and planned after little padding."""

    def resolve(*arguments):
        slow = {"compiles_slowly": True, "pass_overhead": 128, "buckets": FINE}
        return dataclasses.replace(sizing.resolve(*arguments), **slow | changes)

    monkeypatch.setattr("jetjax.engine.engine.resolve", resolve)
    monkeypatch.setattr(buckets, "WASTE_TO_COMPILE", 1000)
    monkeypatch.setattr(buckets, "WASTE_TO_PLAN", 2000)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    act_as_a_gpu(monkeypatch)


class HeldCompiler(BackgroundCompiler):
    """Compiles nothing. A job stays unfinished until the test or a waiting step finishes it."""

    def __init__(self):
        super().__init__(jax.devices()[0])
        self.started, self.awaited = [], []

    def compile(self, key, work):
        self.started.append(key)
        self._jobs[key] = Future()

    def finish(self, *keys):
        for key in keys:
            self._jobs[key].set_result([])

    def wait_for(self, key):
        if not self.is_ready(key):
            self.awaited.append(key)
        super().wait_for(key)


@pytest.fixture
def held(monkeypatch):
    """The compiler of engines that act as if their kernels were batch invariant."""
    compiler = HeldCompiler()
    act_as_a_gpu(monkeypatch, batch_invariant=True)
    monkeypatch.setattr("jetjax.engine.model_runner.compiler_for", lambda *_: compiler)
    return compiler


def sizes_of(jobs, program="forward"):
    return [job.size for job in jobs if job.program == program]


def sizes_for(sdar, shape):
    model = jetjax.ModelConfig.from_dict(shape)
    active = count_weights(model) - idle_weights(model, 1)
    return PassBuckets(
        dataclasses.replace(
            sizing.resolve(sdar, jetjax.EngineConfig(max_step_tokens=8192), None),
            bucket_for_one_sequence=False,
            buckets=FINE,
            compiles_slowly=True,
            pass_overhead=128 * count_weights(model) // active,
            speculation_tokens=256,
        )
    )


@pytest.mark.usefixtures("as_on_a_gpu")
def test_padding_has_a_finer_bucket_compiled_and_then_planned():
    sizes = BucketChooser("sample", FINE, [128, 1024])
    assert [sizes.fit(600) for _ in range(9)] == [1024] * 9
    seen = [(sizes.choose(600), list(sizes.coming)) for _ in range(7)]
    assert seen == [(1024, [])] * 2 + [(1024, [640])] * 3 + [(640, [640])] * 2
    assert [sizes.fit(count) for count in (1, 129, 641, 1025)] == [128, 640, 1024, 1536]
    assert BucketChooser("sample", FINE, []).choose(20) == 64


def test_a_ready_bucket_serves_in_place_of_a_planned_one():
    sizes = BucketChooser("sample", FINE, [128, 384, 512])
    sizes.expect(300)
    for compiled, expected in ([], [384, 384, 512]), ([64], [64, 384, 512]), ([512], [512] * 3):
        sizes.use_ready(compiled)
        assert [sizes.fit(count) for count in (4, 300, 400)] == expected
    sizes.follow_plan()
    assert sizes.fit(4) == 128


def test_a_pass_speculates_only_in_a_ready_bucket_that_has_room_for_branches(sdar):
    sizes = sizes_for(sdar, SDAR_4B)
    for compiled, limits in ([1536], (1536, 0)), ([128, 1536], (1536, 128)), ([384], (384, 256)):
        sizes.use_ready(compiled)
        assert (sizes.limit, sizes.speculation_limit) == limits


@pytest.mark.parametrize(
    ("shape", "step_tokens", "prompt_tokens", "coming"),
    [
        (SDAR_4B, 8, 16_000, [128]),
        (SDAR_4B, 256 * 8, 40_000, [1536, 3072, 768, 384, 128]),
        (SDAR_4B, 128 * 64, 13_000, [3072, 1536, 768, 384, 128]),
        (SDAR_4B, 8, 10**8, [128, 384, 768, 1536, 3072, 6144, 8192]),
        (SDAR_30B, 64 * 64, 0, [3072, 6144, 8192, 1536, 768, 384, 128]),
    ],
)
def test_passes_grow_only_with_the_work(sdar, shape, step_tokens, prompt_tokens, coming):
    sizes = sizes_for(sdar, shape)
    sizes.make_room(step_tokens, prompt_tokens)
    assert (sizes.limit, sizes.coming) == (max(coming), coming)


def passes_of_steps(engine, calls, count):
    """Takes some steps, and returns the sizes of the passes that they launched."""
    calls.clear()
    updates = [update for _ in range(count) for update in engine.step()]
    done = [update.completion for update in updates if update.completion]
    return {call.args[-2] for call in calls if call.name == "forward"}, done


def test_an_engine_waits_for_one_bucket_and_takes_the_others_as_they_come(
    sdar, request, monkeypatch
):
    cfg, prompts = config(max_tokens=24, block_length=32, denoising_steps=16), [ids(400), ids(9)]
    with small_engine(sdar, max_step_tokens=384) as engine:
        expected = engine.generate(prompts, [cfg] * 2)
    held, calls = request.getfixturevalue("held"), record_programs(monkeypatch)
    with small_engine(sdar, max_step_tokens=384) as engine:
        for prompt in prompts:
            engine.submit(prompt, cfg)
        assert sizes_of(held.started) == [128, 384]
        assert passes_of_steps(engine, calls, 1)[0] == {128}  # The long prompt is cut.
        held.finish(Job("forward", 384))
        assert 384 in passes_of_steps(engine, calls, 1)[0]
        done = passes_of_steps(engine, calls, 60)[1]
    assert sizes_of(held.awaited) == [128]
    assert_same(sorted(done, key=lambda each: each.prompt_index), expected)


def test_a_finer_bucket_is_used_once_it_is_ready_and_never_awaited(sdar, held, monkeypatch):
    calls = record_programs(monkeypatch)
    with small_engine(sdar) as engine:
        engine.submit(ids(9), config(max_tokens=64))
        assert passes_of_steps(engine, calls, 30)[0] == {128}
        held.finish(Job("forward", 16))
        passes_of_steps(engine, calls, 1)
        assert passes_of_steps(engine, calls, 3)[0] == {16}
    assert sizes_of(held.awaited) == [128]


@pytest.mark.parametrize("case", ["not invariant", "self_verify"])
def test_where_a_bucket_can_change_a_result_the_plan_is_followed(sdar, held, monkeypatch, case):
    act_as_a_gpu(monkeypatch, batch_invariant=case == "self_verify")
    with small_engine(sdar, max_step_tokens=384, speculation_tokens=24) as engine:
        held.wait_for(Job("forward", 384))  # Another engine has compiled it.
        engine.submit(ids(9), config(speculation=case if case == "self_verify" else None))
        launched = []
        monkeypatch.setattr(internals(engine).runner, "forward", launched.append)
        monkeypatch.setattr(internals(engine).loop, "_resolve_batch", lambda: None)
        engine.step()
    assert launched == [128]


def test_a_compilation_that_is_dropped_can_be_asked_for_again(sdar, held):
    with small_engine(sdar, max_step_tokens=384) as engine:
        for _ in range(2):
            engine.abort(engine.submit(ids(9), config(block_length=64, n=2)))
            engine.generate([ids(9)], config(max_tokens=1))
    assert sizes_of(held.started).count(384) == 2


def test_known_calls_get_their_own_buckets_and_no_others(sdar, held, monkeypatch):
    monkeypatch.setattr(
        "jetjax.engine.warm_up.wait_until_quiet", lambda: held.finish(*list(held._jobs))
    )
    calls = record_programs(monkeypatch)
    with small_engine(sdar, max_step_tokens=384) as engine:
        engine.warm_up_for([engine.process_requests([ids(110)], config())])
        started = list(held.started)
        engine.submit(ids(110, seed=1), config())
        assert passes_of_steps(engine, calls, 12)[0] == {128, 16}
    assert held.started == started
    assert (sizes_of(started), sizes_of(started, "sample"), held.awaited) == ([16, 128], [16], [])


def test_a_failed_compilation_is_left_to_the_step_that_needs_it():
    compiler, job = BackgroundCompiler(jax.devices()[0]), Job("forward", 16)
    compiler.compile(job, lambda: [background.start_compiling(1 / 0)])
    wait_until_quiet()
    assert compiler.ready_sizes("forward") == [16]
    assert not compiler.is_new(job)


def test_a_warm_up_in_the_background_serves_from_one_bucket_and_compiles_when_idle(
    sdar, held, monkeypatch
):
    monkeypatch.setattr(async_engine, "_IDLE_SECONDS", 0.001)
    limits = {"page_size": 16, "num_pages": 32, "max_sequences": 8, "max_step_tokens": 128}

    async def main():
        async with jetjax.AsyncEngine(sdar, jetjax.EngineConfig(**limits)) as engine:
            await engine.warm_up([config(), config(top_p=0.9)], background=True)
            assert held.awaited == [Job("forward", 128), Job("sample", 128)]
            assert engine.stats.forward_passes == 0
            await engine.generate([ids(9)] * 3, config(max_tokens=4))
            assert len(held.awaited) == 2
            async with asyncio.timeout(60):
                while internals(engine).buckets.filtered_rows.fit(1) > 16:
                    await asyncio.sleep(0.001)
                    unfinished = [key for key, job in list(held._jobs.items()) if not job.done()]
                    assert len(unfinished) <= 1
                    if unfinished:
                        held.finish(*unfinished)

    asyncio.run(main())
    assert held.ready_sizes("forward") == [16, 64, 128]
    assert held.ready_sizes("filter") == [16, 64]


@slow
def test_nothing_compiles_in_the_background_while_a_mesh_runs(as_on_a_gpu):
    params = jetjax.load(GOLDEN / "sdar", mesh=cpu_mesh(tensor=2), rms_norm_eps=1.2e-6)
    with small_engine(params, max_step_tokens=600) as engine:
        with watch_compilations() as ahead:
            engine.submit(ids(9), config(max_tokens=8))
        with watch_compilations() as later:
            wait_until_quiet()
    assert ahead.count >= 3
    assert later.count == 0


def test_generates_engine_has_few_shapes_where_compiling_is_slow(sdar, monkeypatch):
    demands = [Demand(), Demand(32, 4096, 128), Demand(64, 8192, 256), Demand(32, 65_536, 2048)]
    assert [demand.coarse(sdar) for demand in demands] == demands
    monkeypatch.setattr(sizing, "SLOW_TO_COMPILE", {jax.default_backend()})
    slots = 64 if jax.default_backend() == "cpu" else 256
    coarse = [Demand(), *[(slots, 32_768, 256)] * 2, (slots, 65_536, 4096)]
    assert [demand.coarse(sdar) for demand in demands] == coarse


@slow
def test_a_long_prompt_is_cut_to_the_first_bucket_and_a_finer_one_follows(
    sdar, request, monkeypatch
):
    call = ([ids(200)], config(max_tokens=40, top_p=0.9))
    expected = small_engine(sdar).generate(*call)
    request.getfixturevalue("as_on_a_gpu")
    calls = record_programs(monkeypatch)
    assert_same(small_engine(sdar, max_step_tokens=512).generate(*call), expected)
    passes = [call.args[-2] for call in calls if call.name == "forward"]
    # The prompt's two passes leave no padding worth counting. Then each has 112 tokens of it.
    assert passes == [128] * 19 + [16] * (len(passes) - 19)
    rows = [len(call.args[0]) for call in calls if call.name.endswith("threshold")]
    assert rows == [512] * 4 + [16] * (len(rows) - 4)


@pytest.mark.parametrize(
    "ways", [{}, *(pytest.param({way: 2}, marks=slow) for way in ("tensor", "data"))]
)
def test_programs_that_were_compiled_ahead_are_not_compiled_again(as_on_a_gpu, ways):
    mesh = cpu_mesh(**ways) if ways else None
    params = jetjax.load(GOLDEN / "sdar", dtype="float32", mesh=mesh, rms_norm_eps=1.1e-6)
    compiled = []

    def record(event, _, fun_name="", **__):
        if event.endswith("/backend_compile_duration"):
            compiled.append(fun_name)

    with small_engine(params, max_step_tokens=600) as engine:
        engine.submit(ids(9), config(max_tokens=3, top_p=0.9))  # Too short for a finer bucket.
        wait_until_quiet()
        jax.monitoring.register_event_duration_secs_listener(record)
        while engine.has_work:
            engine.step()
        jax.monitoring.unregister_event_duration_listener(record)
    assert compiled == []


def with_logits(block):
    return block.logits.max(axis=1) > 3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sdar", {"top_k": 5}),
        ("sdar", {"sampler": with_logits, "repetition_penalty": 1.2, "top_logprobs": 2}),
        ("sdar", {"speculation": "self_verify", "top_p": 0.9}),
        ("sdar", {"sampler": "token_editing", "cfg_scale": 1.0, "block_length": 8}),
        ("causal", {"speculation": NGram(min_n=1), "temperature": 0.0}),
        ("demo", {"grammar": jetjax.Grammar.regex("[a-z ]+"), "speculation": "lookahead"}),
        ("llada", {"cache": "dual", "block_length": 8}),
    ],
)
@slow
def test_after_warm_up_nothing_compiles_and_no_result_has_changed(
    as_on_a_gpu, request, family, settings
):
    params = golden_model(family) if family == "llada" else request.getfixturevalue(family)
    cfg = config(max_tokens=16, **settings)
    prompts = [[5, 6, 7] * count for count in (1, 30, 2, 3, 45, 4, 9, 5, 1)]
    with small_engine(
        params, page_size=8, num_pages=61, max_length=160, speculation_tokens=24
    ) as engine:
        engine.submit(prompts[1], cfg)
        for _ in range(3):
            engine.step()
        before = engine.stats.forward_passes
        engine.warm_up(cfg)
        assert engine.stats.forward_passes == before
        wait_until_quiet()
        with watch_compilations() as compiled:
            updates = []
            while engine.has_work:
                updates += engine.step()
            results = [engine.generate(prompts[:count], [cfg] * count) for count in (1, 2, 3, 5, 9)]
        assert compiled.count == 0
        assert internals(engine).buckets.passes.fit(5) == 16
        assert_same([dataclasses.replace(updates[-1].completion, prompt_index=1)], results[-1][1:2])


def test_warm_up_refuses_what_generate_would(sdar):
    with small_engine(sdar) as engine:
        with pytest.raises(ValueError, match="must be a GenerationConfig"):
            engine.warm_up("greedy")
        engine.sleep()
        with pytest.raises(ValueError, match="asleep"):
            engine.warm_up()


def test_generate_and_stream_take_an_engine_config(sdar):
    limits = jetjax.EngineConfig(max_length=12, page_size=16, num_pages=32)
    [cut] = jetjax.generate(sdar, [ids(8)], config(max_tokens=20), engine_config=limits)
    *_, last = jetjax.stream(sdar, [ids(8)], config(max_tokens=20), engine_config=limits)
    [whole] = jetjax.generate(sdar, [ids(8)], config(max_tokens=20))
    assert len(whole.token_ids) == 20
    assert cut.token_ids == last.completion.token_ids == whole.token_ids[:4]
    with pytest.raises(ValueError, match="engine_config must be an EngineConfig"):
        jetjax.stream(sdar, [ids(8)], engine_config={"max_length": 12})
