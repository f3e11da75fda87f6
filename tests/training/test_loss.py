"""`diffusion_loss`, against a sum over every way to mask a short answer."""

import itertools
import math

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import jetjax
from tests.helpers import GOLDEN, GPU_FAMILIES, MASK, assert_same_model, golden_model, ids

TOKENS = np.array([ids(8), ids(8, 1)]) % 200
ANSWER, LENGTHS = np.arange(8)[None] >= np.array([[3], [5]]), [8, 7]


def expected_sum(params, tokens, answer, weight):
    """Over masking rates and masks, block by block. `weight` takes the masks and the block."""
    model, total = params.config, 0
    size = 8 if model.full_attention else 4
    for start in range(0, len(tokens), size):
        block = [place for place in np.flatnonzero(answer) if start <= place < start + size]
        for count in range(1, len(block) + 1):
            for masks in map(list, itertools.combinations(block, count)):
                row = np.zeros((1, 8), int)
                row[0, : len(tokens)], row[0, masks] = tokens, model.mask_token_id
                logits = jetjax.logits(params, row, lengths=[len(tokens)], block_length=4)[0]
                table = np.asarray(jax.nn.log_softmax(logits))
                losses = -table[np.array(masks) - model.family.shifted, tokens[masks]]
                total += np.sum(losses * weight(masks, block)) / math.comb(len(block), count)
    return total


def mean_loss(params, tokens=TOKENS, answer=ANSWER, lengths=LENGTHS, **options):
    def loss(key):
        return jetjax.diffusion_loss(params, tokens, answer, key, lengths=lengths, **options)

    losses = jax.jit(jax.vmap(loss))(jax.random.split(jax.random.key(0), 600))
    return pytest.approx(float(losses.mean()), abs=4 * float(losses.std()) / 600**0.5)


@pytest.mark.parametrize("family", ["sdar", "llada", "dream"])
def test_its_mean_is_the_bound(family):
    params = golden_model(family)
    first, second = (
        expected_sum(params, tokens[:length], answer[:length], lambda masks, _: 1 / len(masks))
        for tokens, answer, length in zip(TOKENS, ANSWER, LENGTHS, strict=True)
    )
    wanted = (first / 5 + second / 2) / 2 if family == "llada" else (first + second) / 7
    assert wanted == mean_loss(params, block_length=4)


def test_fast_dllm_trains_each_token_once():
    params = golden_model("fast_dllm_v2")
    total = expected_sum(params, TOKENS[1], ANSWER[1], lambda _, block: 2 / (len(block) + 1))
    assert total / 3 == mean_loss(params, TOKENS[1:], ANSWER[1:], None, block_length=4)
    blank = jax.tree.map(np.zeros_like, params)
    loss = jetjax.diffusion_loss(blank, TOKENS, ANSWER.astype(int), jax.random.key(1))
    assert loss == pytest.approx(math.log(params.config.vocab_size))


def test_cart_weighs_a_mask_by_the_known_tokens_near_it():
    def weight(masks, block):
        known = [place for place in range(8) if place not in masks]
        near = [sum(0.05 * 0.9 ** (abs(mask - place) - 1) for place in known) for mask in masks]
        return np.array(near) / len(masks) / len(block)

    params = golden_model("dream")
    wanted = expected_sum(params, TOKENS[1], ANSWER[1], weight)
    assert wanted == mean_loss(params, TOKENS[1:], ANSWER[1:], None, weighting="cart")


def test_given_masks_give_each_tokens_cross_entropy(sdar):
    masked = np.zeros_like(ANSWER)
    masked[0, [4, 6]] = masked[1, 5] = True
    table = jax.nn.log_softmax(jetjax.logits(sdar, np.where(masked, MASK, TOKENS), lengths=LENGTHS))
    wanted = -np.take_along_axis(np.asarray(table), TOKENS[..., None], axis=2)[..., 0] * masked
    given = {"lengths": LENGTHS, "masked": masked}
    got = jetjax.diffusion_loss(sdar, TOKENS, ANSWER, None, **given, reduce=False)
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    # Half of the answer in each of the two blocks is masked, and the answers have 7 tokens.
    loss = jetjax.diffusion_loss(sdar, TOKENS, ANSWER, None, **given)
    assert loss == pytest.approx(2 * wanted.sum() / 7, abs=1e-4)


