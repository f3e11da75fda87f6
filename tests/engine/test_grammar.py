"""Constrained requests beside everything else that the engine does."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jetjax
from jetjax import Grammar, ReplayBatch
from jetjax.engine.hooks import grammar
from jetjax.grammar.matcher import Matcher
from jetjax.runtime.compilations import watch_compilations
from tests.engine.scenarios import (
    assert_survives_ctrl_c,
    completions_of,
    preempt_all,
    resumed,
    sleep_and_wake,
)
from tests.grammar.cases import grammar_for
from tests.helpers import (
    END_OF_TURN,
    EOS,
    GOLDEN,
    assert_idle,
    assert_same,
    config,
    cpu_mesh,
    golden_model,
    ids,
    logits_with,
    small_engine,
    with_fixed_logits,
)

# It has forced text at the start, within a block, and across whole blocks.
JUMPY = Grammar.regex("012[a-z]{3}4[a-z]{2}0123456789[a-z ]{3,9}!")


@pytest.fixture(
    params=[
        "sdar",
        "causal",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("llada", "dream")),
    ]
)
def model(request, causal):
    return causal if request.param == "causal" else golden_model(request.param)


def mixed(params):
    """Each cache mode with and without jumps, and free requests among them."""
    blocks = {} if params.config.causal else {"block_length": 4, "denoising_steps": 2}
    kinds = [
        {"grammar": JUMPY, "repetition_penalty": 1.3},
        {"grammar": grammar_for("nested"), "top_k": 20, "min_tokens": 4},
        {"grammar": JUMPY, "jump_forward": False},
        {},
    ]
    configs = [
        config(max_tokens=30, ignore_eos=False, cache=cache, seed=seed, **blocks, **kind)
        for cache in params.config.family.caches
        for seed, kind in enumerate(kinds)
    ]
    return [ids(3 + index % 7) for index in range(len(configs))], configs


def alone(params, prompts, configs):
    engine = small_engine(params)
    return [engine.generate([p], c)[0] for p, c in zip(prompts, configs, strict=True)]


@pytest.mark.usefixtures("pace")
def test_a_batch_gives_what_each_gives_alone_and_replay_agrees(model):
    prompts, configs = mixed(model)
    got = small_engine(model).generate(prompts, configs)
    assert_same(got, alone(model, prompts, configs))
    # Replay knows nothing of the engine's cache, so this shows that no void pass left a trace.
    batch = ReplayBatch.from_completions([each for each in got if each.config.cache != "focus"])
    assert 20 < batch.forced.sum() < batch.mask.sum()
    np.testing.assert_allclose(jetjax.replay(model, batch), batch.logprobs, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("pace")
def test_a_pool_that_is_too_small(model):
    prompts, configs = mixed(model)
    engine = small_engine(model, page_size=4, num_pages=14, max_step_tokens=16)
    assert_same(engine.generate(prompts, configs), alone(model, prompts, configs))
    # Dream takes the pages of its whole canvas at once, so it waits instead.
    assert (engine.stats.preemptions > 0) == (model.config.model_type != "Dream")
    assert_idle(engine)


@pytest.mark.parametrize(
    "lose_pages", [preempt_all, pytest.param(sleep_and_wake, marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("pace")
def test_resuming_from_every_step(model, lose_pages):
    (prompts, configs), engine = mixed(model), small_engine(model)
    expected = engine.generate(prompts, configs)
    for steps_before in range(12):
        got = resumed(engine, prompts, configs, steps_before, lose_pages)
        assert_same(got, expected)
        assert [c.forced for c in got] == [c.forced for c in expected]
    assert_idle(engine)


@pytest.mark.usefixtures("pace")
def test_speculating_neighbours_are_not_disturbed(either):
    methods = ["ngram"] if either.config.causal else ["lookahead", "self_verify"]
    configs = [config(grammar=JUMPY, max_tokens=30)]
    configs += [config(speculation=m, min_tokens=9, ignore_eos=False) for m in methods]
    prompts = [ids(3) * 3] * len(configs)
    assert_same(small_engine(either).generate(prompts, configs), alone(either, prompts, configs))


def test_forced_text_is_shared_through_the_prefix_cache(sdar):
    cfg = config(grammar=Grammar.regex("0123456789" * 4 + "[a-z]{4}"), max_tokens=60, n=3)
    engine = small_engine(sdar)
    got = engine.generate([ids(3)], cfg)
    assert engine.stats.prefix_hit_tokens >= 64
    assert_same(got, small_engine(sdar, prefix_cache=False).generate([ids(3)], cfg))


@pytest.mark.slow
@pytest.mark.usefixtures("pace")
def test_a_mesh_gives_what_one_device_gives(sdar):
    spread = jetjax.load(GOLDEN / "sdar", mesh=cpu_mesh(data=2, tensor=2))
    prompts, configs = mixed(sdar)
    assert_same(small_engine(spread).generate(prompts, configs), alone(sdar, prompts, configs))


@pytest.mark.slow
@pytest.mark.usefixtures("pace")
def test_submitted_requests_survive_ctrl_c(sdar):
    cfg = config(grammar=Grammar.regex("0[ab]1234[cd]5"), ignore_eos=False)
    assert_survives_ctrl_c(small_engine(sdar), ids(6), cfg)


@pytest.mark.parametrize("every_step", [False, True])
def test_streamed_pieces_join_to_the_completion(either, every_step):
    grammars = [grammar_for("unicode"), JUMPY, ["all of it is forced"]]
    configs = [config(grammar=grammar, max_tokens=60) for grammar in grammars]
    updates = list(jetjax.stream(either, [ids(5)] * 3, configs, every_step=every_step))
    expected = jetjax.generate(either, [ids(5)] * 3, configs)
    assert_same(completions_of(updates), expected)
    for index, completion in enumerate(expected):
        own = [update for update in updates if update.prompt_index == index]
        assert "".join(update.text for update in own) == completion.text
        assert [token for update in own for token in update.token_ids] == completion.token_ids
        assert (len(own) > 3) == (index < 2)


def test_an_aborted_output_is_a_prefix_and_replays(sdar):
    engine, cfg = small_engine(sdar), config(grammar=JUMPY, max_tokens=40)
    [whole] = engine.generate([ids(5)], cfg)
    request = engine.submit(ids(5), cfg)
    engine.step(), engine.step(), engine.abort(request)
    [cut] = completions_of(engine.step())
    assert (cut.finish_reason, whole.text.startswith(cut.text)) == ("abort", True)
    assert 0 < len(cut.forced) == len(cut.token_ids) < len(whole.token_ids)
    np.testing.assert_allclose(jetjax.replay(sdar, [cut])[0], cut.logprobs, atol=1e-3)
    assert_idle(engine)


def test_forced_tokens_have_no_gradient(sdar):
    batch = ReplayBatch.from_completions(jetjax.generate(sdar, [ids(5)], config(grammar=["012"])))
    gradient = jax.jit(jax.grad(lambda params: jetjax.replay(params, batch).sum()))(sdar)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("jump_forward", [True, False])
def test_how_an_output_ends(sdar, jump_forward):
    a, b = sdar.tokenizer.convert_tokens_to_ids(["a", "b"])
    engine = small_engine(with_fixed_logits(sdar, logits_with({END_OF_TURN: 90, b: 60, a: 30})))

    def run(pattern, **settings):
        settings = {"ignore_eos": False, "jump_forward": jump_forward, "max_tokens": 6} | settings
        cfg = config(grammar=Grammar.regex(pattern), temperature=0, **settings)
        [completion] = engine.generate([[1, END_OF_TURN, 2]], cfg)
        return completion.text, completion.token_ids[-1:], completion.finish_reason

    assert run("a+") == run("a") == run("a", min_tokens=3) == ("a", [END_OF_TURN], "stop")
    assert run("a*") == ("", [END_OF_TURN], "stop")
    assert run("a+", min_tokens=3) == ("aaa", [END_OF_TURN], "stop")
    assert run("a+", ignore_eos=True) == ("aaaaaa", [a], "length")
    assert run("a{7}") == ("aaaaaa", [a], "length")
    assert run("a{6}") == ("aaaaaa", [a], "stop")
    assert run("a", ignore_eos=True) == ("a", [a], "stop")
    assert run("a{0}", ignore_eos=True) == ("", [], "stop")
    assert run("a+", ignore_eos=True, stop="<|im_end|>") == ("a", [END_OF_TURN], "stop")
    # An ordinary token that is a stop id ends the output only where the grammar may end.
    assert run("[ab]{2}[ab]*", ignore_eos=True, stop_token_ids=[b]) == ("bb", [b], "stop")
    assert_idle(engine)


@pytest.mark.usefixtures("pace")
def test_a_grammar_that_fails_later_fails_its_own_request_alone(sdar):
    options = " | ".join(f'"{number}" "x"' for number in range(2500))  # Past llguidance's limit.
    too_wide = Grammar.lark(f'start: FIRST "-" rest\nFIRST: "a" | "b"\nrest: {options}')
    engine, updates = small_engine(sdar), []
    engine.submit(ids(5), config(grammar=too_wide))
    engine.submit(ids(6), config(grammar=JUMPY))

    def run():
        while engine.has_work:
            updates.extend(engine.step())

    with pytest.raises(ValueError, match=r"prompt 0: the grammar fails after '[ab]-?'.*items"):
        run()
    run()
    assert_same(completions_of(updates), alone(sdar, [ids(6)], [config(grammar=JUMPY)]))
    assert_idle(engine)


def test_a_new_grammar_compiles_no_program_and_a_known_one_is_cached(sdar, monkeypatch):
    engine = small_engine(sdar)
    engine.generate([ids(5)], config(grammar=JUMPY))
    with watch_compilations() as seen:
        [completion] = engine.generate([ids(5)], config(grammar=Grammar.regex("[0-4]{5}")))
    assert seen.count == 0
    assert re.fullmatch("[0-4]{5}", completion.text)
    monkeypatch.delattr(Matcher, "allowed")  # Compiling a grammar calls it.
    again = dataclasses.replace(completion.config, grammar=Grammar.regex("[0-4]{5}"))
    assert_same(engine.generate([ids(5)], again), [completion])


def test_a_wholly_forced_output_takes_no_pass(sdar):
    engine = small_engine(sdar)
    [completion] = engine.generate([ids(5)], config(grammar=["only"], ignore_eos=False))
    assert (completion.text, completion.token_ids[-1]) == ("only", EOS)
    assert engine.stats.forward_passes == 0
    assert_idle(engine)


def reveal_all(block):
    return block.masked


def test_a_sequence_whose_parallel_reveals_are_refused_stops_losing_passes(sdar, monkeypatch):
    monkeypatch.setattr(grammar, "WORTH_WAITING", dict.fromkeys(grammar.WORTH_WAITING, 2))
    letter, digit = (sdar.tokenizer.prompt_ids(text)[0] for text in "a1")
    model = with_fixed_logits(sdar, logits_with({digit: 50, letter: 0}))
    cfg = config(max_tokens=48, sampler=reveal_all, grammar=Grammar.regex("[a-z]{32}[0-9]+"))
    with small_engine(model) as engine:
        # The free request takes part in every pass, so the other one's stale passes are counted.
        engine.submit(ids(8), config(max_tokens=200))
        done = engine.generate([ids(4)], cfg)[0]
        passes = engine.stats.forward_passes
    assert done.token_ids == [letter] * 32 + [digit] * 16
    assert done.forward_passes == 32 + 4
    # One pass is lost to the first refusal, and two once the digits are accepted again.
    assert passes == done.forward_passes + 3
