"""The work on each row between two matmuls: the residual sum, RMS norm and rounding to float8."""

from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, implementation
from pallas_kernels.norm.reference import FLOAT8, Quantized, rms_norm, to_float8
from pallas_kernels.slices import Vector, read

__all__ = [
    "FLOAT8",
    "Quantized",
    "add_and_norm",
    "fits_a_warpgroup",
    "quantize_rows",
    "rms_norm",
    "to_float8",
]

_THREADS = 128
_LONGEST_ROW = 160 * _THREADS  # A program holds its row in registers.
_LONGEST_SHORT_ROW = 72 * 32  # Of which a program holds four.

type Rows = Float[Array, "rows features"]


def add_and_norm(
    rows: Rows,
    updates: Float[Array, "splits rows features"] | None,
    scale: Vector,
    epsilon: float,
    *,
    float8: bool,
    backend: Backend,
) -> tuple[Rows, Rows | Quantized]:
    """`rows` plus all of `updates`, and the norm of that sum."""
    backend = _backend_for(rows, backend)
    scale = scale if backend == "mosaic" else read(scale)
    return implementation(__name__, backend).add_and_norm(rows, updates, scale, epsilon, float8)


def quantize_rows(rows: Rows, *, backend: Backend) -> Quantized:
    features = rows.shape[1]
    if backend == "mosaic" and features % 64 == 0 and features <= _LONGEST_SHORT_ROW:
        return implementation(__name__, backend).quantize_short_rows(rows)
    return implementation(__name__, _backend_for(rows, backend)).quantize_rows(rows)


def _backend_for(rows: Rows, backend: Backend) -> Backend:
    """`backend` if its kernel suits these rows. Else XLA, whose own kernels are nearly as fast."""
    suits = fits_a_warpgroup(rows) if backend == "mosaic" else rows.shape[1] <= _LONGEST_ROW
    return backend if suits else "xla"


def fits_a_warpgroup(rows: Rows) -> bool:
    """Whether a Mosaic program can share one of these rows evenly among its threads."""
    return rows.shape[1] % (2 * _THREADS) == 0 and rows.shape[1] <= _LONGEST_ROW
