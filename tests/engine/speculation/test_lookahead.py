import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jetjax
from jetjax import samplers
from jetjax.engine.speculation.guessing import choose_branches
from jetjax.runtime.compilations import watch_compilations
from jetjax.speculation import Lookahead
from tests.engine.golden_cases import CASES, assert_matches, config_of, prompt_of
from tests.helpers import (
    EOS,
    MASK,
    assert_idle,
    assert_same,
    config,
    golden_model,
    ids,
    preempt,
    running_sequences,
    small_engine,
)


def looking(cfg, **settings):
    return dataclasses.replace(cfg, speculation=Lookahead(**settings))


def passes(completions):
    return sum(completion.forward_passes for completion in completions)


def assert_matches_in_fewer_passes(completions, cases):
    for completion, case in zip(completions, cases, strict=True):
        assert completion.forward_passes <= case["num_steps"]
        assert_matches(dataclasses.replace(completion, forward_passes=case["num_steps"]), case)
    assert passes(completions) < sum(case["num_steps"] for case in cases)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdar", "sdar_moe"])
def test_every_golden_case_alone(family):
    engine, cases = small_engine(golden_model(family)), CASES[family]
    got = [engine.generate([prompt_of(case)], looking(config_of(case)))[0] for case in cases]
    assert_matches_in_fewer_passes(got, cases)
    assert_same(got, engine.generate([*map(prompt_of, cases)], [*map(config_of, cases)]))
    acceptance = engine.stats.acceptance["Lookahead"]
    assert acceptance.accepted == sum(case["num_steps"] for case in cases) - passes(got)
    assert 0 < acceptance.rate < 1


@pytest.mark.slow
def test_golden_cases_in_a_cramped_batch_that_is_preempted_again_and_again(sdar):
    cases, done, hit = CASES["sdar"], {}, set()
    engine = small_engine(sdar, num_pages=20)
    for case in cases:
        engine.submit(prompt_of(case), looking(config_of(case)))
    while engine.has_work:
        done |= {u.prompt_index: u.completion for u in engine.step() if u.completion}
        for sequence, (start, step, *_) in running_sequences(engine):
            if (start + step) % 5 == 0 and (sequence, start, step) not in hit:
                hit.add((sequence, start, step))
                preempt(engine, sequence)
    assert_matches_in_fewer_passes([done[index] for index in range(len(cases))], cases)
    assert_idle(engine)


def predictable(**settings):
    """Settings under which the golden model has few tokens to choose from, so guesses are right."""
    return config(**{"max_tokens": 40, "allowed_token_ids": [40, 41, 42, 43], **settings})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"frequency_penalty": 0.5},
        {"denoising_steps": 2},
        {"stop_token_ids": 43, "min_tokens": 18},
    ],
)
def test_a_pass_that_ends_a_block_takes_the_first_step_of_the_next(sdar, settings):
    engine, cfg, prompts = small_engine(sdar), predictable(**settings), [ids(8), ids(10)]
    got, expected = engine.generate(prompts, looking(cfg)), engine.generate(prompts, cfg)
    assert_same(got, expected)
    for one, other in zip(got, expected, strict=True):
        assert (one.cut_token_ids, one.block_steps) == (other.cut_token_ids, other.block_steps)
    # Guesses within a block would leave two passes for each.
    assert passes(got) < 2 * sum(len(each.block_steps) for each in got)
    assert_idle(engine)


def test_a_stream_shows_the_steps_on_both_sides_of_a_blocks_end(sdar):
    engine, cfg = small_engine(sdar), predictable()
    text = engine.generate([ids(8)], cfg)[0].text
    cfg = dataclasses.replace(cfg, stop=text[24:30])
    got, expected = (
        [*engine.stream([ids(8)], each, every_step=True)] for each in (looking(cfg), cfg)
    )
    assert [(u.text, u.steps, u.block) for u in got] == [
        (u.text, u.steps, u.block) for u in expected
    ]
    done = got[-1].completion
    assert (done.finish_reason, done.cut_steps) == ("stop", expected[-1].completion.cut_steps)
    assert done.forward_passes < 2 * len(done.block_steps)


@pytest.mark.parametrize(("requests", "tokens"), [(1, 64), (4, 128)])
def test_branches_and_finished_blocks_stay_within_a_cheap_pass(sdar, requests, tokens):
    engine, sizes = small_engine(sdar, max_step_tokens=512), []
    for seed in range(requests):
        engine.submit(ids(4, seed), looking(config(max_tokens=40, temperature=2)))
    while engine.has_work:
        before = engine.stats.forward_tokens
        engine.step()
        sizes.append(engine.stats.forward_tokens - before)
    assert max(sizes) == tokens
    assert [Lookahead().branches_for(length) for length in (4, 16, 32, 128)] == [15, 7, 3, 0]


def test_the_states_that_most_rollouts_reach_become_branches():
    rollouts = 3 * [[[1, -1, -1], [1, 2, -1], [1, 2, 3]]] + [
        [[-1, 2, -1], [1, 2, 3], [1, 2, 3]],
        [[-1, 2, -1], [4, 2, -1], [4, 2, 3]],
    ]
    paths, steps = jnp.int32(rollouts).swapaxes(0, 1), jnp.int32([1, 2, 3])
    choose = jax.jit(choose_branches, static_argnums=3)
    tokens, own_steps, count = choose(paths, steps, jnp.ones((3, 5), bool), 7)
    unfinished = [[1, -1, -1], [1, 2, -1], [-1, 2, -1], [4, 2, -1]]
    assert tokens[:6].tolist() == [*unfinished[:3], [1, 2, 3], [-1, -1, -1], unfinished[3]]
    # The last finished state has no room for the next block.
    assert (own_steps[:6].tolist(), count) == ([1, 2, 1, 3, 0, 2], 6)
    tokens, _, count = choose(paths, steps, (paths < 0).any(axis=2), 7)
    assert tokens[:count].tolist() == unfinished


