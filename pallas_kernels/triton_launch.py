"""The one place that knows jax-triton. Tests replace `launch` with Triton's interpreter."""

import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.interpreters import partial_eval
from jaxtyping import Array, Shaped

CUSTOM_CALL = "triton_kernel_call_ffi"
FIRST_WITH_FLOAT8 = 89  # The compute capability of Ada, whose tensor cores multiply float8.


def launch(
    kernel: Any,
    *arrays: Shaped[Array, "..."] | None,
    out: Any,
    grid: tuple[int, ...],
    in_place: Sequence[Shaped[Array, "..."] | None] = (),
    num_warps: int = 4,
    num_stages: int = 1,
    **scalars: Any,
) -> Any:
    """Runs `kernel(*arrays, *in_place, *out, **scalars)` over `grid`.

    `out` is a `jax.ShapeDtypeStruct` or a sequence of them, and the result has the same form. With
    `in_place`, the result is a pair whose second item holds those arrays as the kernel left them.

    Each value of a `tl.constexpr` compiles the kernel again, so the size of a pass is never one.
    """
    from jax_triton import triton_lib

    # jax-triton 0.4.1's rule for dead code has jax 0.11's signature. JAX's default rule suits both.
    partial_eval.dce_rules.pop(triton_lib.triton_kernel_call_p, None)
    refs, capability = jax.tree.map(jax.new_ref, in_place), target_capability()
    result = triton_lib.triton_call(
        *arrays,
        *refs,
        kernel=kernel,
        out_type=out,
        grid=grid,
        name=kernel.__name__,
        num_warps=num_warps,
        num_stages=num_stages,
        compute_capability=capability,
        backend_options=compiler_options(capability),
        **scalars,
    )
    return (result, jax.tree.map(jax.freeze, refs)) if in_place else result


def compiler_options(capability: int) -> dict[str, Any]:
    """Triton's options for a card.

    Triton writes the newest PTX that its own assembler takes, but XLA assembles it, with the one
    from JAX's CUDA. So this asks for a version that is just new enough for the card.
    """
    ptx_version = 84 if capability <= 90 else 90 if capability // 10 == 11 else 88
    return {"ptx_version": ptx_version, "enable_fp_fusion": True}


def compute_capability(device: Any) -> int:
    """An NVIDIA GPU's compute capability, such as 89 for 8.9. Any other device has 0."""
    digits = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(digits) if device.platform == "gpu" and digits.isdigit() else 0  # AMD: "gfx90a".


def target_capability() -> int:
    """The compute capability that kernels are compiled for."""
    return compute_capability(jax.local_devices()[0])


def multiplies_float8() -> bool:
    return target_capability() >= FIRST_WITH_FLOAT8


def installation_fault() -> str | None:
    """What keeps jax-triton from working, if anything does."""
    try:
        bridge = importlib.import_module("jax_triton.triton_lib")
    except (ImportError, AttributeError) as error:  # The latter when it does not match jax.
        return f"needs jax-triton, which the triton, cuda12 and cuda13 extras install ({error})"
    # With a triton that is too old, as torch may install, it loads a stub and fails much later.
    if isinstance(getattr(bridge, "cb", None), SimpleNamespace):
        return "needs triton 3.7 or later, as jax-triton does"
    return None
