"""Which backends can run on a device, and why the others cannot."""

import importlib
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Backend = Literal["mosaic", "triton", "xla"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)  # Fastest first.
TILE_ROWS = 64  # Query rows in one attention program: what one wgmma instruction takes.


class Problem(NamedTuple):
    """What the kernels will be asked to do."""

    dtype: DTypeLike
    head_dims: tuple[int, ...]  # Of all kinds of layer.
    group_size: int  # The largest.
    page_size: int
    expert_shape: tuple[int, ...] = ()  # Of one expert's matrix, as one device holds it.
    float8_cache: bool = False
    biased: bool = False  # Whether keys and values have biases, which a float8 cache leaves out.


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose_backend(requested: Backend | Literal["auto"], device: Any, problem: Problem) -> Choice:
    """The requested backend, or for `"auto"` the fastest one that can run `problem`."""
    if requested != "auto":
        if obstacle := _obstacle(requested, device, problem):
            raise ValueError(f"backend={requested!r} cannot run: it {obstacle}")
        return Choice(requested, "it was asked for")
    passed_over = []
    for backend in BACKENDS:
        if not (obstacle := _obstacle(backend, device, problem)):
            break
        passed_over.append(f"{backend} {obstacle}")
    return Choice(backend, "; ".join(passed_over) or f"{device.device_kind} is a Hopper GPU")


def count_cores() -> int:
    """The multiprocessors of a GPU. An H200's, where there is none to ask."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def implementation(package: str, backend: Backend) -> ModuleType:
    """An operation's module for `backend`. Imported late, since Triton is optional."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    return importlib.import_module(f"{package}.{'reference' if backend == 'xla' else backend}")


def _obstacle(backend: Backend, device: Any, problem: Problem) -> str | None:
    if backend == "xla":
        return None
    capability = str(getattr(device, "compute_capability", ""))
    if device.platform != "gpu" or not capability[:1].isdigit():  # AMD's read "gfx90a".
        return f"needs an NVIDIA GPU, not {device.device_kind}"
    if problem.group_size > TILE_ROWS:
        return f"takes at most {TILE_ROWS} query heads per KV head, not {problem.group_size}"
    check = _mosaic_obstacle if backend == "mosaic" else _triton_obstacle
    return check(int(capability.split(".")[0]), device.device_kind, problem)


def _mosaic_obstacle(generation: int, card: str, problem: Problem) -> str | None:
    if generation != 9:
        return f"needs a Hopper GPU, not {card}"
    if jax.__version_info__ >= (0, 12):  # It refuses the kernels' narrow stores to global memory.
        return f"needs jax 0.11, which the cuda12 and cuda13 extras install, not {jax.__version__}"
    if (dtype := jnp.dtype(problem.dtype).name) not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16 weights, not {dtype}"
    if others := set(problem.head_dims) - {64, 128, 256, 512}:
        return f"needs a head size of 64, 128, 256 or 512, not {min(others)}"
    if problem.float8_cache and problem.biased and max(problem.head_dims) > 128:
        return "adds biases to a float8 cache only up to a head size of 128"
    if problem.page_size % (grain := 64 if problem.float8_cache else 8):
        return f"needs a page_size that is a multiple of {grain}, not {problem.page_size}"
    if any(size % 32 for size in problem.expert_shape):
        return f"needs expert sizes that are multiples of 32, not {problem.expert_shape}"
    return None


def _triton_obstacle(generation: int, card: str, problem: Problem) -> str | None:
    if generation < 8:
        return f"needs an Ampere GPU or a later one, not {card}"
    if others := set(problem.head_dims) - {16, 32, 64, 128}:
        return f"needs a head size of 16, 32, 64 or 128, not {min(others)}"
    try:
        bridge = importlib.import_module("jax_triton.triton_lib")
    except (ImportError, AttributeError) as error:  # The latter when it does not match jax.
        return f"needs jax-triton, which the cuda12 and cuda13 extras install ({error})"
    # With a triton that is too old, as torch may install, it loads a stub and fails much later.
    if isinstance(getattr(bridge, "cb", None), SimpleNamespace):
        return "needs triton 3.7 or later, as jax-triton does"
    return None