def test_targets_replace_the_tokens_in_the_cross_entropy(sdar):
    masked = np.zeros_like(ANSWER)
    masked[0, [4, 6]] = masked[1, 5] = True
    table = jax.nn.log_softmax(jetjax.logits(sdar, np.where(masked, MASK, TOKENS), lengths=LENGTHS))
    targets = np.random.default_rng(0).dirichlet(np.full(table.shape[2], 0.1), TOKENS.shape)

    def loss(targets):
        given = {"lengths": LENGTHS, "masked": masked, "reduce": False, "targets": targets}
        return jetjax.diffusion_loss(sdar, TOKENS, ANSWER, None, **given)

    np.testing.assert_allclose(loss(targets), -(targets * table).sum(axis=2) * masked, atol=1e-4)
    with pytest.raises(ValueError, match="apply a softmax first"):
        loss(table)
    assert np.isnan(jax.jit(loss)(table)[masked]).all()
    with pytest.raises(ValueError, match=r"probabilities of shape \[2, 8, 520\], not int"):
        loss(TOKENS)


def test_unreduced_complementary_copies_score_every_token_of_the_answers():
    params, key = golden_model("fast_dllm_v2"), jax.random.key(1)
    losses = jetjax.diffusion_loss(params, TOKENS, ANSWER, key, reduce=False)
    assert ((losses > 0) == ANSWER).all()
    loss = jetjax.diffusion_loss(params, TOKENS, ANSWER, key)
    assert loss == pytest.approx(float(losses.sum()) / ANSWER.sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "weighting"), [("sdar", "bound"), ("llada", "bound_by_row"), ("dream", "cart")]
)
def test_segments_count_as_rows_wherever_they_start(family, weighting):
    params, real = golden_model(family), np.arange(8)[None] < np.array([[7], [8]])
    answer = ANSWER | (np.arange(8)[None] == 0)
    masked = answer & (np.arange(8)[None] % 3 != 1)
    options = {"key": None, "weighting": weighting}
    wanted = jetjax.diffusion_loss(params, TOKENS, answer, lengths=[7, 8], masked=masked, **options)
    tokens, answer, masked = (each[real][None] for each in (TOKENS, answer, masked))
    segments = np.nonzero(real)[0][None]
    got = jetjax.diffusion_loss(
        params, tokens, answer, segment_ids=segments, masked=masked, **options
    )
    assert got == pytest.approx(float(wanted), rel=1e-5)


def test_each_block_of_each_segment_samples_a_mask(sdar):
    def masks_of(key):
        answer, segments = np.ones((1, 8), bool), [[0, 0, 0, 0, 0, 1, 2, 2]]
        options = {"segment_ids": segments, "reduce": False}
        return jetjax.diffusion_loss(sdar, TOKENS[:1], answer, key, **options)[0] > 0

    masked = jax.vmap(masks_of)(jax.random.split(jax.random.key(0), 20))
    assert np.logical_or.reduceat(np.asarray(masked), [0, 4, 5, 6], axis=1).all()
    assert not masked[:, 6:].all()


@pytest.mark.slow
def test_a_causal_model_adapts_to_blocks_in_a_train_state():
    base = GOLDEN / "checkpoints" / "base"
    params = jetjax.load(base, attention="block_causal", block_length=4, mask_token_id=1)
    tokens = TOKENS[:1] % 50 + 2
    start = state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(3e-3))

    @jax.jit
    def step(state):
        key = jax.random.key(state.step)
        gradient = jax.grad(jetjax.diffusion_loss)(state.params, tokens, ANSWER[:1], key)
        return state.apply_gradients(grads=gradient)

    for _ in range(400):
        state = step(state)
    cfg = jetjax.GenerationConfig(max_tokens=5, temperature=0, ignore_eos=True)
    [completion] = jetjax.generate(state.params, tokens[:, :3].tolist(), cfg)
    assert completion.token_ids == tokens[0, 3:].tolist()
    restored = serialization.from_bytes(start, serialization.to_bytes(state))
    assert_same_model(restored.params, state.params)


