"""Which requests get `Lookahead` without asking for it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jetjax import Grammar
from jetjax.engine.default_speculation import DefaultSpeculation
from jetjax.speculation import Lookahead, SelfVerify
from tests.conftest import ON_GPU
from tests.helpers import config, golden_model, ids, internals, small_engine


def printing(block):
    jax.debug.print("{}", block.step)
    return block.masked


@pytest.mark.parametrize(
    ("family", "settings", "method"),
    [
        ("sdar", {}, Lookahead()),
        ("sdar", {"grammar": Grammar.regex("a+"), "top_logprobs": 2}, Lookahead()),
        ("sdar", {"speculation": SelfVerify()}, SelfVerify()),
        ("sdar", {"cfg_scale": 1.0}, None),
        ("sdar", {"trace": True}, None),
        ("sdar", {"sampler": "token_editing"}, None),
        ("sdar", {"sampler": printing}, None),
        ("llada", {"cache": "var", "block_length": 4}, Lookahead()),
        ("llada", {}, None),
    ],
)
def test_it_is_added_only_where_it_applies(family, settings, method):
    engine = small_engine(golden_model(family))
    [request] = engine.process_requests([ids(5)], config(**settings))
    got = engine.with_lookahead(request, on_cpu_too=True)
    assert got.config == dataclasses.replace(request.config, speculation=method)
    assert engine.with_lookahead(request).config == (got if ON_GPU else request).config


@pytest.mark.parametrize(("invariant", "method"), [(True, Lookahead()), (False, None)])
def test_in_16_bits_it_needs_batch_invariance(sdar, invariant, method):
    engine = small_engine(sdar)
    [request] = engine.process_requests([ids(5)], config())
    weights = jax.tree.map(lambda array: array.astype(jnp.bfloat16), sdar.weights)
    limits = dataclasses.replace(internals(engine).runner.config, batch_invariant=invariant)
    default = DefaultSpeculation(dataclasses.replace(sdar, weights=weights), limits)
    assert default.add_to(request, on_cpu_too=True).config.speculation == method
