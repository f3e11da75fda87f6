"""The kernels that only Mosaic has: the dense product, the norm, and preparing the heads."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jetjax
from jetjax.model import layer
from jetjax.model.attention import PagedAttention
from jetjax.model.rope import Rope, rotate
from jetjax.model.transformer import Transformer
from pallas_kernels.attention import Layout, cut_tiles, prepare_heads, write_pages
from pallas_kernels.matmul import matmul, mosaic
from pallas_kernels.matmul.tiling import Tiling, choose_tiling
from pallas_kernels.norm import add_and_norm, rms_norm, round_rows, to_float8

MOSAIC = ["mosaic-interpreted", pytest.param("mosaic", marks=pytest.mark.gpu)]
on_mosaic = pytest.mark.parametrize("backend", MOSAIC, indirect=True)
on_both = pytest.mark.parametrize("backend", ["xla", *MOSAIC], indirect=True)


def normal(shape, dtype="bfloat16", scale=1.0):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return jnp.asarray((scale * values).astype(jnp.dtype(dtype)))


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


def test_every_tiling_fits_a_multiprocessor():
    shapes = [(1, 6144, 2560), (1, 576, 1536), (2, 9728, 2560), (2, 18_944, 3584), (1, 8, 128)]
    for rows, (parts, *shape), itemsize in itertools.product((8, 96, 640, 8192), shapes, (1, 2)):
        tiling = choose_tiling(rows, parts, *shape, itemsize, 8 if parts == 1 else 1, 132)
        height, width = max(tiling.rows, 64), parts * tiling.columns
        buffers = tiling.stages * (height + width) * tiling.depth * itemsize
        assert buffers + 2 * height * tiling.piece < 227 * 1024
        assert height * width / (128 * tiling.warpgroups) <= 192  # Registers for the sums.
        assert tiling.stages >= 3
        assert tiling.piece <= tiling.columns <= shape[0]
        assert tiling.splits * tiling.depth <= shape[1]


@on_both
@pytest.mark.parametrize(("splits", "float8"), [(0, False), (3, False), (2, True)])
def test_add_and_norm(backend, splits, float8):
    rows, scale = normal((3, 768)).at[1].multiply(100), normal((768,))
    updates = normal((splits, 3, 768)) if splits else None
    run = functools.partial(add_and_norm, epsilon=0.5, float8=float8, backend=backend)
    total, normed = jax.jit(run)(rows, updates, scale)
    expected = wide(rows) + (wide(updates).sum(axis=0) if splits else 0)
    assert_near(total, expected)
    expected *= wide(scale) / np.sqrt((expected**2).mean(axis=1, keepdims=True) + 0.5)
    if float8:
        normed = wide(normed.values) * wide(normed.scales)[:, None]
    assert_near(normed, expected, 0.04 if float8 else 6e-3)


@on_both
def test_rounding_scales_each_row_and_keeps_zeros_and_faults(backend):
    rows = normal((4, 512)) * jnp.array([[1e-6], [3e4], [0], [1]], "bfloat16")
    rounded = jax.jit(functools.partial(round_rows, backend=backend))(rows.at[3, 7].set(jnp.inf))
    restored = wide(rounded.values.astype("float32") * rounded.scales[:, None])
    assert_near(restored[:2], wide(rows[:2]), 0.04)
    assert np.abs(wide(rounded.values[:2])).max(axis=1).tolist() == [448, 448]
    assert not restored[2].any()
    assert not np.isfinite(restored[3, 7])


@on_mosaic
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "normed"), [(8, 4, 128, True), (4, 1, 64, False)]
)
def test_preparing_heads_equals_norm_rotation_and_write(backend, kv_heads, group, head_dim, normed):
    heads = normal((3, kv_heads, group + 2, head_dim)).at[2, 1, -1, 5].set(jnp.inf)
    norms = tuple(normal((2, head_dim))) if normed else ()
    rotation = Rope().rotation(jnp.array([0, 900, 7]), head_dim)
    pages, slots = normal((3, kv_heads, 2, 8, head_dim)), jnp.array([9, 24, 23])  # 24 is padding.

    *pair, values = jnp.split(heads.astype("float32"), [group, group + 1], axis=2)
    if normed:
        pair = [rms_norm(*each, 0.1) for each in zip(pair, norms, strict=True)]
    queries, keys = (rotate(each, rotation) for each in pair)
    expected = queries, write_pages(pages.astype("float32"), keys[:, :, 0], values[:, :, 0], slots)
    got = prepare_heads(heads, norms, 0.1, rotation, pages, slots)
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(wide(one), other, rtol=2**-8, atol=1e-5)


@on_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_layers_on_mosaic_give_what_they_give_on_xla(backend, monkeypatch, quantize):
    monkeypatch.setattr(layer, "SMALL_PASS", 0)  # Interpreters are slow, so the pass is small.
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
    model = {"model_type": "sdar", "initializer_range": 0.05} | sizes | heads
    params = jetjax.init(model, dtype="bfloat16", quantize=quantize)
    weights = jax.tree.map_with_path(
        lambda path, w: w + normal(w.shape, scale=0.3) if "norm" in path[-1].key else w,
        params.weights,
    )
    tokens, ends = jnp.arange(8), jnp.repeat(jnp.array([4, 8]), 4)
    layout = Layout(jnp.zeros((1, 1), int), cut_tiles(ends[-1:], ends, 1), ends, 0 * ends, 0 * ends)

    def run(backend):
        inputs = (tokens, tokens, PagedAttention(layout, tokens, backend))
        cache = [jnp.zeros((1, 4, 2, 64, 64), "bfloat16")] * 2
        return jax.jit(Transformer(params.config).apply)({"params": weights}, *inputs, cache)

    got, expected = run(backend), run("xla")
    tolerance = 0.1 if quantize else 0.02
    assert_near(got.hidden, wide(expected.hidden), tolerance)
    assert_near(got.cache[1][..., :8, :], wide(expected.cache[1][..., :8, :]), 2 * tolerance)
