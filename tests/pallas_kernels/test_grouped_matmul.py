import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grouped_matmul import sort_into_tiles
from pallas_kernels.norm import to_float8
from tests.conftest import ON_GPU
from tests.pallas_kernels.cases import products

TOLERANCE = {"float32": 1e-5, "float16": 0.004, "bfloat16": 0.03}


def plainly(tokens, weights, groups, xp=np, gelu=False):
    every = xp.einsum("tf,gpcf->ptgc", tokens, weights)
    first, *second = every[:, np.arange(len(groups))[:, None], groups % len(weights)]
    gate = 1 / (1 + xp.exp(-first))
    if gelu:
        gate = (1 + xp.tanh(np.sqrt(2 / np.pi) * (first + 0.044715 * first**3))) / 2
    product = first * gate * second[0] if second else first
    return xp.where(((groups >= 0) & (groups < len(weights)))[..., None], product, 0)


def make_case(tokens, shape, dtype, choices=2):
    """Group 0 gets every token, group 1 gets none, and some choices name no group."""
    rng = np.random.default_rng(0)
    others = [-1, *range(2, shape[0] + 1)]
    groups = np.int32([[0, *rng.choice(others, choices - 1, replace=False)] for _ in range(tokens)])
    weights = rng.standard_normal(shape, np.float32) / np.sqrt(shape[-1])
    rows = rng.standard_normal((tokens, shape[-1]))
    return jnp.asarray(rows, dtype), jnp.asarray(weights, dtype), groups


def check(backend, tokens, weights, groups, *, float8=False, gelu=False):
    def exact(array):
        values, scales = jax.jit(to_float8)(array)
        return np.float64(values) * np.float64(scales)[..., None] if float8 else np.float64(array)

    run = functools.partial(products, backend, float8=float8, gelu=gelu)
    got = jax.jit(run)(tokens, weights, groups)
    expected = plainly(exact(tokens), exact(weights), groups, gelu=gelu)
    tolerance = TOLERANCE[tokens.dtype.name]
    np.testing.assert_allclose(np.float64(got), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("tokens", "shape"), [(70, (5, 2, 96, 320)), (130, (3, 1, 128, 96)), (1, (4, 2, 32, 64))]
)
def test_against_float64(backend, tokens, shape):
    # Triton's interpreter gets bfloat16 products wrong.
    dtype = "bfloat16" if backend == "mosaic" or (ON_GPU and backend == "triton") else "float32"
    check(backend, *make_case(tokens, shape, dtype))


@pytest.mark.parametrize(("shape", "gelu"), [((4, 2, 160, 256), True), ((3, 1, 64, 192), False)])
def test_float8_and_gelu(backend, shape, gelu):
    tokens, weights, groups = make_case(70, shape, "bfloat16")
    sizes = jnp.linspace(0.1, 2, len(tokens), dtype="bfloat16")[:, None]
    check(backend, tokens * sizes, weights, groups, float8=True, gelu=gelu)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "float8"), [("bfloat16", False), ("float16", False), ("bfloat16", True)]
)
@pytest.mark.parametrize(("tokens", "shape"), [(48, (16, 2, 768, 2048)), (600, (16, 1, 2048, 768))])
def test_experts_of_real_size(backend, tokens, shape, dtype, float8):
    check(backend, *make_case(tokens, shape, dtype, choices=8), float8=float8)


@pytest.mark.gpu
@pytest.mark.usefixtures("as_on_ampere")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("tokens", [48, 600])
def test_float8_experts_without_float8_arithmetic(backend, tokens):
    check(backend, *make_case(tokens, (16, 2, 768, 2048), "bfloat16", choices=8), float8=True)


def test_xla_takes_many_tiles_at_once_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr("pallas_kernels.grouped_matmul.reference.MOST_GATHERED", 4 * 2 * 96 * 320)
    check("xla", *make_case(70, (5, 2, 96, 320), "float32"), float8=True)


@pytest.mark.parametrize("backend", ["xla", "mosaic", "triton"])
def test_every_row_gets_a_place_of_its_own_however_the_groups_are_filled(backend):
    rng = np.random.default_rng(0)
    sort = jax.jit(functools.partial(sort_into_tiles, num_groups=8, backend=backend))
    for skew in (0.01, 0.1, 1, 10) * 10:
        odds = rng.dirichlet([skew] * 8) + 1e-9
        groups = np.int32([rng.choice(8, 3, False, odds / odds.sum()) for _ in range(65)])
        tiles, source, place, sizes = jax.device_get(sort(groups))
        served = np.full(len(source), -1)
        for group, first, count in tiles.table:
            assert first + tiles.size <= len(source)
            served[first : first + min(count, tiles.size)] = group
        np.testing.assert_array_equal(served[place], groups)
        np.testing.assert_array_equal(source[place], np.indices(groups.shape)[0])
        np.testing.assert_array_equal(sizes, np.bincount(groups.ravel(), minlength=8))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_gradient_of_the_reference(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr("pallas_kernels.grouped_matmul.reference.MOST_GATHERED", 4 * 2 * 8 * 16)
    tokens, weights, groups = make_case(20, (4, 2, 8, 16), "float32")

    def gradient(function):
        loss = lambda *arrays: (function(*arrays, groups) ** 2).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(tokens, weights)

    with jax.default_matmul_precision("highest"):
        expected = gradient(functools.partial(plainly, xp=jnp))
    for got, want in zip(gradient(functools.partial(products, "xla")), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
