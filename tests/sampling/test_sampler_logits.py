"""Samplers that read the full logits or choose tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jetjax
from jetjax import samplers
from jetjax.sampling.tracing import split_sampler
from tests.helpers import EOS, MASK, VOCAB, assert_same, config, ids, logits_with, with_fixed_logits


@struct.dataclass
class Always:
    token: int

    def __call__(self, block):
        return samplers.Sequential()(block), jnp.full_like(block.tokens, self.token)


def entropy_from_logits(block):
    logprobs = jax.nn.log_softmax(block.logits)
    return samplers.highest(block, (jnp.exp(logprobs) * logprobs).sum(-1), block.quota)


def entropy_from_the_draw(block):
    return samplers.highest(block, -block.entropy, block.quota)


def test_only_samplers_that_need_logits_pay_for_them():
    def choosing(tokens_of):
        return lambda block: (block.masked, tokens_of(block))

    needing = [
        entropy_from_logits,
        samplers.SequentialFirst(entropy_from_logits),
        samplers.EntropyRenoise(noise=[[[1, 2, 3, 4]]]),
        choosing(lambda block: jnp.where(block.masked, block.top_token, 7)),
        choosing(lambda block: jnp.roll(block.top_token, 1)),
        choosing(lambda block: jnp.where(block.masked, block.tokens, block.current)),
    ]
    assert all(split_sampler(sampler, 4, VOCAB).needs_logits for sampler in needing)
    others = [entropy_from_the_draw, "causal_waterfall", samplers.EpsilonRandom("random")]
    others += ["dynamic_pmax", "entropy_renoise", samplers.EndLast("dynamic_pmax")]
    assert not any(split_sampler(sampler, 4, VOCAB).needs_logits for sampler in others)


def test_logits_belong_to_their_own_request_and_position(sdar, monkeypatch):
    # Several lots of blocks in a step.
    monkeypatch.setattr("jetjax.engine.sizing.MAX_LOGIT_ROWS", 8)
    prompts = [ids(length) for length in (5, 6, 7, 8, 9)]
    configs = [
        config(sampler=sampler, seed=seed, repetition_penalty=1 + seed % 3)
        for sampler in (entropy_from_logits, entropy_from_the_draw)
        for seed in range(5)
    ]
    got = jetjax.generate(sdar, prompts * 2, configs)
    assert_same(got[:5], got[5:])


def test_a_chosen_token_gets_its_own_log_probability(either):
    params = with_fixed_logits(either, logits_with({0: 2, 1: 0}))
    cfg = config(sampler=Always(1), temperature=0.5, top_k=1, denoising_steps=1, max_tokens=5)
    [completion] = jetjax.generate(params, [ids(6)], cfg)
    assert completion.token_ids == [1] * 5
    np.testing.assert_allclose(completion.logprobs, -4.018, atol=1e-3)


def test_a_token_that_could_not_be_drawn_cannot_be_chosen(sdar):
    params = with_fixed_logits(sdar, logits_with({7: 0}))
    tokens = (MASK, -1, VOCAB - 1, VOCAB, EOS)
    configs = [
        config(sampler=Always(t), ignore_eos=False, max_tokens=4, min_tokens=2) for t in tokens
    ]
    got = jetjax.generate(params, [ids(4)] * 5, configs)
    assert [completion.token_ids for completion in got] == [[7] * 4] * 4 + [[7, 7, EOS]]
    assert got[0].logprobs == pytest.approx([0] * 4)


def test_choosing_tokens_does_not_hide_non_finite_logits(sdar):
    params = with_fixed_logits(sdar, logits_with({7: np.nan}))
    with pytest.raises(jetjax.NonFiniteLogitsError):
        jetjax.generate(params, [ids(4)], config(sampler=Always(1)))


def test_dynamic_pmax_is_greedy_above_its_threshold(sdar):
    params = with_fixed_logits(sdar, logits_with({0: np.log(0.6), 1: np.log(0.4)}))
    configs = [config(sampler=samplers.DynamicPmax(t), max_tokens=24) for t in (0.5, 0.7)]
    sure, unsure = jetjax.generate(params, [ids(4)] * 2, configs)
    assert (set(sure.token_ids), sure.forward_passes) == ({0}, 6)
    np.testing.assert_allclose(sure.logprobs, np.log(0.6), atol=1e-4)
    assert (set(unsure.token_ids), unsure.forward_passes) == ({0, 1}, 24)


def test_exploration_keeps_the_wrapped_tokens_only_when_it_does_not_explore(sdar):
    params = with_fixed_logits(sdar, logits_with({7: 0}))
    configs = [config(sampler=samplers.EpsilonRandom(Always(1), epsilon)) for epsilon in (0.0, 1.0)]
    got = jetjax.generate(params, [ids(4)] * 2, configs)
    assert [set(completion.token_ids) for completion in got] == [{1}, {7}]
