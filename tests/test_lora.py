import json

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import jetjax
from jetjax import lora
from tests.helpers import GOLDEN, config, cpu_mesh, golden_model, ids, small_engine


def trained(adapter):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda factor: rng.normal(0, 0.1, factor.shape).astype("f4"), adapter)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("sdar", None),
        ("sdar", ["v_proj", "mlp.up_proj", "embed_tokens", "lm_head"]),
        ("sdar_moe", r".*layers\.1\..*(up|down|k)_proj"),
        ("llada", ["q_proj", "ff_proj", "ff_out"]),
        ("llada2", "all-linear"),
    ],
)
def test_merging_equals_loading_the_export(family, targets, tmp_path):
    params = golden_model(family)
    fresh = lora.init(params, 3, alpha=5, targets=targets)
    assert jax.tree.all(jax.tree.map(np.array_equal, lora.merge(params, fresh), params))
    adapter = trained(fresh)
    lora.export(adapter, tmp_path, base=str(GOLDEN / family))
    merged, loaded = lora.merge(params, adapter), jetjax.load(tmp_path, dtype="float32")
    assert not jax.tree.all(jax.tree.map(np.array_equal, merged, params))
    for got, wanted in zip(jax.tree.leaves(merged), jax.tree.leaves(loaded), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 5
    with pytest.raises(ValueError, match="not empty"):
        lora.export(adapter, tmp_path)


def test_a_step_moves_only_the_adapter_and_an_engine_takes_the_result(sdar):
    engine, adapter = small_engine(sdar), lora.init(sdar, 2, targets=["q_proj", "down_proj"])
    batch = jetjax.ReplayBatch.from_completions(engine.generate([ids(4)], config()))

    def loss(adapter, params):
        return -jetjax.replay(lora.merge(params, adapter), batch).sum()

    step = jax.jit(jax.value_and_grad(loss))
    before, gradient = step(adapter, sdar)
    assert {2} == {min(leaf.shape) for leaf in jax.tree.leaves(gradient)}
    optimiser = optax.adam(1e-3)
    adapter = optax.apply_updates(adapter, optimiser.update(gradient, optimiser.init(adapter))[0])
    adapter = serialization.from_bytes(gradient, serialization.to_bytes(adapter))
    assert step(adapter, sdar)[0] < before

    engine.update_params(merged := lora.merge(sdar, adapter))
    assert merged.weights["embedding"] is sdar.weights["embedding"]
    [completion] = engine.generate([ids(4)], config())
    np.testing.assert_allclose(
        jetjax.replay(merged, [completion])[0], completion.logprobs, atol=1e-3
    )


def test_merged_weights_keep_their_dtype_and_their_place_on_a_mesh():
    params = jetjax.load(GOLDEN / "sdar", dtype="bfloat16", mesh=cpu_mesh(tensor=2))
    merged = lora.merge(params, lora.init(params, 2))
    for got, old in zip(jax.tree.leaves(merged), jax.tree.leaves(params), strict=True):
        assert (got.dtype, got.sharding.is_equivalent_to(old.sharding, got.ndim)) == (
            old.dtype,
            True,
        )


def test_bad_input_is_refused(sdar):
    moe, adapter = golden_model("sdar_moe"), lora.init(sdar, 2)
    tied = jetjax.init(sdar.config.to_dict() | {"tie_word_embeddings": True})
    for call, message in [
        (lambda: lora.init(sdar, 0), "rank"),
        (lambda: lora.init(sdar, 2, targets=["q_proj", "qproj"]), "'qproj'. The model has"),
        (lambda: lora.init(sdar, 2, targets="("), "regular expression"),
        (lambda: lora.init(moe, 2, targets=["experts.1.up_proj"]), "all experts"),
        (lambda: lora.init(tied, 2, targets=["embed_tokens"]), "tied"),
        (lambda: lora.merge(moe, adapter), "another shape"),
        (lambda: lora.merge(sdar, adapter.weights), "lora.init"),
        (lambda: lora.merge(sdar, jax.tree.map(np.transpose, adapter)), "do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
