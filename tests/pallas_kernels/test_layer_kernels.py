"""The kernels around attention: the dense matmul, the norm, preparing heads, and routing."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jetjax
from jetjax.model.attention import PagedAttention
from jetjax.model.rope import Rope, apply_rope
from jetjax.model.transformer import ModelInputs, apply_model
from pallas_kernels.attention import Layout, cut_tiles, page_shapes, prepare_heads, write_pages
from pallas_kernels.backends import Backends
from pallas_kernels.matmul import Activation, matmul, mosaic
from pallas_kernels.matmul.tiling import Tiling, choose_splits, choose_tiling
from pallas_kernels.norm import FLOAT8, add_and_norm, quantize_rows, rms_norm, to_float8
from pallas_kernels.routing import Rule, choose_experts, dispatch, reference
from pallas_kernels.slices import Slice
from tests.pallas_kernels.cases import (
    half_precision,
    normal,
    on_both,
    on_kernels,
    on_mosaic,
    on_triton,
)


def wide(array):
    return np.asarray(array).astype(np.float32)


def assert_near(got, expected, tolerance=6e-3):
    """Row by row, so that one wrong row among thousands still shows."""
    errors = np.linalg.norm(wide(got) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


def check_product(run, rows, parts, columns, features, dtype="bfloat16", float8=False):
    operands = normal((rows, features), dtype), normal((parts, columns, features), dtype, 0.05)
    exact, scales = [*map(wide, operands)], ()
    if float8:
        operands, scales = zip(*map(jax.jit(to_float8), operands), strict=True)
        exact = [wide(v) * wide(s)[..., None] for v, s in zip(operands, scales, strict=True)]
    sums = exact[0] @ exact[1].swapaxes(1, 2)
    expected = sums[0] / (1 + np.exp(-sums[0])) * sums[1] if parts == 2 else sums[0]
    got = jax.jit(functools.partial(run, dtype=dtype))(*operands, scales)
    assert got.dtype == dtype
    assert_near(wide(got).sum(axis=0), expected, 1e-2)


@on_both
@pytest.mark.parametrize(
    ("shape", "dtype", "float8"),
    [
        ((16, 1, 24, 512), "bfloat16", False),
        ((72, 2, 40, 128), "float16", False),
        ((8, 2, 40, 256), "bfloat16", True),
        ((16, 1, 24, 320), "bfloat16", True),  # Its last fetch reaches past the rows' end.
        # Its loop is unrolled, so the compiler is free to use the sums too early: see `finished`.
        pytest.param((8, 1, 768, 256), "bfloat16", False, marks=pytest.mark.gpu),
        ((5, 1, 30, 100), "bfloat16", False),  # Mosaic leaves this one to XLA.
    ],
)
def test_a_product(backend, shape, dtype, float8):
    check_product(functools.partial(matmul, backend=backend, split=True), *shape, dtype, float8)


@on_mosaic
@pytest.mark.parametrize(("rows", "parts", "splits"), [(128, 1, 3), (256, 2, 1)])
def test_programs_take_turns_at_blocks_that_overhang(backend, monkeypatch, rows, parts, splits):
    monkeypatch.setattr(mosaic, "count_cores", lambda: 3)
    tiling = Tiling(rows, columns=24, splits=splits, depth=64, stages=2, piece=16)
    check_product(functools.partial(mosaic.matmul, tiling=tiling), rows + 8, parts, 40, 448)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic"], indirect=True)
@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize("shape", [(16, 1, 2560, 9728), (640, 2, 9728, 2560), (3072, 1, 3584, 512)])
def test_a_product_of_real_size(backend, shape, float8):
    check_product(functools.partial(matmul, backend=backend, split=True), *shape, float8=float8)


@on_triton
@pytest.mark.usefixtures("as_on_ampere")
@pytest.mark.parametrize(
    "shape",
    [
        (5, 1, 30, 1100),
        (40, 2, 72, 256),
        (136, 1, 64, 192),
        *(
            pytest.param(shape, marks=pytest.mark.gpu)
            for shape in [(16, 1, 2560, 9728), (640, 2, 9728, 2560)]
        ),
    ],
)
def test_triton_converts_float8_weights_as_it_reads_them(backend, shape):
    check_product(functools.partial(matmul, backend=backend, split=True), *shape, float8=True)


@on_triton
def test_triton_quantizes_every_value_as_a_cast_does(backend):
    # Every float8, and values close to the points between neighbours.
    exact = wide(np.arange(0x7F, dtype=np.uint8).view(FLOAT8))
    middles = (exact[1:] + exact[:-1]) / 2
    row = np.concatenate([exact, middles * 0.9999, middles * 1.0001])
    rows = jnp.asarray(np.stack([row, -row]) * 1.001).at[:, 0].set(448 * 1.001**2)
    got = jax.jit(functools.partial(quantize_rows, backend=backend))(rows)
    expected = (np.asarray(rows) * (1 / np.asarray(got.scales))[:, None]).astype(FLOAT8)
    assert set(wide(expected[0])) == set(exact)
    np.testing.assert_array_equal(wide(got.values), wide(expected))


def test_every_tiling_fits_a_multiprocessor():
    shapes = [(1, 6144, 2560), (1, 576, 1536), (2, 9728, 2560), (2, 18_944, 3584), (1, 8, 128)]
    for rows, (parts, *shape), itemsize in itertools.product((8, 96, 640, 8192), shapes, (1, 2)):
        splits = choose_splits(*shape, itemsize, 132) if parts == 1 else 1
        tiling = choose_tiling(rows, parts, *shape, itemsize, splits, 132)
        height, width = max(tiling.rows, 64), parts * tiling.columns
        buffers = tiling.stages * (height + width) * tiling.depth * itemsize
        assert buffers + 2 * height * tiling.piece < 227 * 1024
        assert height * width / (128 * tiling.warpgroups) <= 192  # Registers for the sums.
        assert tiling.stages >= 3
        assert tiling.piece <= tiling.columns <= shape[0]
        assert tiling.splits * tiling.depth <= shape[1]


@pytest.mark.parametrize(("splits", "float8"), [(0, False), (3, False), (2, True)])
def test_add_and_norm(backend, splits, float8):
    dtype = half_precision(backend)
    rows, scale = normal((3, 768), dtype).at[1].multiply(100), normal((768,))
    updates = normal((splits, 3, 768), dtype) if splits else None
    run = functools.partial(add_and_norm, epsilon=0.5, float8=float8, backend=backend)
    total, normed = jax.jit(run)(rows, updates, scale)
    expected = wide(rows) + (wide(updates).sum(axis=0) if splits else 0)
    assert_near(total, expected)
    expected *= wide(scale) / np.sqrt((expected**2).mean(axis=1, keepdims=True) + 0.5)
    if float8:
        normed = wide(normed.values) * wide(normed.scales)[:, None]
    assert_near(normed, expected, 0.04 if float8 else 6e-3)


@pytest.mark.parametrize("features", [704, 2560])
def test_quantizing_scales_each_row_and_keeps_zeros_and_faults(backend, features):
    rows = normal((4, features)) * jnp.array([[1e-6], [3e4], [0], [1]], "bfloat16")
    quantized = jax.jit(functools.partial(quantize_rows, backend=backend))(
        rows.at[3, 7].set(jnp.inf)
    )
    restored = wide(quantized.values.astype("float32") * quantized.scales[:, None])
    assert_near(restored[:2], wide(rows[:2]), 0.04)
    assert np.abs(wide(quantized.values[:2])).max(axis=1).tolist() == [448, 448]
    assert not restored[2].any()
    assert not np.isfinite(restored[3, 7])


@on_kernels
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "normed", "turning"),
    [(8, 4, 128, 2, 1), (4, 1, 64, 0, 1), (4, 2, 256, 3, 1), (4, 1, 128, 2, 0.5), (4, 7, 64, 0, 1)],
)
def test_preparing_heads_equals_norm_rope_and_write(
    backend, kv_heads, group, head_dim, normed, turning
):
    dtype = half_precision(backend)
    heads = normal((3, kv_heads, group + 2, head_dim), dtype).at[2, 1, -1, 5].set(jnp.inf)
    norms = tuple(normal((normed, head_dim)))
    rope = Rope(partial_rotary_factor=turning).cos_sin(jnp.array([0, 900, 7]), head_dim)
    pages, slots = (
        normal((3, kv_heads, 2, 8, head_dim), dtype),
        jnp.array([9, 24, 23]),
    )  # 24 is padding.

    parts = jnp.split(heads.astype("float32"), [group, group + 1], axis=2)
    *pair, values = [*map(functools.partial(rms_norm, epsilon=0.1), parts, norms), *parts[normed:]]
    queries, keys = (apply_rope(each, rope) for each in pair)
    expected = queries, write_pages(pages.astype("float32"), keys[:, :, 0], values[:, :, 0], slots)
    got = prepare_heads(heads, norms, 0.1, rope, pages, slots, backend=backend)
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(wide(one), other, rtol=2**-8, atol=1e-5)


@on_kernels
@pytest.mark.parametrize(
    ("head_dim", "biased"), [(128, False), pytest.param(64, True, marks=pytest.mark.slow)]
)
def test_preparing_heads_quantizes_to_float8_as_a_plain_write_does(backend, head_dim, biased):
    sizes = normal((3, 4, 3, 1), scale=30)
    heads = (normal((3, 4, 3, head_dim)) * sizes).at[2, 1, -1, 5].set(jnp.inf)
    positions, slots = jnp.array([5, 900, 7]), jnp.array([9, 24, 23])  # 24 is padding.
    rope = Rope().cos_sin(positions, head_dim)
    empty = jax.tree.map(jnp.zeros_like, page_shapes((3, 4, 2, 8, head_dim), FLOAT8, biased=biased))
    keys = apply_rope(heads[:, :, 1:2].astype("float32"), rope)[:, :, 0]
    expected = write_pages(empty, keys, heads[:, :, 2].astype("float32"), slots, positions)
    _, got = prepare_heads(heads, (), 0.1, rope, empty, slots, positions, backend=backend)
    np.testing.assert_array_equal(got.positions, expected.positions)
    np.testing.assert_allclose(got.scales, expected.scales, rtol=1e-5)
    assert np.isnan(got.scales).sum() == 1
    differs = (wide(got.values) != wide(expected.values)) & np.isfinite(got.scales)
    assert differs.sum() <= 2  # A tie may round either way.


@on_both
@pytest.mark.parametrize(("parts", "dtype"), [(2, "bfloat16"), (1, "float32")])
def test_a_product_with_gelu_or_a_cap(backend, parts, dtype):
    rows, weights = normal((16, 128)), normal((parts, 40, 128), scale=0.2)
    activation = Activation(gelu=True) if parts == 2 else Activation(cap=3)
    run = functools.partial(matmul, dtype=dtype, backend=backend, activation=activation)
    first, *second = wide(rows) @ wide(weights).swapaxes(1, 2)
    expected = jax.nn.gelu(first) * second[0] if second else 3 * np.tanh(first / 3)
    assert_near(jax.jit(run)(rows, weights)[0], expected, 8e-3 if second else 1e-5)


@on_mosaic
@pytest.mark.parametrize(
    ("experts", "biased", "rule"),
    [(128, False, Rule(8, True)), (64, False, Rule(3, False)), (256, True, Rule(8, True, 8, 4))],
)
def test_the_choice_of_experts_is_the_references_with_ties_too(backend, experts, biased, rule):
    scores = normal((8, experts), "float32").at[1].set(0).at[2, 5::9].set(3)
    bias = (normal((experts,), "float32") > 0) / 4 if biased else None
    (chosen, shares), (expected, their_shares) = (
        choose_experts(scores, bias, rule, backend=each) for each in (backend, "xla")
    )
    np.testing.assert_array_equal(chosen, expected)
    np.testing.assert_allclose(shares, their_shares, rtol=1e-5)


@on_mosaic
@pytest.mark.parametrize(
    ("tokens", "choices", "experts", "float8"),
    [
        (36, 2, 5, True),
        pytest.param(70, 3, 40, False, marks=pytest.mark.slow),
        *(pytest.param(n, 8, 128, n == 640, marks=pytest.mark.gpu) for n in (32, 640, 8192)),
    ],
)
def test_dispatch_gives_the_references_tiles_and_rows(backend, tokens, choices, experts, float8):
    # Expert 0 gets every token and expert 1 none, and some choices name no expert.
    rng, others = np.random.default_rng(0), [-1, *range(2, experts + 1)]
    chosen = np.int32([[*rng.choice(others, choices - 1, False), 0] for _ in range(tokens)])
    x = normal((tokens, 256))
    got = jax.device_get(dispatch(x, chosen, experts, float8=float8, backend=backend))
    expected = reference.dispatch(x, jnp.asarray(chosen), experts, False, backend)
    np.testing.assert_array_equal(got.tiles.table, expected.tiles.table)
    np.testing.assert_array_equal(got.place, expected.place)
    assert got.hit == expected.hit
    used = got.place[(chosen >= 0) & (chosen < experts)]
    rows = wide(got.rows.values[used]) * got.rows.scales[used, None] if float8 else got.rows[used]
    assert_near(rows, wide(expected.rows)[used], 0.04 if float8 else 1e-9)


@on_kernels
@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_layers_on_kernels_give_what_they_give_on_xla(backend, monkeypatch, quantize):

    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
    model = {"model_type": "sdar", "initializer_range": 0.05} | sizes | heads
    dtype = half_precision(backend)
    params = jetjax.init(model, dtype=dtype, quantize=quantize)
    weights = jax.tree.map_with_path(
        lambda path, w: w + normal(w.shape, dtype, 0.3) if "norm" in path[-1].key else w,
        params.weights,
    )
    tokens, ends = jnp.arange(8), jnp.repeat(jnp.array([4, 8]), 4)
    layout = Layout(jnp.zeros((1, 1), int), cut_tiles(ends[-1:], ends, 1), ends, 0 * ends, 0 * ends)

    def run(backend):
        inputs = ModelInputs(tokens, tokens, PagedAttention(layout, tokens, Backends.all(backend)))
        cache = [jnp.zeros((1, 4, 2, 64, 64), dtype)] * 2
        return jax.jit(apply_model, static_argnums=0)(params.config, weights, inputs, cache)

    got, expected = run(backend), run("xla")
    tolerance = 0.1 if quantize else 0.02
    assert_near(got.hidden, wide(expected.hidden), tolerance)
    assert_near(got.cache[1][..., :8, :], wide(expected.cache[1][..., :8, :]), 2 * tolerance)


@on_kernels
def test_a_slice_gives_the_same_bits_as_an_array_of_its_own(backend):
    dtype, whole = half_precision(backend), jnp.abs(normal((512,)))
    rows, heads = normal((8, 256), dtype), normal((2, 4, 3, 64), dtype)
    (narrow, row_scales), weights = to_float8(rows), to_float8(normal((2, 24, 256))).values
    rest = Rope().cos_sin(jnp.arange(2), 64), normal((1, 4, 2, 8, 64), dtype), jnp.arange(2)

    def run(take):
        scales = (row_scales, take(448, 2, 24))
        return (
            add_and_norm(rows, None, take(64, 256), 0.1, float8=False, backend=backend),
            prepare_heads(heads, (take(320, 64), take(384, 64)), 0.1, *rest, backend=backend),
            matmul(narrow, weights, scales, dtype=dtype, backend=backend),
        )

    got = run(lambda start, *shape: Slice(whole, jnp.array([start]), shape))
    expected = run(lambda start, *shape: whole[start : start + np.prod(shape)].reshape(shape))
    jax.tree.map(np.testing.assert_array_equal, got, expected)
