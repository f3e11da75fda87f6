"""The work on each row in Pallas Mosaic GPU: one warpgroup to a row, or a warp to a short one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.mosaic_parts import (
    LANES,
    WARPS,
    Index,
    Ref,
    across,
    load,
    load_row,
    overlap_launch,
    store,
    vector_ref,
    warp_rows,
)
from pallas_kernels.norm.reference import FLOAT8, Quantized, scale_for
from pallas_kernels.slices import Vector

type Rows = Float[Array, "rows features"]


@functools.partial(jax.jit, static_argnums=(3, 4))  # So that each shape is lowered once.
def add_and_norm(
    rows: Rows,
    updates: Float[Array, "splits rows features"] | None,
    scale: Vector,
    epsilon: float,
    float8: bool,
) -> tuple[Rows, Rows | Quantized]:
    def kernel(row: Index, rows_ref: Ref, updates_ref: Ref, scale_ref: Ref, *out: Ref) -> None:
        total, weights = load_row(rows_ref.at[row]), load_row(scale_ref)
        for split in range(0 if updates is None else len(updates)):
            total += load_row(updates_ref.at[split, row])
        if updates is not None:
            out[0][row] = narrow = total.astype(rows.dtype)
            total, out = narrow.astype(jnp.float32), out[1:]
        normed = total * lax.rsqrt((total * total).sum() * (1 / len(total)) + epsilon) * weights
        if float8:
            _store_quantized(row, normed, *out)
        else:
            out[0][row] = normed.astype(rows.dtype)

    same = jax.ShapeDtypeStruct(rows.shape, rows.dtype)
    results = _quantized_types(rows) if float8 else (same,)
    if updates is None:
        total, normed = rows, _for_each_row("norm", kernel, results, rows, None, scale)
    else:
        results = (same, *results)
        total, *normed = _for_each_row("add_and_norm", kernel, results, rows, updates, scale)
    return total, Quantized(*normed) if float8 else normed[0]


@jax.jit
def quantize_rows(rows: Rows) -> Quantized:
    def kernel(row: Index, rows_ref: Ref, *out: Ref) -> None:
        _store_quantized(row, load_row(rows_ref.at[row]), *out)

    return Quantized(*_for_each_row("quantize_rows", kernel, _quantized_types(rows), rows))


@jax.jit
def quantize_short_rows(rows: Rows) -> Quantized:
    count = len(rows)
    rows = jnp.pad(rows, ((0, -count % WARPS), (0, 0)))
    layout = warp_rows(math.gcd(rows.shape[1] // LANES, 8))

    def kernel(program: Index, rows_ref: Ref, values_ref: Ref, scales_ref: Ref) -> None:
        own = pl.ds(program * WARPS, WARPS)
        values = load(rows_ref.at[own], layout).astype(jnp.float32)
        scales = scale_for(jnp.abs(values).max(axis=1))
        store(scales_ref.at[own], scales)
        store(values_ref.at[own], (values * across(1 / scales, values)).astype(FLOAT8))

    types = _quantized_types(rows)
    values, scales = _for_each_row("quantize_rows", kernel, types, rows, at_once=WARPS)
    return Quantized(values[:count], scales[:count])


def _quantized_types(rows: Rows) -> tuple[jax.ShapeDtypeStruct, ...]:
    return jax.ShapeDtypeStruct(rows.shape, FLOAT8), jax.ShapeDtypeStruct(rows.shape[:1], "float32")


def _store_quantized(
    row: Index, values: Float[Array, "features"], values_ref: Ref, scales_ref: Ref
) -> None:
    scales_ref[row] = scale = scale_for(jnp.abs(values).max())
    values_ref[row] = (values * (1 / scale)).astype(FLOAT8)


def _for_each_row(
    name: str,
    kernel: Callable[..., None],
    results: Any,
    *inputs: Any,
    at_once: int = 1,
) -> Any:
    def run(*refs: Ref) -> None:
        refs = tuple(map(vector_ref, refs))
        overlap_launch()
        kernel(lax.axis_index("row"), *refs)

    return plgpu.kernel(
        run,
        out_type=results,
        grid=(len(inputs[0]) // at_once,),
        grid_names=("row",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*inputs)
