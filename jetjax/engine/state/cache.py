"""The paged keys and values on the device."""

import contextlib

import jax
import jax.numpy as jnp

from jetjax import memory
from jetjax.engine.sizing import ResolvedConfig, page_shape
from jetjax.engine.state.gaps import Spacers, leave_gaps
from jetjax.model.params import Params
from jetjax.model.sharding import bytes_on_a_device
from pallas_kernels.attention import Pages


class KVCache:
    """One array for each layer. Every pass donates them and puts its results in their place."""

    def __init__(self, params: Params, config: ResolvedConfig) -> None:
        model, placement = params.config, config.placement
        self._shapes, self._placement = [], placement
        for layer in range(model.num_hidden_layers):
            pages = config.window_pages if model.slides(layer) else config.num_pages
            shape = (config.replicas * pages, *page_shape(model, config, layer))
            self._shapes.append((shape, params.dtype, placement.sharding("cache")))
        self.layers: list[Pages] = []
        self._spacers: Spacers = []

    @property
    def num_bytes(self) -> int:
        """On one device."""
        return sum(bytes_on_a_device(*layer) for layer in self._shapes)

    def allocate(self) -> None:
        """Makes the arrays, unless they are in place."""
        if self.layers and not any(layer.is_deleted() for layer in self.layers):
            return
        self.free()
        with memory.advising("In an EngineConfig, lower memory_fraction or num_pages"):
            layers = [jnp.zeros(shape, dtype, device=place) for shape, dtype, place in self._shapes]
            jax.block_until_ready(layers)
            if self._placement.device.platform == "gpu":
                self._spacers = leave_gaps(self._placement.sharding(""))
            self.layers = layers

    def free(self) -> None:
        layers, self.layers, self._spacers = self.layers, [], []
        with contextlib.suppress(RuntimeError):  # A step that failed leaves them donated, or worse.
            jax.block_until_ready(layers[:1])  # A pass that is still queued would keep the memory.
        # Deleted outright, because a traceback kept by a notebook may still refer to them.
        for layer in layers:
            layer.delete()
