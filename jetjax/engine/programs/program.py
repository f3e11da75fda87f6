"""`Program`: a function of a step, jitted for wherever the model is placed."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jetjax.engine.programs import disk_cache
from jetjax.model.sharding import Placement
from jetjax.model.weights import weight_names

# Compiler options for a GPU.
# XLA's own matmul kernels beat cuBLAS on a few tokens only, and are slow to tune.
CUBLAS = {"xla_gpu_enable_triton_gemm": False}
# A short program's buffers move between calls, so its CUDA graph would be updated each time.
NO_GRAPH = {"xla_gpu_enable_command_buffer": ""}


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`function` takes `Shards`, then arrays, then static arguments, and runs on each device."""

    function: Callable[..., Any]
    # How the arrays are sharded, by their names in `model/sharding.py`. "" is replicated.
    takes: tuple[Any, ...]
    gives: Any
    donate: tuple[int, ...]
    options: Mapping[str, Any]
    runs_sampler: bool  # It holds the user's code.

    def on(self, placement: Placement) -> Any:
        """The jitted function, shared by all engines that are placed alike."""
        return _jit(self, placement)


def program(
    *takes: Any,
    gives: Any = "",
    donate: tuple[int, ...] = (),
    options: Mapping[str, Any] = NO_GRAPH,
    runs_sampler: bool = False,
) -> Callable[[Callable[..., Any]], Program]:
    """A decorator that makes a `Program` of a function."""
    return lambda function: Program(function, takes, gives, donate, options, runs_sampler)


@functools.cache
def _jit(program: Program, placement: Placement) -> Any:
    function, takes = program.function, program.takes
    if on_gpu := placement.device.platform == "gpu":
        disk_cache.turn_on()

    def run(*arguments: Any) -> Any:
        arrays, static = arguments[: len(takes)], arguments[len(takes) :]
        names = (weight_names(arrays[0]), *takes[1:]) if takes[0] == "weights" else takes
        sharded = placement.per_device(
            lambda *own: function(placement.shards, *own, *static), names, program.gives
        )
        # A jaxpr does not show all that a user's code depends on, so it cannot key that code.
        if "mosaic" in static and placement.mesh is None and not program.runs_sampler:
            return disk_cache.lowered_once(sharded, "cuda", *arrays)
        return sharded(*arrays)

    run.__name__ = function.__name__
    return jax.jit(
        run,
        static_argnums=range(len(takes), len(inspect.signature(function).parameters) - 1),
        # Left to XLA, results come back under equal shardings of another name, and compile again.
        out_shardings=placement.mesh and jax.tree.map(placement.sharding, program.gives),
        donate_argnums=program.donate,
        keep_unused=True,  # A donated buffer that is only overwritten must still be reused.
        compiler_options=dict(program.options) if on_gpu else None,
    )
