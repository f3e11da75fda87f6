"""In a long pass, only the tokens that can give logits finish the last layer."""

import dataclasses

import jax
import pytest

import jetjax
from jetjax import Grammar
from jetjax.bench.workloads import coin_flip
from jetjax.engine.model_runner import ModelRunner
from jetjax.speculation import SelfVerify
from tests.helpers import (
    GOLDEN,
    assert_idle,
    assert_same,
    config,
    cpu_mesh,
    golden_model,
    ids,
    record_programs,
    small_engine,
)

# They fill three long passes, and two prompts are cut where a pass ends.
PROMPTS = [ids(length) for length in (5, 18, *range(601, 620))]
ROOM = {"max_sequences": 32, "num_pages": 1024, "max_length": 1024}


@pytest.fixture
def shapes(monkeypatch):
    """Of the passes that start: their tokens, and those that finish the last layer."""
    seen, forward = [], ModelRunner.forward

    def spy(runner, *shape):
        seen.append(shape)
        return forward(runner, *shape)

    monkeypatch.setattr(ModelRunner, "forward", spy)
    return seen


def assert_same_as_in_short_passes(params, configs, prompts=PROMPTS):
    configs = [
        dataclasses.replace(configs[seed % len(configs)], seed=seed) for seed in range(len(prompts))
    ]
    engine = small_engine(params, max_step_tokens=4096, **ROOM)
    expected = small_engine(params, max_step_tokens=512, **ROOM).generate(prompts, configs)
    assert_same(engine.generate(prompts, configs), expected)
    assert_idle(engine)


@pytest.mark.slow
def test_blocks_that_run_beside_prompts_come_out_the_same(sdar, shapes):
    configs = [
        config(sampler=coin_flip),
        config(speculation=SelfVerify(min_span=1), sampler="low_confidence_static"),
        config(denoising_steps=1, block_length=8),
        config(grammar=Grammar.regex("[a-z]{2}0123456789[a-z]{3}")),
        config(sampler=jetjax.samplers.DynamicPmax(0.2), block_length=2),
    ]
    assert_same_as_in_short_passes(sdar, configs)
    assert [shape for shape in shapes if shape[0] > 3072] == [(4096, 128)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["causal", "sdar_moe", "llada"])
def test_other_families_come_out_the_same(family, causal, shapes):
    params = causal if family == "causal" else golden_model(family)
    assert_same_as_in_short_passes(params, [config(cache="block" if family == "llada" else None)])
    assert any(last_rows for _, last_rows in shapes)


@pytest.mark.slow
def test_replicas_with_unlike_work_come_out_the_same(shapes):
    params = jetjax.load(GOLDEN / "sdar", dtype="float32", mesh=cpu_mesh(data=2, tensor=2))
    assert_same_as_in_short_passes(params, [config(sampler=coin_flip)])
    assert (4096, 128) in shapes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("sdar", {"block_length": 32}), ("llada", {"cache": "prefix", "block_length": 256})],
)
def test_a_pass_with_more_logits_than_usual_finishes_every_token(family, settings, shapes):
    configs = [config(denoising_steps=2, **settings)]
    assert_same_as_in_short_passes(golden_model(family), configs, PROMPTS[:9])
    assert (4096, None) in shapes


@pytest.mark.slow
def test_a_draw_from_an_unfinished_token_fails(sdar, monkeypatch):
    def too_few(runner, size, _, forward=ModelRunner.forward):
        return forward(runner, size, 128 if size == 4096 else None)

    monkeypatch.setattr(ModelRunner, "forward", too_few)
    with pytest.raises(jetjax.NonFiniteLogitsError):
        small_engine(sdar, max_step_tokens=4096, **ROOM).generate(PROMPTS, config(block_length=32))


def test_unfinished_tokens_do_not_set_off_a_search_for_nans(sdar, shapes):
    with jax.debug_nans(True):
        small_engine(sdar, max_step_tokens=4096, **ROOM).generate(PROMPTS[:8], config())
    assert (4096, 128) in shapes


@pytest.mark.slow
def test_the_other_tokens_skip_the_last_layers_products(sdar, monkeypatch):
    calls = record_programs(monkeypatch)
    small_engine(sdar, max_step_tokens=4096, **ROOM).generate(PROMPTS[:9], config(max_tokens=1))
    call = next(call for call in calls if call.name == "forward")

    def flops(last_rows):
        lowered = call.jitted.lower(*call.args[:-2], 4096, last_rows)
        return lowered.compile().cost_analysis()["flops"]

    skipped = jax.tree.leaves(
        [sdar.weights["layer_1"][name] for name in ("out", "gate_up", "down")]
    )
    assert flops(None) - flops(128) > 0.95 * 2 * (4096 - 128) * sum(w.size for w in skipped)
