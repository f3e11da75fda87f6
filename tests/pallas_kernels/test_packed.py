"""Weights of four bits: their layout, rounding to them, and the matmuls that read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.matmul import Packed, matmul
from pallas_kernels.matmul.activation import SILU
from pallas_kernels.matmul.packed import to_int4
from tests.conftest import ON_GPU
from tests.pallas_kernels.cases import (
    MOSAIC,
    TRITON,
    half_precision,
    normal,
    on_kernels,
    packed_weights,
    products,
)

on_all = pytest.mark.parametrize("backend", ["xla", *MOSAIC, *TRITON], indirect=True)


def exact_product(rows, matrices):
    sums = np.float64(rows) @ np.float64(matrices).swapaxes(1, 2)
    return np.asarray(SILU.in_xla(list(np.float32(sums))))


def assert_near(got, expected):
    errors = np.linalg.norm(np.float32(got) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < 0.01


@pytest.mark.parametrize("xp", [np, jnp])
def test_the_layout(xp):
    values, scales = np.uint8([[[0x21, 0xF8, 0x07, 0x9C]]]), xp.asarray([[[1.0]], [[10.0]]])
    integers = Packed(xp.asarray(values.view(np.int8)), scales, xp.asarray(np.int8([[[0]], [[2]]])))
    assert integers.dequantize("float32").tolist() == [[[1, 2, -8, -1, 50, -20, -60, -90]]]
    floats = Packed(xp.asarray(values), scales, None)
    assert floats.dequantize("float32").tolist() == [[[0.5, 1, 0, -6, 60, 0, -20, -5]]]


def test_rounding_errs_by_half_a_step_at_most_and_keeps_zeros_and_faults():
    weights = np.array(normal((2, 1, 5, 64), "float32"))
    weights[0, 0, 0], weights[0, 0, 1], weights[0, 0, 2, 5] = 0, np.abs(weights[0, 0, 1]) + 1, 0
    packed = to_int4(jnp.asarray(weights), 32, "float32")
    errors = np.abs(packed.dequantize("float32") - weights).reshape(2, 1, 5, 2, 32)
    groups = weights.reshape(errors.shape)
    steps = (groups.max(axis=-1).clip(min=0) - groups.min(axis=-1).clip(max=0)) / 15
    assert (errors.max(axis=-1) <= 0.501 * steps).all()
    assert errors[0, 0, 2, 0, 5] == 0
    weights[1, 0, 0, 40] = np.nan
    assert np.isnan(to_int4(jnp.asarray(weights), 32, "float32").dequantize("float32")[1, 0, 0, 40])


@on_kernels
@pytest.mark.parametrize("e2m1", [False, True])
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_a_kernel_unpacks_every_weight_exactly(backend, dtype, e2m1):
    weights = packed_weights((1, 80, 96), dtype, 16, e2m1=e2m1)
    if not e2m1:  # GPTQ's zeros can lie one step above the highest nibble.
        weights = weights._replace(zeros=weights.zeros.at[0, 0, 0].set(8))
    run = jax.jit(lambda *both: matmul(*both, dtype=dtype, backend=backend))
    got = run(jnp.eye(96, dtype=dtype), weights)[0].T
    np.testing.assert_array_equal(np.float32(got), np.float32(weights.dequantize(dtype)[0]))


@on_all
@pytest.mark.parametrize(
    ("count", "shape", "group_size", "e2m1"),
    [
        (3, (1, 80, 2080), 32, False),
        (70, (2, 144, 256), 128, False),
        # Mosaic cannot tile these three, and unpacks them beforehand.
        (3, (1, 72, 2080), 32, False),
        (70, (2, 24, 256), 128, False),
        (20, (2, 24, 48), 16, True),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (16, (2, 12_288, 4096), 32, False),
                (640, (1, 4096, 12_288), 128, False),
                (200, (1, 2816, 2112), 16, True),
                (4096, (1, 1056, 128), 128, False),
            ]
        ),
    ],
)
def test_a_dense_product(backend, count, shape, group_size, e2m1):
    dtype = half_precision(backend)
    rows = normal((count, shape[-1]), dtype)
    weights = packed_weights(shape, dtype, group_size, e2m1=e2m1)
    run = jax.jit(lambda *both: matmul(*both, dtype=dtype, backend=backend, split=True))
    got = np.float32(run(rows, weights)).sum(axis=0)
    assert_near(got, exact_product(rows, weights.dequantize(dtype)))


@on_all
@pytest.mark.parametrize(("parts", "e2m1"), [(2, False), (1, True)])
def test_a_grouped_product(backend, parts, e2m1):
    dtype = half_precision(backend)
    columns = 96 if backend == "mosaic" else 24  # Mosaic's kernel needs at least 64.
    count, shape = (600, (8, parts, 704, 704)) if ON_GPU else (9, (3, parts, columns, 96))
    rows, weights = normal((count, shape[-1]), dtype), packed_weights(shape, dtype, 32, e2m1=e2m1)
    groups = np.int32(np.random.default_rng(0).random((count, shape[0])).argsort()[:, :2])
    got = jax.jit(products, static_argnums=0)(backend, rows, weights, groups)
    by_group = np.stack([exact_product(rows, each) for each in weights.dequantize(dtype)], axis=1)
    assert_near(got, np.take_along_axis(by_group, groups[..., None], axis=1))
