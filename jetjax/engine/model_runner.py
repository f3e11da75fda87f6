"""Holds the model and its state on the device, and launches programs without waiting for them."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, UInt32

from jetjax.engine.gaps import Spacers, leave_gaps
from jetjax.engine.resolved_config import ResolvedConfig
from jetjax.engine.sizing import cache_shapes
from jetjax.engine.slots import Edits
from jetjax.engine.step import forward
from jetjax.engine.step.state import DeviceState, edit, write_allowed
from jetjax.model.params import Params
from jetjax.model.placed import PlacedWeights
from jetjax.model.sharding import bytes_on_a_device, put
from jetjax.runtime import memory
from jetjax.runtime.background import Job, compiler_for, shapes_of, start_compiling
from jetjax.runtime.program import Program
from pallas_kernels.attention import Pages

type Call = tuple[Any, ...]  # A program, and then its arguments.

MIN_MASK_ROWS = 32  # The fewest vocabulary masks that one launch writes.
_EDITS_AT_ONCE = 2048
_KEPT_UPLOADS = 64
_CACHE_ADVICE = (
    "In the engine's settings (EngineConfig or --engine), lower memory_fraction or num_pages"
)

compile_log = logging.getLogger("jetjax.compile")


class KVCache:
    """The pages of each layer. Every pass donates them and puts its results in their place."""

    def __init__(self, params: Params, config: ResolvedConfig) -> None:
        self._shapes, self._placement = [], config.placement
        self._sharding = config.placement.sharding("cache")
        for layer in range(params.config.num_hidden_layers):
            pages = config.sliding_pages if params.config.slides(layer) else config.num_pages
            self._shapes.append(cache_shapes(params, config, layer, config.replicas * pages))
        self.layers: list[Pages] = []
        self._spacers: Spacers = []

    @property
    def num_bytes(self) -> int:
        """The cache's size on one device."""
        arrays = jax.tree.leaves(self._shapes)
        return sum(bytes_on_a_device(each.shape, each.dtype, self._sharding) for each in arrays)

    def allocate(self) -> None:
        """Makes the arrays, unless they are in place."""
        if self.layers and not any(each.is_deleted() for each in jax.tree.leaves(self.layers)):
            return
        self.free()
        with memory.advising(_CACHE_ADVICE):
            layers = jax.tree.map(
                lambda each: jnp.zeros(each.shape, each.dtype, device=self._sharding), self._shapes
            )
            jax.block_until_ready(layers)
            if self._placement.device.platform == "gpu":
                self._spacers = leave_gaps(self._placement.sharding(""))
            self.layers = layers

    def free(self) -> None:
        layers, self.layers, self._spacers = self.layers, [], []
        with contextlib.suppress(RuntimeError):  # A step that failed may have donated them.
            jax.block_until_ready(layers[:1])  # A pass that is still queued would keep the memory.
        # Deleted outright, because a traceback kept by a notebook may still refer to them.
        for array in jax.tree.leaves(layers):
            array.delete()


class ModelRunner:
    """Holds the weights, the KV cache, and the `DeviceState` that all programs share."""

    def __init__(self, params: Params, config: ResolvedConfig) -> None:
        placement = config.placement
        self.model = params.config
        self.config = config
        self.weights = PlacedWeights(params, placement, config.backends.norm)
        self.cache = KVCache(params, config)
        self.compiler = compiler_for(
            placement.device, self.model, params.dtype, params.quantize, config
        )
        self._uploads: dict[Any, Array] = {}
        self.weights.on_device()
        self.cache.allocate()

    @functools.cached_property
    def state(self) -> DeviceState:
        return DeviceState(self.model, self.weights.dtype, self.config)

    def allocate(self) -> None:
        """Puts the weights and the cache on the device, or raises if they do not fit."""
        jax.block_until_ready(self.cache.layers)  # A pass under way still holds the old weights.
        needed = self.weights.bytes_to_place() + (0 if self.cache.layers else self.cache.num_bytes)
        advice = "Free other arrays, or make the engine with a lower memory_fraction"
        device = self.config.placement.device
        memory.require_room("the engine's weights and cache", needed, device, advice)
        self.weights.on_device()
        self.cache.allocate()

    def free(self) -> None:
        """Frees all but the weights. A step that was cut short may have left any of it donated."""
        self.cache.free()
        self._uploads = {}
        vars(self).pop("state", None)

    def run(self, program: Program, *arguments: Any) -> Any:
        return program.run(self.config.placement, *arguments)

    def upload(self, array: np.ndarray, sharding: str = "") -> Array:
        """A small array on the device. Most steps repeat a recent one, and then send nothing."""
        key = (array.tobytes(), array.shape, array.dtype, sharding)
        if (kept := self._uploads.pop(key, None)) is None:
            kept = put(array, self.config.placement.sharding(sharding))
            if len(self._uploads) >= _KEPT_UPLOADS:
                del self._uploads[next(iter(self._uploads))]
        self._uploads[key] = kept
        return kept

    def edit(self, edits: Edits) -> None:
        state = self.state
        for first in range(0, edits.shape[1], _EDITS_AT_ONCE):
            part = np.full((4, _EDITS_AT_ONCE), -1, np.int32)
            part[:, : edits.shape[1] - first] = edits[:, first : first + _EDITS_AT_ONCE]
            state.slots, state.page_table = self.run(edit, state.slots, state.page_table, part)

    def write_allowed(self, rows: Sequence[int], bits: UInt32[np.ndarray, "padded words"]) -> None:
        padded = np.full(len(bits), -1, np.int32)
        padded[: len(rows)] = rows
        self.state.allowed = self.run(write_allowed, self.state.allowed, padded, bits)

    def forward(self, size: int) -> Int32[Array, ""] | None:
        """Starts a pass. Returns its count of experts hit, if the model has any."""
        job = Job("forward", size)
        if not self.compiler.is_ready(job) and not self.config.buckets.tiny_model:
            compile_log.info("compiling the model for %s tokens a pass", f"{size:,}")
        self.compiler.wait_for(job)
        state = self.state
        *buffers, experts_hit = self.run(*self._forward_call(size))
        self.cache.layers, state.hidden, state.rows, state.slot_rows = buffers
        if experts_hit is not None:
            experts_hit.copy_to_host_async()
        return experts_hit

    def compile_forward(self, size: int) -> None:
        """Starts to compile this bucket in the background."""
        jitted, *shapes = shapes_of(self._jitted(self._forward_call(size)))
        self.compiler.compile(
            Job("forward", size), lambda: [start_compiling(jitted.lower(*shapes))]
        )

    def _jitted(self, call: Call) -> Call:
        return (call[0].jitted(self.config.placement, call[1:]), *call[1:])

    def _forward_call(self, size: int) -> Call:
        config, state = self.config, self.state
        return (
            forward.program_for(config.backends),
            self.weights.on_device(),
            self.cache.layers,
            state.hidden,
            state.rows,
            state.slot_rows,
            state.slots,
            state.page_table,
            self.model,
            config.backends,
            size,
            config.max_branches(size),
        )