def loudest_logit(block):
    """Reads the logits, and chooses a token of its own."""
    second = jnp.argsort(block.logits)[:, -2]
    return samplers.highest(block, block.logits.max(axis=1), block.quota), second


def coin_flip(block):
    return jax.random.bernoulli(block.key, 0.3, block.masked.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [
        coin_flip,
        "low_confidence_static",
        loudest_logit,
    ],
)
def test_sampled_output_is_the_same_with_any_sampler_and_any_neighbours(sdar, sampler):
    prompts = [ids(9), [MASK, EOS, 3], ids(20), ids(6)]
    settings = [
        {"temperature": 2.0, "top_k": 30, "top_p": 0.95},
        {"repetition_penalty": 1.8, "min_tokens": 14, "stop_token_ids": range(0, 400, 3)},
        {"denoising_steps": 5},
        {"temperature": 0},
    ]
    plain = [
        config(max_tokens=30, block_length=8, sampler=sampler, seed=seed, **own)
        for seed, own in enumerate(settings)
    ]
    engine = small_engine(sdar)
    expected = engine.generate(prompts, plain)
    got = engine.generate(prompts, [*map(looking, plain[:3]), plain[3]])
    assert_same(got, expected)
    assert got[3].forward_passes == expected[3].forward_passes
    assert passes(got) < passes(expected)


@pytest.mark.parametrize("cache", ["var", "block"])
@pytest.mark.slow
def test_llada_in_the_modes_where_a_block_sees_nothing_after_it(cache):
    engine, prompts = small_engine(golden_model("llada")), [ids(9), ids(14)]
    cfg = config(max_tokens=24, block_length=8, cache=cache, sampler=coin_flip)
    got, expected = engine.generate(prompts, looking(cfg)), engine.generate(prompts, cfg)
    assert_same(got, expected)
    assert passes(got) < passes(expected)


@pytest.mark.slow
def test_a_stream_still_shows_every_step(sdar):
    engine, cfg = small_engine(sdar), config(block_length=8, sampler="low_confidence_static")
    got, expected = (
        [(u.token_ids, u.block) for u in engine.stream([ids(9)], each, every_step=True)]
        for each in (looking(cfg), cfg)
    )
    assert got == expected
    assert engine.stats.acceptance["Lookahead"].accepted


@pytest.mark.slow
def test_a_sampler_is_never_shown_a_finished_block_or_a_step_too_many(sdar):
    shown = []

    def spy(block):
        jax.debug.callback(lambda *facts: shown.append(facts), block.masked.any(), block.step)
        return coin_flip(block)

    small_engine(sdar).generate([ids(9)] * 3, looking(config(sampler=spy)))
    jax.effects_barrier()
    assert shown
    assert all(any_mask and step < 4 for any_mask, step in shown)


@pytest.mark.slow
def test_it_halves_the_passes_of_the_demo_model(demo):
    cfg = config(max_tokens=64, ignore_eos=False, temperature=0, block_length=16)
    cfg, prompts = dataclasses.replace(cfg, sampler="low_confidence_static"), jetjax.demo.quiz(16)
    engine = small_engine(demo, max_sequences=1)
    got, expected = (engine.generate(prompts.prompts, each) for each in (looking(cfg), cfg))
    assert [c.token_ids for c in got] == [c.token_ids for c in expected]
    assert passes(got) <= passes(expected) / 2


@pytest.mark.slow
def test_a_tiny_model_has_one_program_for_up_to_eight_requests(sdar):
    engine, cfg = small_engine(sdar), looking(config())
    engine.generate([ids(4)], cfg)
    engine.generate([ids(4)], config())  # A request that backs off takes plain steps.
    with watch_compilations() as compiled:
        for count, steps in ((2, 4), (3, 3), (8, 4)):
            before = engine.stats.acceptance["Lookahead"].proposed
            own = dataclasses.replace(cfg, denoising_steps=steps)
            engine.generate([ids(4, seed) for seed in range(count)], own)
            assert engine.stats.acceptance["Lookahead"].proposed > before
    assert compiled.count == 0


@pytest.mark.slow
def test_it_backs_off_in_a_large_batch_and_comes_back_in_a_small_one(sdar):
    engine = small_engine(sdar, speculation_tokens=64)
    cfg = looking(config(sampler="sequential", temperature=50))
    assert passes(engine.generate([ids(8)] * 8, cfg)) == 8 * 12
    assert engine.stats.acceptance["Lookahead"].proposed == 0
    assert passes(engine.generate([ids(8)], cfg)) < 12


@pytest.mark.slow
def test_it_backs_off_when_its_guesses_keep_failing(sdar):
    def unforeseeable(block):
        noise = (block.entropy.sum() * 1e4).astype(jnp.int32) % 400
        return samplers.Sequential()(block), jnp.full_like(block.tokens, noise)

    engine = small_engine(sdar)
    engine.generate(
        [ids(8)], looking(config(max_tokens=160, block_length=8, sampler=unforeseeable))
    )
    assert 4 <= engine.stats.acceptance["Lookahead"].passes < 20
