"""Samplers that remember and change their minds, each against its method's description."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from scipy.special import softmax

import jetjax
from jetjax import samplers
from jetjax.compilations import watch_compilations
from jetjax.decoding import noise
from jetjax.samplers import Decision
from tests.engine.scenarios import assert_survives_ctrl_c, completions_of, drain
from tests.helpers import (
    GOLDEN,
    assert_idle,
    assert_same,
    config,
    cpu_mesh,
    golden_model,
    ids,
    small_engine,
)
from tests.plain_loop import assert_matches, assert_replays, by_confidence, decode, most_confident

EDITING = samplers.TokenEditing(0.6, 0.2, max_post_steps=3)
KLASS = samplers.Klass(0.1, 2.0, history=1)


def token_editing(view, memory):
    sure = np.flatnonzero(view.masked & (view.confidence > 0.6))
    edits = np.flatnonzero(view.editable & (view.top != view.current) & (view.confidence > 0.2))
    post = not view.masked.any()
    memory["post"] = memory.get("post", 0) + post
    fills = sure if len(sure) else most_confident(view, 1)
    return {"write": [*fills, *edits], "done": post and (not len(edits) or memory["post"] == 3)}


def remasking(view, _):
    stream = np.uint32(divmod(noise.stream_for_sample(0, 0), 2**32))
    key = noise.sampler_keys(tuple(stream), jnp.int32(view.start), jnp.int32(view.step))
    chance = np.asarray(jax.random.uniform(jax.random.wrap_key_data(key), (4,)))
    alpha_t, alpha_s = view.step / 8, (view.step + 1) / 8
    sigma = min(0.4, (1 - alpha_s) / alpha_t) if alpha_t else 0.4
    unmask = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
    write, reopen = view.masked & (chance < unmask), view.editable & (chance < sigma)
    return {"write": np.flatnonzero(write), "reopen": np.flatnonzero(reopen), "done": False}


def klass(view, memory):
    stable = np.zeros(4, bool)
    if "before" in memory:
        stable = (np.exp(view.logp) * (view.logp - memory["before"])).sum(axis=1) < 2.0
    memory["before"] = view.logp
    ready = np.flatnonzero(view.masked & stable & (view.confidence > 0.1))
    return {"write": ready if len(ready) else most_confident(view)}


def credit(view, memory):
    memory["credit"] = table = 0.8 * memory.get("credit", np.zeros_like(view.logits))
    table[np.arange(4), view.top] += view.masked * view.confidence**0.2
    boosted = softmax(view.logits + 3 * np.log(1 + table), axis=1)
    view.confidence = boosted.max(axis=1)
    sure = np.flatnonzero(view.masked & (view.confidence >= 0.9))
    return {"write": [*sure, *most_confident(view, 1)], "tokens": boosted.argmax(axis=1)}


@struct.dataclass
class Settled:
    def init(self, block):
        return jnp.full_like(block.top_token, -1)

    def __call__(self, block):
        return Decision(reveal=block.top_token == block.state, state=block.top_token)


def settled(view, memory):
    same, memory["top"] = view.top == memory.get("top", -1), view.top
    return {"write": np.flatnonzero(view.masked & same)}


@struct.dataclass
class Doubting:
    revises = True
    extra_steps = 4

    def __call__(self, block):
        doubted = block.editable & (block.current_probability < 0.1)
        return Decision(reveal=samplers.Sequential()(block), remask=doubted)


def doubting(view, _):
    doubted = view.editable & (np.exp(view.logp[np.arange(4), view.current]) < 0.1)
    return {"write": np.flatnonzero(view.masked)[: view.quota], "reopen": np.flatnonzero(doubted)}


METHODS = {
    "token_editing": (EDITING, token_editing, 4, 3),
    "remasking": (samplers.Remasking(0.4), remasking, 8, 0),
    "klass": (KLASS, klass, 4, 0),
    "credit": (samplers.Credit(alpha=3), credit, 4, 0),
    "settled": (Settled(), settled, 4, 0),
    "doubting": (Doubting(), doubting, 4, 4),
}


def greedy(name, **settings):
    sampler, _, steps, _ = METHODS[name]
    return config(sampler=sampler, denoising_steps=steps, temperature=0, block_length=4, **settings)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("sdar", name) for name in METHODS),
        *(pytest.param("llada", name, marks=pytest.mark.slow) for name in METHODS),
    ],
)
def test_each_method_follows_its_description(family, name):
    params, (sampler, rule, steps, extra) = golden_model(family), METHODS[name]
    [got] = small_engine(params).generate([ids(6)], greedy(name))
    assert_matches(got, decode(params, ids(6), [None] * 12, 4, steps, rule, extra))
    assert got.steps != decode(params, ids(6), [None] * 12, 4, steps).steps[:12]
    assert bool(got.edits) == getattr(sampler, "revises", False)


def test_stop_tokens_come_last_in_their_block(sdar):
    plain = decode(sdar, ids(8), [None] * 4, 4, 4)
    stop = plain.tokens[plain.steps.index(1)]

    def end_last(view, memory):
        if (others := view.masked & (view.top != stop)).any():
            view.masked = others
        return by_confidence(view, memory)

    sampler = samplers.EndLast("low_confidence_static")
    cfg = config(sampler=sampler, temperature=0, max_tokens=4, stop_token_ids=[*range(9), stop])
    [got] = small_engine(sdar).generate([ids(8)], cfg)
    assert_matches(got, decode(sdar, ids(8), [None] * 4, 4, 4, end_last))
    assert got.steps + got.cut_steps != plain.steps


def mixed_batch():
    names = ["token_editing", "settled", "klass", "doubting", "token_editing"]
    configs = [dataclasses.replace(greedy(name), temperature=1.0) for name in names]
    return [ids(length) for length in (5, 12, 14, 9, 15, 7)], [*configs, config()]


@pytest.mark.slow
def test_a_mixed_batch_preemption_and_replay_change_nothing(sdar):
    (prompts, configs), engine = mixed_batch(), small_engine(sdar)
    alone = [engine.generate([p], [c])[0] for p, c in zip(prompts, configs, strict=True)]
    tight = small_engine(sdar, page_size=4, num_pages=16)
    for each in (engine, tight):
        assert_same(got := each.generate(prompts, configs), alone)
        for name in ("block_steps", "forward_passes"):
            assert [getattr(c, name) for c in got] == [getattr(c, name) for c in alone]
        assert [len(c.edits) for c in got] == [len(c.edits) for c in alone]
        assert_idle(each)
    assert tight.stats.preemptions > 2
    assert_replays(sdar, alone)

    def shown(engine):
        updates = engine.stream(prompts, configs, every_step=True)
        return sorted(((u.prompt_index, u.block, u.token_ids) for u in updates), key=lambda u: u[0])

    assert shown(tight) == shown(engine)


@pytest.mark.slow
def test_a_mesh_changes_nothing(sdar):
    spread = jetjax.load(GOLDEN / "sdar", dtype="float32", mesh=cpu_mesh(data=2, tensor=2))
    batch = mixed_batch()
    assert_same(small_engine(spread).generate(*batch), small_engine(sdar).generate(*batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "caches"),
    [("llada", ("none", "prefix", "dual", "var", "block")), ("dream", ("none", "prefix", "dual"))],
)
def test_revising_in_each_cache_mode(family, caches):
    params = golden_model(family)
    configs = [greedy(name, cache=c) for c in caches for name in ("token_editing", "doubting")]
    got = small_engine(params).generate([ids(6)] * len(configs), configs)
    tight = small_engine(params, page_size=4, num_pages=12)
    assert_same(tight.generate([ids(6)] * len(configs), configs), got)
    assert {completion.config.cache for completion in got if completion.edits} == set(caches)
    assert_replays(params, got)


@pytest.mark.slow
def test_ctrl_c_at_any_line(sdar):
    assert_survives_ctrl_c(small_engine(sdar), ids(6), greedy("token_editing", max_tokens=5))


def test_a_stream_shows_each_state_and_no_token_before_its_block_ends(sdar):
    updates = list(small_engine(sdar).stream([ids(8)], greedy("token_editing"), every_step=True))
    expected = decode(sdar, ids(8), [None] * 12, 4, 4, token_editing, 3)
    states = [np.where(v.masked, None, v.current).tolist() for v in expected.views if v.step]
    assert [update.block for update in updates if update.block] == states
    assert [token for update in updates for token in update.token_ids] == expected.tokens
    html = jetjax.show(completion := updates[-1].completion).html
    assert f"in place of token {completion.edits[0].token_id}" in html


def test_combinators_pass_on_state_revisions_and_extra_steps(sdar):
    engine = small_engine(sdar)
    inner = samplers.EndLast(samplers.SequentialFirst(EDITING, tokens=0))
    wrapped = dataclasses.replace(greedy("token_editing"), sampler=samplers.EpsilonRandom(inner, 0))
    got, expected = engine.generate([ids(6)] * 2, [wrapped, greedy("token_editing")])
    assert_same([got], [expected])
    assert got.edits == expected.edits


def test_a_logit_temperature_comes_first_and_replays(sdar):
    class Cooling:
        def logit_temperature(self, step, num_steps):
            return 2.0 - step / num_steps

        def __call__(self, block):
            return samplers.LowConfidenceStatic()(block)

    def adjust(logits, _, step):
        return logits / (2 - step / 4) + 3 * (np.arange(logits.shape[1]) == 7)

    cfg = config(sampler=Cooling(), temperature=0, logit_bias={7: 3})
    got = small_engine(sdar).generate([ids(6)], cfg)
    assert_matches(got[0], decode(sdar, ids(6), [None] * 12, 4, 4, adjust=adjust))
    assert_replays(sdar, got)


def test_done_keeps_a_block_going_for_a_sampler_that_does_not_revise(sdar):
    cfg = config(sampler=lambda block: Decision(block.masked, done=block.step == 2), max_tokens=6)
    [got] = small_engine(sdar).generate([ids(6)], cfg)
    assert (got.steps, got.block_steps) == ([1, 1, 4, 4, 4, 4], [3, 3])


THRESHOLD = 1.0


def test_a_call_takes_the_sampler_as_it_is_then(sdar, monkeypatch):
    def over(block, threshold):
        return (block.confidence > threshold) | samplers.highest(block, block.confidence, 1)

    class ByField:
        threshold = 1.0

        def __call__(self, block):
            return over(block, self.threshold)

    table, by_field, engine = np.ones(4, np.float32), ByField(), small_engine(sdar)
    ways = [by_field, lambda block: over(block, THRESHOLD), lambda block: over(block, table)]

    def steps():
        configs = [config(sampler=way, max_tokens=4, temperature=3) for way in ways]
        return [max(each.steps) for each in engine.generate([ids(8)] * 3, configs)]

    assert steps() == [4, 4, 4]
    for way in ways:
        engine.submit(ids(8), config(sampler=way, max_tokens=4, temperature=3))
    by_field.threshold = table[:] = 0.0
    monkeypatch.setitem(globals(), "THRESHOLD", 0.0)
    assert [max(each.steps) for each in completions_of(drain(engine))] == [4, 4, 4]
    assert steps() == [1, 1, 1]
    ways[0] = lambda block: over(block, 0.0)
    with watch_compilations() as compiled:
        assert steps() == [1, 1, 1]
    assert compiled.count == 0


def with_attributes(function, **attributes):
    vars(function).update(attributes)
    return function


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (lambda b: Decision(b.masked[:2]), r"bool array of shape \(4,\), not bool of shape \(2,\)"),
        (lambda b: Decision(b.masked, state=b.tokens), "must have an `init"),
        (lambda b: Decision(b.masked, remask=b.masked), "must have `revises = True`"),
        (lambda b: Decision(b.masked, done=b.masked), r"done as a bool array of shape \(\)"),
        (
            with_attributes(lambda b: Decision(b.masked, state=b.tokens), init=lambda b: 0),
            r"state changes shape or type: init gives int32\[\], and a step int32\[4\]",
        ),
        (with_attributes(lambda b: b.masked, extra_steps=-1), "extra_steps must be from 0"),
        (with_attributes(lambda b: b.masked, logit_temperature=lambda s, n: s), "above 0"),
    ],
)
def test_a_sampler_that_breaks_the_rules_is_refused_before_it_is_queued(sdar, sampler, words):
    engine = small_engine(sdar)
    with pytest.raises(ValueError, match=words):
        engine.submit(ids(5), config(sampler=sampler))
    assert not engine.has_work
