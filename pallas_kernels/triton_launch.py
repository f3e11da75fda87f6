"""The one place where Triton kernels meet JAX. Tests put Triton's interpreter in its stead."""

from typing import Any

import jax
from jaxtyping import Array, Shaped


def launch(
    kernel: Any,
    *arrays: Shaped[Array, "..."],
    out: jax.ShapeDtypeStruct,
    grid: tuple[int, ...],
    num_stages: int = 1,
    **constants: Any,
) -> Shaped[Array, "..."]:
    """Runs `kernel(*arrays, out, **constants)` over `grid` and returns `out`."""
    import jax_triton

    return jax_triton.triton_call(
        *arrays,
        kernel=kernel,
        out_type=out,
        grid=grid,
        name=kernel.__name__,
        num_warps=4,
        num_stages=num_stages,
        backend_options=compiler_options(
            int(jax.local_devices()[0].compute_capability.split(".")[0])
        ),
        **constants,
    )


def compiler_options(generation: int) -> dict[str, Any]:
    """Triton's options for a card of compute capability `generation`.x.

    Triton writes the newest PTX that its own assembler takes, but XLA assembles it, with the one
    from JAX's CUDA. So this asks for a version that is just new enough for the card.
    """
    ptx_version = 83 if generation <= 9 else 90 if generation == 11 else 88
    return {"ptx_version": ptx_version, "enable_fp_fusion": True}