def test_bad_input_is_refused(sdar, causal):
    key = jax.random.key(0)
    for arguments, options, message in [
        ((causal, TOKENS, ANSWER, key), {}, "attention="),
        ((sdar, TOKENS, ANSWER[:1], key), {}, "answer_mask"),
        ((sdar, TOKENS, np.where(ANSWER, TOKENS, -100), key), {}, "answer_mask must be booleans"),
        ((sdar, TOKENS, ANSWER, 0), {}, "jax.random.key"),
        ((sdar, TOKENS, ANSWER, key), {"block_length": [4, 0]}, "block_length"),
        ((sdar, TOKENS, ANSWER, key), {"weighting": "flat"}, "unknown weighting"),
        ((sdar, TOKENS, ANSWER, None), {}, "jax.random.key"),
        ((sdar, TOKENS, ANSWER, key), {"masked": ~ANSWER}, r"masked is true at \[0, 0\]"),
        ((sdar, TOKENS, ANSWER, key), {"segment_ids": ANSWER}, "segment_ids must be integers"),
    ]:
        with pytest.raises(ValueError, match=message):
            jetjax.diffusion_loss(*arguments, **options)


def test_under_jit_bad_values_give_nan_for_the_loss_and_its_gradient(sdar):
    @jax.jit
    def step(params, given):
        return jax.value_and_grad(jetjax.diffusion_loss)(params, key=jax.random.key(0), **given)

    tokens, answer = np.asarray(TOKENS), np.asarray(ANSWER, int)
    good = {"token_ids": tokens, "answer_mask": answer, "lengths": np.asarray(LENGTHS)}
    good["block_length"] = 4
    padding = np.arange(tokens.shape[1]) >= good["lengths"][:, None]
    loss, _ = step(sdar, good)
    assert np.isfinite(loss)
    assert step(sdar, good | {"token_ids": np.where(padding, -100, tokens)})[0] == loss
    for change in [
        {"answer_mask": np.where(answer, tokens, -100)},
        {"token_ids": np.where(answer, tokens, -100)},
        {"token_ids": np.where(answer, -1, tokens)},
        {"lengths": good["lengths"] + tokens.shape[1]},
        {"lengths": -good["lengths"]},
        {"block_length": 0},
        {"masked": 1 - answer},
    ]:
        loss, gradient = step(sdar, good | change)
        assert np.isnan(loss)
        assert np.isnan(gradient.weights["final_norm"]).all()


def test_logits_refuses_ragged_rows_and_gives_nan_for_a_negative_id_under_jit(sdar):
    with pytest.raises(ValueError, match=r"rows of token_ids must have one length.* Pad them"):
        jetjax.logits(sdar, [ids(3), ids(4)])
    got = jax.jit(jetjax.logits)(sdar, np.array([[5, -100], [5, 6]]))
    assert (np.isnan(got[0]).all(), np.isnan(got[1]).any()) == (True, False)


def test_under_jit_forward_gives_nan_for_a_mask_that_is_not_zeros_and_ones(sdar):
    run = jax.jit(lambda params, mask: jetjax.forward(params, [ids(4)], mask=mask).logits)
    causal = np.tri(4, dtype=int)
    expected = jetjax.logits(sdar, [ids(4)], block_length=1)
    np.testing.assert_allclose(run(sdar, causal), expected, atol=1e-4)
    assert np.isnan(run(sdar, (causal - 1) * 10_000)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "length"), [("sdar", 150), ("llada", 202), ("fast_dllm", 64)])
def test_flash_attention_gives_the_same_loss_and_gradient(family, length):
    params = jetjax.init(GPU_FAMILIES[family], dtype="bfloat16")
    tokens = np.random.default_rng(0).integers(0, 9_000, (3, length))
    options = {"lengths": [length, 40, 7], "segment_ids": np.tile(np.arange(length) // 37, (3, 1))}

    def loss(params, flash):
        answer, key = np.ones(tokens.shape, bool), jax.random.key(0)
        return jetjax.diffusion_loss(params, tokens, answer, key, flash_attention=flash, **options)

    step = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert ["cudnn" in step.lower(params, on).as_text() for on in (True, False)] == [True, False]
    got, expected = (jax.tree.leaves(step(params, on)) for on in (True, False))
    assert got[0] == pytest.approx(expected[0], rel=0.002)
    for ours, theirs in zip(got, expected, strict=True):
        ours, theirs = np.float32(ours), np.float32(theirs)
        assert np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs)
