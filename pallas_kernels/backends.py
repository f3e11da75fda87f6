"""Which backend runs each operation on a device, and why a faster one cannot."""

import importlib
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import triton_launch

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
    quantize: str | None = None  # The weights' format: "fp8" or "int4".


class Backends(NamedTuple):
    """The backend of each operation."""

    attention: Backend
    experts: Backend  # Routing and the grouped matmuls.
    matmul: Backend  # The dense ones.
    norm: Backend  # Also RoPE with the write to the cache, and quantizing activations.
    sampling: Backend

    @classmethod
    def all(cls, backend: Backend) -> Self:
        return cls._make([backend] * len(cls._fields))


class Choice(NamedTuple):
    backends: Backends
    reason: str

    @property
    def backend(self) -> Backend:
        """The one name that stands for the choice: attention's backend."""
        return self.backends.attention

    def __str__(self) -> str:
        named = self.backends._asdict().items()
        others = [f"{name} on {backend}" for name, backend in named if backend != self.backend]
        return f"{', '.join([self.backend, *others])}, because {self.reason}"


def choose_backend(requested: Backend | Literal["auto"], device: Any, problem: Problem) -> Choice:
    """The requested backend, or for `"auto"` the fastest one that can run each operation."""
    chosen: dict[str, Backend] = {}
    passed_over: dict[str, None] = {}  # An ordered set.
    for operation in Backends._fields:
        for backend in BACKENDS if requested == "auto" else (requested, "xla"):
            if obstacle := _obstacle(backend, operation, device, problem):
                if requested != "auto":
                    raise ValueError(f"backend={requested!r} cannot run: it {obstacle}")
                passed_over[f"{backend} {obstacle}"] = None
            elif (backend, operation) != ("triton", "matmul") or has_narrow_weights(problem):
                chosen[operation] = backend
                break
    if requested != "auto":
        return Choice(Backends(**chosen), "it was asked for")
    reason = "; ".join(passed_over) or f"{device.device_kind} is a Hopper GPU"
    return Choice(Backends(**chosen), reason)


def has_narrow_weights(problem: Problem) -> bool:
    """Whether the weights have 16 bits or fewer. Dense matmuls in float32 are left to cuBLAS."""
    return problem.quantize == "fp8" or jnp.dtype(problem.dtype).itemsize == 2


def converts_weights(device: Any, problem: Problem) -> bool:
    """Whether XLA would convert a GPU's quantized weights to 16 bits in every pass."""
    capability = triton_launch.compute_capability(device)
    if problem.quantize == "fp8":
        return 0 < capability < triton_launch.FIRST_WITH_FLOAT8
    return bool(problem.quantize and capability)


def count_cores() -> int:
    """The multiprocessors of a GPU. An H200's, where there is none to ask."""
    return getattr(jax.local_devices()[0], "core_count", 132)


def implementation(package: str, backend: Backend) -> ModuleType:
    """An operation's module for `backend`. Imported late, since Triton is optional."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    return importlib.import_module(f"{package}.{'reference' if backend == 'xla' else backend}")


def _obstacle(backend: Backend, operation: str, device: Any, problem: Problem) -> str | None:
    if backend == "xla":
        return None
    capability, card = triton_launch.compute_capability(device), device.device_kind
    if not capability:
        return f"needs an NVIDIA GPU, not {card}"
    if operation == "attention" and problem.group_size > TILE_ROWS:
        return f"takes at most {TILE_ROWS} query heads per KV head, not {problem.group_size}"
    check = _mosaic_obstacle if backend == "mosaic" else _triton_obstacle
    return check(operation, capability, card, problem)


def _mosaic_obstacle(operation: str, capability: int, card: str, problem: Problem) -> str | None:
    if capability != 90:
        return f"needs a Hopper GPU, not {card}"
    if (dtype := jnp.dtype(problem.dtype).name) not in ("bfloat16", "float16"):
        return f"needs bfloat16 or float16 weights, not {dtype}"
    if operation == "experts" and problem.quantize == "int4" and 32 in problem.expert_shape:
        return f"needs sizes of at least 64 for 4-bit experts, not {problem.expert_shape}"
    if operation == "experts" and any(size % 32 for size in problem.expert_shape):
        return f"needs expert sizes that are multiples of 32, not {problem.expert_shape}"
    if operation != "attention":
        return None
    if others := set(problem.head_dims) - {64, 128, 256, 512}:
        return f"needs a head size of 64, 128, 256 or 512, not {min(others)}"
    if problem.float8_cache and problem.biased and max(problem.head_dims) > 128:
        return "adds biases to a float8 cache only up to a head size of 128"
    if problem.page_size % (grain := 64 if problem.float8_cache else 8):
        return f"needs a page_size that is a multiple of {grain}, not {problem.page_size}"
    return None


def _triton_obstacle(operation: str, capability: int, card: str, problem: Problem) -> str | None:
    if capability < 80:
        return f"needs an Ampere GPU or a later one, not {card}"
    dtype = jnp.dtype(problem.dtype)
    if operation == "experts" and problem.quantize == "int4" and dtype.itemsize > 2:
        return f"needs bfloat16 or float16 for 4-bit experts, not {dtype.name}"
    if operation == "attention":
        largest = 512 if dtype.itemsize == 2 else 128  # Shared memory's limit.
        if others := [n for n in problem.head_dims if n.bit_count() > 1 or not 16 <= n <= largest]:
            sizes = f"a power of two from 16 to {largest} in {dtype.name}"
            return f"needs a head size that is {sizes}, not {min(others)}"
    return triton_launch.installation_fault()
