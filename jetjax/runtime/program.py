"""`Program`: a function of a step, jitted for wherever the model is placed."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax

from jetjax.runtime import disk_cache, process
from jetjax.runtime.compilations import releasable
from pallas_kernels import invariance
from pallas_kernels.backends import Backends

# How many samplers' programs are kept. A notebook can make new samplers without end. A mix of all
# built-in samplers at two block lengths, with and without speculation, needs 170.
MOST_SAMPLER_PROGRAMS = 192

# Compiler options for a GPU.
# XLA's own matmul kernels are slow to tune, and are not batch invariant. Tuning cuBLAS gains
# nothing, and takes a scratch copy of each weight, for which a small card has no room.
# Merging matmuls that share a weight would undo `in_fixed_blocks`.
CUBLAS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_dot_merger_threshold_mb": 0,
}
# Puts loops into the CUDA graph. Otherwise the GPU waits for the host in each of their turns.
LOOPS_IN_GRAPH = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE"}
# A short program's buffers move between calls, so its CUDA graph would be updated each time.
NO_GRAPH = {"xla_gpu_enable_command_buffer": ""}
_FOR_EVERY_PROGRAM = {
    # Otherwise XLA first compiles each fusion alone in two ways, and picks by the clock.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # Otherwise hosts share the tuning, and wait forever for one that found the program on disk.
    "xla_gpu_shard_autotuning": False,
    **invariance.COMPILER_OPTIONS,
}


class Placement(Protocol):
    """Where a program runs. `model/sharding.py` has the implementation."""

    @property
    def device(self) -> Any: ...

    @property
    def mesh(self) -> Any: ...

    @property
    def shards(self) -> Any: ...

    def __hash__(self) -> int: ...

    def sharding(self, name: str = "") -> Any: ...

    def per_device(
        self, function: Callable[..., Any], takes: tuple[Any, ...], gives: Any
    ) -> Callable[..., Any]: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A function of a step, with how it is sharded and compiled.

    `function` takes `Shards`, then arrays, then static arguments, and runs on each device.
    """

    function: Callable[..., Any]
    # How the arrays are sharded, by their names in `model/sharding.py`. "" is replicated.
    # A program that runs the model starts with a function, which names each of the weights.
    takes: tuple[Any, ...]
    gives: Any
    donate: tuple[int, ...]  # Indices of the arrays whose buffers the results may take over.
    options: Mapping[str, Any]  # For XLA's GPU compiler.
    runs_sampler: bool  # Requests choose its static arguments, so only the recent ones are kept.

    def run(self, placement: Placement, *arguments: Any) -> Any:
        return self.jitted(placement, arguments)(*arguments)

    def jitted(self, placement: Placement, arguments: Sequence[Any]) -> Any:
        """The jitted function for these arguments, shared by all engines that are placed alike."""
        if self.runs_sampler:
            return _jit_for_sampler(self, placement, *arguments[len(self.takes) :])
        return _shared_jit(self, placement)


def program(
    *takes: Any,
    gives: Any = "",
    donate: tuple[int, ...] = (),
    options: Mapping[str, Any] = NO_GRAPH,
    runs_sampler: bool = False,
) -> Callable[[Callable[..., Any]], Program]:
    """A decorator that makes a `Program` of a function."""
    return lambda function: Program(function, takes, gives, donate, options, runs_sampler)


def _jit(program: Program, placement: Placement, *_key: Any) -> Any:
    function, takes = program.function, program.takes
    parameters = list(inspect.signature(function).parameters)[1:]
    if on_gpu := placement.device.platform == "gpu":
        process.turn_on_compilation_cache()

    def run(*arguments: Any) -> Any:
        arrays, static = arguments[: len(takes)], arguments[len(takes) :]
        runs_model = callable(takes[0])
        names = (takes[0](arrays[0]), *takes[1:]) if runs_model else takes
        sharded = placement.per_device(
            lambda *own: function(placement.shards, *own, *static), names, program.gives
        )
        has_kernels = any(isinstance(each, Backends) and set(each) != {"xla"} for each in static)
        if runs_model and has_kernels and placement.mesh is None:
            return disk_cache.lowered_once(sharded, "cuda", *arrays)
        return sharded(*arrays)

    run.__name__ = function.__name__
    jitted = jax.jit(
        run,
        static_argnums=range(len(takes), len(parameters)),
        # Left to XLA, results come back under equal shardings of another name, and compile again.
        out_shardings=placement.mesh and jax.tree.map(placement.sharding, program.gives),
        donate_argnums=program.donate,
        compiler_options={**_FOR_EVERY_PROGRAM, **program.options} if on_gpu else None,
    )
    return releasable(jitted)


_shared_jit = functools.cache(_jit)
_jit_for_sampler = functools.lru_cache(maxsize=MOST_SAMPLER_PROGRAMS)(_jit)
