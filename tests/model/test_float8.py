import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jetjax
from jetjax.compilations import watch_compilations
from tests.helpers import GOLDEN, assert_same, config, cpu_mesh, ids, small_engine


def load(**settings):
    return jetjax.load(GOLDEN / "sdar", dtype="float32", quantize="fp8", **settings)


@pytest.fixture(scope="module")
def rounded():
    return load()


def test_only_the_layers_products_are_rounded_and_each_channel_has_a_scale(sdar, rounded):
    assert (sdar.quantize, rounded.quantize) == (None, "fp8")
    assert rounded.dtype == rounded.weights["head"].dtype == jnp.float32
    layer = rounded.weights["layer_1"]
    for name in ("qkv", "out", "gate_up", "down"):
        assert layer[name].dtype == jnp.float8_e4m3fn
        values, exact = np.asarray(layer[name], np.float32), sdar.weights["layer_1"][name]
        assert (np.abs(values).max(axis=-1) == 448).all()
        restored = values * np.asarray(layer[f"{name}_scale"])[..., None]
        np.testing.assert_allclose(restored, exact, rtol=2**-4, atol=1e-5)


@pytest.mark.slow
def test_the_demo_model_still_answers(demo):
    prompts = [
        [{"role": "user", "content": text}] for text in ("Sort: 42, 7, 19, 88, 3", "Sort: 9, 1")
    ]
    cfg = jetjax.GenerationConfig(temperature=0, max_tokens=32)
    models = demo, jetjax.load("demo", dtype="float32", quantize="fp8")
    exact, near = (jetjax.generate(params, prompts, cfg) for params in models)
    assert [c.text for c in near] == [c.text for c in exact]
    assert [c.logprobs for c in near] != [c.logprobs for c in exact]


def test_new_weights_are_rounded_as_load_rounds_them(sdar, rounded):
    other = jetjax.init(sdar.config, dtype="float32", quantize="fp8")
    with small_engine(rounded) as engine:
        expected = engine.generate([ids(9)], config())
    with small_engine(dataclasses.replace(other, tokenizer=sdar.tokenizer)) as engine:
        engine.update_params(sdar)
        with watch_compilations() as compiled:
            assert_same(engine.generate([ids(9)], config()), expected)
        assert compiled.count == 0
        engine.sleep()
        engine.wake()
        assert_same(engine.generate([ids(9)], config()), expected)
    assert sdar.quantize is None
    with small_engine(sdar) as engine, pytest.raises(ValueError, match="the engine's do not"):
        engine.update_params(rounded)


@pytest.mark.slow
def test_a_mesh_holds_the_same_weights_and_generates_what_its_logits_say(rounded):
    spread = load(mesh=cpu_mesh(tensor=2))
    for one, other in zip(jax.tree.leaves(spread), jax.tree.leaves(rounded), strict=True):
        np.testing.assert_array_equal(np.asarray(one, np.float32), np.asarray(other, np.float32))
    with small_engine(spread) as engine:
        completions = engine.generate([ids(9)], config())
    # Each device rounds its own part of a row, so this is only near.
    [replayed] = jetjax.replay(rounded, completions)
    assert np.abs(np.asarray(replayed) - completions[0].logprobs).mean() < 0.3


def test_what_float8_cannot_do_is_refused(rounded, tmp_path):
    for write in (jetjax.save, jetjax.export):
        with pytest.raises(ValueError, match="takes params without quantize"):
            write(rounded, tmp_path / "out")
    assert not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match="no useful gradient"):
        jax.grad(lambda params: jetjax.logits(params, [ids(4)]).sum())(rounded)
    with pytest.raises(ValueError, match="not one of float8_e4m3fn"):
        jetjax.generate(jax.tree.map(lambda w: w.astype("float32"), rounded), [ids(4)])
    with pytest.raises(ValueError, match="dense models"):
        jetjax.load(GOLDEN / "sdar_moe", quantize="fp8")
    with pytest.raises(ValueError, match="unknown quantize"):
        jetjax.load("demo", quantize="int4")
